"""Dequantising a checkpoint: each weight meets its scales, and all else that belongs to the scheme goes."""

import re
from collections.abc import Collection
from dataclasses import replace

from ...errors import BadInputError, some
from ...model.checkpoint import Checkpoint, Dropped
from ...storage import Storage
from ...tensors import DType, Zeros
from ...tensors.computed import Compute
from . import DTypeOf, Tensors
from .quantisation import is_packed_weight, without_statements
from .schemes import encodings_of, titles

ACTIVATION_SCALE = re.compile(r"(.*)[._](input_scale(_ub)?|activation_scale|output_scale|qscale_act|input_zero_point)")
CACHE_SCALE = re.compile(r".*(attn|attention|mixer)\.(\w+\.)?(q|k|v|kv|prob)_(scale|zero_point)")
LEFTOVER = re.compile(
    r"(_scale_inv|weight_(scale\w*|global_scale|zero_point|g_idx|packed|shape)|pre_quant_scale|qscale_weight|qweight"
    r"|_proj_(blocks|scales))$"
)


def dequantise(checkpoint: Checkpoint, dtype_of: DTypeOf, storage: Storage, compute: Compute) -> Checkpoint:
    """Returns the same checkpoint if it is not quantised. `dtype_of` is asked about each weight as if in float32."""
    if not (encodings := encodings_of(checkpoint, storage)):
        return checkpoint
    stored, title = checkpoint.tensors, titles(encodings)
    tensors, weights, dropped = {}, set(), dict[str, str]()
    for name, tensor in stored.items():
        for encoding in encodings:
            if decoded := encoding.decode(name, stored, storage):
                if decoded.name != name and decoded.name in stored:
                    raise BadInputError(f"The source has both {decoded.name} and {name}. Remove the one that is stale.")
                dtype = dtype_of(decoded.name, Zeros(DType.F32, decoded.shape))
                weight = compute(decoded.operation, dtype, decoded.shape)
                tensors[decoded.name] = weight.permute(decoded.axes) if decoded.axes else weight
                weights.add(decoded.name)
                rule = f"{encoding.title} weight scale, which is multiplied into its weight"
                dropped |= dict.fromkeys(decoded.companions, rule)
                break
        else:
            tensors[name] = tensor
    others = [name for name in tensors if name not in weights and name not in dropped]
    activations = [name for name in others if _scales_activations(name, tensors, weights)]
    dropped |= dict.fromkeys(activations, f"{title} scale of activations or of the KV cache")
    if spare := [name for name in others if name not in dropped and _is_leftover(name, tensors)]:
        raise BadInputError(
            f"The source has {some(spare)}, which is neither an {title} weight nor the scale of one. A weight is "
            "missing, is dequantised already, or is quantised in another way, such as packed FP4."
        )
    plain = replace(
        checkpoint,
        tensors={name: tensor for name, tensor in tensors.items() if name not in dropped},
        dropped=(*checkpoint.dropped, *(Dropped(*item) for item in dropped.items())),
    )
    if not weights:
        plain = plain.warn(
            f"The config speaks of quantisation, but no weight is {title}. The output has no such config."
        )
    return without_statements(plain, f"quantisation config of the {title} weights")


def _scales_activations(name: str, tensors: Tensors, weights: Collection[str]) -> bool:
    """A model's own parameter may have such a name too, but not beside a quantised weight, or as one number."""
    if match := ACTIVATION_SCALE.fullmatch(name):
        owner = next((own for own in (f"{match[1]}.weight", match[1]) if own in tensors), None)
        return owner is not None and (owner in weights or tensors[name].count == 1)
    return bool(CACHE_SCALE.fullmatch(name)) and all(length == 1 for length in tensors[name].shape[1:])


def _is_leftover(name: str, tensors: Tensors) -> bool:
    tensor, owner = tensors[name], tensors.get(name.removesuffix("_scale")) if name.endswith("_scale") else None
    is_packed = is_packed_weight(name, tensor)
    return bool(LEFTOVER.search(name) or tensor.dtype.is_fp8 or is_packed or (owner and len(owner.shape) > 1))
