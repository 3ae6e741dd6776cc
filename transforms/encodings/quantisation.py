"""Where a checkpoint speaks of its quantisation, and leaving that out once it is no longer true."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...errors import some
from ...families.common.registry import QUANTISATION
from ...model import Config
from ...model.checkpoint import Checkpoint, Dropped
from ...model.tensor_names import DERIVED_BUFFER
from ...tensors import DType, Tensor
from .module_lists import LISTING_FIELDS, LISTING_FILES

FIELDS = frozenset((*QUANTISATION, *LISTING_FIELDS))
STALE_RULE = "quantisation config of weights that are not quantised"
PACKED_WEIGHT = re.compile(r"(weight|weight_packed|_proj|_blocks|_qdata|W_q)$")
SCHEME_PART = re.compile(
    r"(_scale_inv|weight_(scale\w*|global_scale|zero_point)|[._](input|activation|[qkv]|kv)_scale|\.scales|absmax"
    r"|quant_map|codebooks)$"
)


def is_packed_weight(name: str, tensor: Tensor) -> bool:
    is_packing = tensor.dtype in (DType.I8, DType.U8, DType.I32, DType.U32)
    return is_packing and len(tensor.shape) > 1 and bool(PACKED_WEIGHT.search(name))


def without_stale_statements(checkpoint: Checkpoint) -> Checkpoint:
    """A model that was merged or dequantised often keeps its quantisation config, and then loads as noise."""
    stated = dict(statements(checkpoint.config))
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


def statements(config: Config, *, is_nested: bool = False) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if _is_statement(name, value, is_nested=is_nested):
            yield name, value
        elif isinstance(value, dict):
            yield from statements(value, is_nested=True)


def _is_statement(name: str, value: Any, *, is_nested: bool) -> bool:
    """A model, or a part such as an audio codec, may use these words for a quantiser of its own."""
    if name not in FIELDS or not value:
        return False
    is_scheme = isinstance(value, dict) and not value.keys().isdisjoint(("quant_method", "quant_algo"))
    if is_nested or is_scheme:
        return is_scheme
    return name != "quantization" or (isinstance(value, dict) and "bits" in value)
