"""What a checkpoint says about its quantisation: which FP8 scheme it has, or the name of one that cannot be undone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...containers import json_text
from ...errors import BadInputError, some
from ...families.common.registry import QUANTISATION
from ...model import Config
from ...model.checkpoint import Checkpoint, Dropped
from ...model.tensor_names import DERIVED_BUFFER
from ...storage import Storage
from ...tensors import DType, Tensor
from ...tensors.floats import FP8_KINDS
from .module_lists import LISTING_FIELDS, LISTING_FILES

FIELDS = frozenset((*QUANTISATION, *LISTING_FIELDS))
USUAL_BLOCK = (128, 128)
MX_BLOCK = (1, 32)
FLOAT_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")
STALE_RULE = "quantisation config of weights that are not quantised"
PACKED_WEIGHT = re.compile(r"(weight|weight_packed|_proj|_blocks|_qdata|W_q)$")
SCHEME_PART = re.compile(
    r"(_scale_inv|weight_(scale\w*|global_scale|zero_point)|[._](input|activation|[qkv]|kv)_scale|\.scales|absmax"
    r"|quant_map|codebooks)$"
)
TITLES = {"gptq": "GPTQ", "awq": "AWQ", "mxfp4": "MXFP4", "hqq": "HQQ", "aqlm": "AQLM", "modelopt": "ModelOpt"}


@dataclass(frozen=True)
class Fp8Scheme:
    """A weight has a scale per block of a size in `blocks` or, if `unblocked`, one per channel or one in all."""

    blocks: frozenset[tuple[int, int]] = frozenset()
    unblocked: bool = False

    def __or__(self, other: "Fp8Scheme") -> "Fp8Scheme":
        return Fp8Scheme(self.blocks | other.blocks, self.unblocked or other.unblocked)


BY_SHAPES = Fp8Scheme(frozenset([USUAL_BLOCK, MX_BLOCK]), unblocked=True)


class OtherSchemeError(BadInputError):
    def __init__(self, scheme: str) -> None:
        super().__init__(
            f"The source is quantised with {scheme}, and ckptflow dequantises only FP8. Start from an unquantised or "
            "FP8 release, or keep the model in hf and leave out --dtype and --lora."
        )
        self.scheme = scheme


def fp8_scheme(checkpoint: Checkpoint, storage: Storage) -> Fp8Scheme | None:
    """None if the checkpoint is not quantised. Any other kind than FP8 is refused by its name."""
    tensors, statements = checkpoint.tensors, list(_statements(checkpoint.config))
    packed = [name for name, tensor in tensors.items() if is_packed_weight(name, tensor)]
    is_fp8 = any(tensor.dtype in FP8_KINDS for tensor in tensors.values())
    if not all(tensor.dtype.is_plain_float for tensor in tensors.values()):
        files = [name for name in LISTING_FILES if name in checkpoint.side_files]
        statements += [(name, json_text.read(storage, checkpoint.side_files[name])) for name in files]
    else:  # a field that transformers does not heed may be left over from a quantised release
        statements = [(where, stated) for where, stated in statements if where != "quantization"]
    if not statements:
        if packed:
            raise OtherSchemeError(
                f"a scheme that its config does not name ({packed[0]} is {tensors[packed[0]].dtype})"
            )
        return BY_SHAPES if is_fp8 else None
    scheme = Fp8Scheme()
    for where, stated in statements:
        try:
            scheme |= _read(where, stated, packed)
        except OtherSchemeError as error:
            if packed or not is_fp8:
                raise
            raise BadInputError(
                f"The source's weights are FP8, but its {where} describes {error.scheme}, which ckptflow cannot "
                "undo. If that is left over from another model, remove it. Else start from an unquantised release."
            ) from None
    return scheme


def is_packed_weight(name: str, tensor: Tensor) -> bool:
    is_packing = tensor.dtype in (DType.I8, DType.U8, DType.I32, DType.U32)
    return is_packing and len(tensor.shape) > 1 and bool(PACKED_WEIGHT.search(name))


def without_stale_statements(checkpoint: Checkpoint) -> Checkpoint:
    """A model that was merged or dequantised often keeps its quantisation config, and then loads as noise."""
    stated = dict(_statements(checkpoint.config))
    stale = [*stated, *(name for name in LISTING_FILES if name in checkpoint.side_files)]
    if not stale or not _are_plain(checkpoint.tensors) or any(map(_acts_on_plain_weights, stated.values())):
        return checkpoint
    return without_statements(checkpoint, STALE_RULE).warn(
        f"No weight is quantised, so {some(stale)} is stale, and is left out."
    )


def _are_plain(tensors: Mapping[str, Tensor]) -> bool:
    def is_plain(name: str, tensor: Tensor) -> bool:
        if tensor.dtype.is_plain_float:
            return not SCHEME_PART.search(name)
        is_mask = len(tensor.shape) == 4 and name.endswith((".bias", "mask"))
        return tensor.dtype in (DType.BOOL, DType.I64) or is_mask or bool(DERIVED_BUFFER.search(name))

    return all(is_plain(name, tensor) for name, tensor in tensors.items())


def _acts_on_plain_weights(stated: Any) -> bool:
    """BitNet may quantise them as it runs, and compressed-tensors may describe only activations or a rotation."""
    if not isinstance(stated, dict):
        return False
    if stated.get("quant_method") in ("compressed-tensors", "sparseml"):
        groups = stated.get("config_groups")
        groups = groups.values() if isinstance(groups, dict) else ()
        has_weights = any(isinstance(group, dict) and group.get("weights") for group in groups)
        return bool(stated.get("transform_config")) or not has_weights
    return stated.get("quantization_mode") == "online" or bool(stated.get("pseudoquantization"))


def without_statements(checkpoint: Checkpoint, rule: str) -> Checkpoint:
    """Returns the same checkpoint if neither its config nor a side file speaks of quantisation."""
    config = unquantised(checkpoint.config)
    files = {name: file for name, file in checkpoint.side_files.items() if name not in LISTING_FILES}
    left = [Dropped(name, rule) for name in checkpoint.side_files if name not in files]
    if config == checkpoint.config and not left:
        return checkpoint
    return replace(checkpoint, config=config, side_files=files, dropped=(*checkpoint.dropped, *left))


def unquantised(config: Config, *, is_nested: bool = False) -> Config:
    return {
        name: unquantised(value, is_nested=True) if isinstance(value, dict) else value
        for name, value in config.items()
        if not _is_statement(name, value, is_nested=is_nested)
    }


def _statements(config: Config, *, is_nested: bool = False) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if _is_statement(name, value, is_nested=is_nested):
            yield name, value
        elif isinstance(value, dict):
            yield from _statements(value, is_nested=True)


def _is_statement(name: str, value: Any, *, is_nested: bool) -> bool:
    """A model, or a part such as an audio codec, may use these words for a quantiser of its own."""
    if name not in FIELDS or not value:
        return False
    is_scheme = isinstance(value, dict) and not value.keys().isdisjoint(("quant_method", "quant_algo"))
    if is_nested or is_scheme:
        return is_scheme
    return name != "quantization" or (isinstance(value, dict) and "bits" in value)


def _read(where: str, stated: Any, packed: list[str]) -> Fp8Scheme:
    if not isinstance(stated, dict):
        raise OtherSchemeError(f"{where} = {stated!r:.40}")
    if isinstance(stated.get("quantization"), dict):  # ModelOpt's side file
        stated = stated["quantization"]
    method = str(stated.get("quant_method") or "").lower().replace("_", "-")
    if method in ("fp8", "mxfp8"):
        return _fine_grained(stated, MX_BLOCK if method == "mxfp8" else USUAL_BLOCK)
    if method == "fbgemm-fp8":
        return Fp8Scheme(unblocked=True)
    if method in ("compressed-tensors", "sparseml"):
        return _compressed_tensors(stated)
    if "quant_algo" in stated and method in ("", "modelopt"):
        if packed:  # its names are many, and one model may mix them
            raise OtherSchemeError(f"ModelOpt's {stated['quant_algo']!s:.40}, which packs {packed[0]} into integers")
        return BY_SHAPES
    raise OtherSchemeError(_title(where, stated))


def _title(where: str, stated: Config) -> str:
    if method := stated.get("quant_method"):
        title = TITLES.get(str(method).lower())
        return f"{title} (quant_method {method})" if title else f"{method!s:.40}"
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        return "bitsandbytes"
    known = {"quantization": "MLX", "quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
    is_known = where in known and ("bits" in stated or "w_bit" in stated)
    return f"{known[where]} (see {where})" if is_known else f"a scheme that its {where} does not name"


def _fine_grained(stated: Config, usual: tuple[int, int]) -> Fp8Scheme:
    if (experts := stated.get("expert_dtype")) not in (None, "fp8"):
        raise OtherSchemeError(f"{experts!s:.40} experts (see expert_dtype)")
    if "weight_block_size" not in stated:  # transformers then assumes blocks, and vLLM none
        return Fp8Scheme(frozenset([usual]), unblocked=True)
    if stated["weight_block_size"] is None:
        return Fp8Scheme(unblocked=True)
    return _blocked("weight_block_size", stated["weight_block_size"])


def _blocked(field: str, block: Any) -> Fp8Scheme:
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise BadInputError(f"The quantisation config's {field} must be two positive numbers, not {block!r:.40}.")
    return Fp8Scheme(frozenset([(block[0], block[1])]))


def _compressed_tensors(stated: Config) -> Fp8Scheme:
    if stated.get("transform_config"):
        raise OtherSchemeError("compressed-tensors after a rotation (see transform_config)")
    sparsity, groups = stated.get("sparsity_config"), stated.get("config_groups") or {}
    if not (isinstance(groups, dict) and all(isinstance(group, dict) for group in groups.values())):
        raise OtherSchemeError("compressed-tensors, in config_groups that name no weights")
    for part in (stated, sparsity if isinstance(sparsity, dict) else {}, *groups.values()):
        if (part.get("format") or "dense") not in FLOAT_FORMATS:
            raise OtherSchemeError(f"compressed-tensors ({part['format']!s:.40})")
    scheme = Fp8Scheme(unblocked=not groups)
    for group in groups.values():
        if isinstance(weights := group.get("weights"), dict):
            scheme |= _compressed_weights(weights)
    return scheme


def _compressed_weights(weights: Config) -> Fp8Scheme:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    if (kind, bits) != ("float", 8) or weights.get("symmetric") is False:
        raise OtherSchemeError(
            f"compressed-tensors ({'asymmetric ' * (weights.get('symmetric') is False)}{kind}{bits})"
        )
    if strategy == "block":
        return _blocked("block_structure", weights.get("block_structure"))
    if strategy == "group":
        return _blocked("group_size", [1, weights.get("group_size")])
    if strategy not in (None, "tensor", "channel"):
        raise OtherSchemeError(f"compressed-tensors (strategy {strategy!s:.40})")
    return Fp8Scheme(unblocked=True)
