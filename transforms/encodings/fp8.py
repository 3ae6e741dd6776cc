"""Dequantising an FP8 checkpoint: each weight meets its scale, and all else that belongs to the scheme goes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from ...errors import BadInputError, some
from ...model.checkpoint import Checkpoint, Dropped
from ...storage import Storage
from ...tensors import DType, Tensor
from ...tensors.computed import Compute
from ...tensors.expressions import Shape
from ...tensors.floats import EXPONENT_KINDS, FP8_KINDS
from ...tensors.operations.scaled import Scaled
from . import DTypeOf
from .quantisation import Fp8Scheme, fp8_scheme, is_packed_weight, without_statements

SCALE_RULE = "FP8 weight scale, which is multiplied into its weight"
ACTIVATION_RULE = "FP8 scale of activations or of the KV cache"
CONFIG_RULE = "quantisation config of the FP8 weights"

SCALE_DTYPES = (DType.F32, DType.BF16, DType.F16, *EXPONENT_KINDS)
ACTIVATION_SCALE = re.compile(r"(.*)[._](input_scale(_ub)?|activation_scale|output_scale|qscale_act|input_zero_point)")
CACHE_SCALE = re.compile(r".*(attn|attention|mixer)\.(\w+\.)?(q|k|v|kv|prob)_(scale|zero_point)")
LEFTOVER = re.compile(
    r"(_scale_inv|weight_(scale\w*|global_scale|zero_point|g_idx|packed)|pre_quant_scale|qscale_weight|qweight)$"
)


def dequantise(checkpoint: Checkpoint, dtype_of: DTypeOf, storage: Storage, compute: Compute) -> Checkpoint:
    """Returns the same checkpoint if it is not quantised. `dtype_of` gives what an FP8 weight is rounded to."""
    stored, scheme = checkpoint.tensors, fp8_scheme(checkpoint, storage)
    weights = [name for name, tensor in stored.items() if tensor.dtype in FP8_KINDS]
    if scheme is None:
        return checkpoint

    tensors, dropped = dict(stored), []
    for name in weights:
        scale = _scale_name(name, stored)
        weight = stored[name]
        scaled = _scaled(name, weight, scale, tensors.pop(scale), scheme)
        tensors[name] = compute(scaled, dtype_of(name, weight), weight.shape)
        dropped.append(Dropped(scale, SCALE_RULE))
    others = [name for name, tensor in tensors.items() if tensor is stored[name]]
    for name in others:
        if _scales_activations(name, stored):
            del tensors[name]
            dropped.append(Dropped(name, ACTIVATION_RULE))
    if spare := [name for name in others if name in tensors and _is_leftover(name, stored)]:
        raise BadInputError(
            f"The source has {some(spare)}, which is neither an FP8 weight nor the scale of one. A weight is "
            "missing, is dequantised already, or is quantised in another way, such as packed FP4."
        )
    plain = replace(checkpoint, tensors=tensors, dropped=(*checkpoint.dropped, *dropped))
    if not weights:
        plain = plain.warn("The config speaks of quantisation, but no weight is FP8. The output has no such config.")
    return without_statements(plain, CONFIG_RULE)


def _scale_name(name: str, tensors: Mapping[str, Tensor]) -> str:
    module = name.removesuffix("weight")
    names = (f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{module}scale", f"{module}qscale_weight")
    found = [scale for scale in names if scale in tensors]
    if not found:
        raise BadInputError(f"{name} is FP8, but has no scale: the source has neither {names[0]} nor {names[1]}.")
    if len(found) > 1:
        raise BadInputError(f"{name} has more than one scale: {some(found)}. Remove the one that is stale.")
    return found[0]


def _scales_activations(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """A model's own parameter may have such a name too, but not beside an FP8 weight, or as one number."""
    if match := ACTIVATION_SCALE.fullmatch(name):
        owner = tensors.get(f"{match[1]}.weight") or tensors.get(match[1])
        return owner is not None and (owner.dtype in FP8_KINDS or tensors[name].count == 1)
    return bool(CACHE_SCALE.fullmatch(name)) and all(length == 1 for length in tensors[name].shape[1:])


def _is_leftover(name: str, tensors: Mapping[str, Tensor]) -> bool:
    tensor, owner = tensors[name], tensors.get(name.removesuffix("_scale")) if name.endswith("_scale") else None
    is_packed = is_packed_weight(name, tensor)
    return bool(LEFTOVER.search(name) or tensor.dtype.is_fp8 or is_packed or (owner and len(owner.shape) > 1))


def _scaled(name: str, weight: Tensor, scale_name: str, scale: Tensor, scheme: Fp8Scheme) -> Scaled:
    if scale.dtype not in SCALE_DTYPES:
        raise BadInputError(f"{scale_name} is {scale.dtype}, and an FP8 scale must be a float or an E8M0 exponent.")
    if len(weight.shape) >= 2 and len(scale.shape) == len(weight.shape) + 2 and scale.shape[-3::2] == (1, 1):
        return _scaled_as_by_modelopt(name, weight, scale_name, scale, scheme)
    blocks = _blocks(weight.shape, scale.shape, scheme)
    if blocks and len(weight.shape) == 3 and name.endswith("feed_forward.experts.down_proj") and blocks[1] == 1:
        blocks = None  # fbgemm scales the last axis of Llama 4's, but stores the scales along the middle one
    if not blocks:
        fitting = [f"{list(_grid(weight.shape, block))} for blocks of {list(block)}" for block in sorted(scheme.blocks)]
        fitting += ["one value for each output channel", "one in all"] if scheme.unblocked else []
        raise BadInputError(
            f"{scale_name} has the shape {list(scale.shape)}, but {name}, of shape {list(weight.shape)}, calls for "
            f"{' or '.join(fitting) or 'none'}. Check that the quantization_config belongs to these weights."
        )
    return Scaled(weight, scale, blocks, name)


def _scaled_as_by_modelopt(name: str, weight: Tensor, scale_name: str, scale: Tensor, scheme: Fp8Scheme) -> Scaled:
    """Its scale is [blocks down, 1, blocks across, 1], which no scale of another kind is, and no size is stated."""
    axes = len(scale.shape)
    scale = scale.without_axes(axes - 3, axes - 1)
    (rows, columns), (down, across) = weight.shape[-2:], scale.shape[-2:]
    if not _blocks(weight.shape, scale.shape, scheme) and scale.count and not (rows % down or columns % across):
        scheme |= Fp8Scheme(frozenset([(rows // down, columns // across)]))
    return _scaled(name, weight, scale_name, scale, scheme)


@lru_cache(maxsize=256)
def _blocks(weight: Shape, scale: Shape, scheme: Fp8Scheme) -> Shape | None:
    """How far one scale reaches on each axis of the weight. Edge blocks are partial, so the config must say."""
    if len(weight) < 2 or len(scale) > len(weight) or 0 in weight:
        return None
    stacked = (1,) * (len(weight) - 2)
    fitting = [(*stacked, *block) for block in scheme.blocks if _grid(weight, block) == scale]
    if fitting:
        readings = {tuple(map(min, blocks, weight)) for blocks in fitting}
        return readings.pop() if len(readings) == 1 else None
    if scale in ((), (1,)):
        return weight
    padded = scale + (1,) * (len(weight) - len(scale))
    is_broadcast = all(count in (1, length) for count, length in zip(padded, weight, strict=True))
    is_by_output = padded[-1] == 1 or (len(weight) == 3 and padded[1] == 1)  # stacked experts may be [E, in, out]
    if scheme.unblocked and is_broadcast and is_by_output:
        return tuple(length // count for count, length in zip(padded, weight, strict=True))
    return None


def _grid(weight: Shape, block: tuple[int, int]) -> Shape:
    return (*weight[:-2], *(-(-length // size) for length, size in zip(weight[-2:], block, strict=False)))
