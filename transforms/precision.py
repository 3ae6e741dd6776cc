"""Casting a checkpoint to another dtype."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ..model import Config
from ..model.checkpoint import Checkpoint
from ..tensors import DType, Tensor, cast
from .encodings import DTypeOf
from .encodings.module_lists import LISTING_FILES
from .float32 import kept_in_float32

# Rounding a router's bias changes which experts are chosen.
ROUTER_BIAS = re.compile(
    r"(^|\.)(e_score_correction_bias|expert_bias|balancing_biases|(router|gate|router\.\w+)\.bias)$"
)
ROUTER_OR_BIAS = re.compile(r"(\.(router|gate)\.weight|_bias)$")
DTYPE_FIELDS = ("dtype", "torch_dtype")
QUANTISATION_FIELDS = ("quantization_config", "compression_config")


def cast_checkpoint(checkpoint: Checkpoint, dtype: DType, dtype_of: DTypeOf) -> Checkpoint:
    """Cast an unquantised checkpoint by a `cast_rule`, and make the config follow."""
    tensors = {
        name: cast(tensor, dtype_of(name, tensor), name) if tensor.dtype != dtype else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    return replace(checkpoint, tensors=tensors, config=state_dtype(checkpoint.config, dtype))


def cast_rule(config: Config, dtype: DType, *, for_transformers: bool, spares_vectors: bool) -> DTypeOf:
    """What --dtype makes of each tensor: every float becomes `dtype`, but float32 router biases.

    `for_transformers` also spares what that library would not round when it loads the source in `dtype`.
    `spares_vectors` spares all norms, biases and routers.
    """
    is_spared = kept_in_float32(config, dtype) if for_transformers else lambda _name: False

    def dtype_of(name: str, tensor: Tensor) -> DType:
        if spares_vectors and tensor.dtype != DType.F64 and (len(tensor.shape) == 1 or ROUTER_OR_BIAS.search(name)):
            return tensor.dtype
        return dtype if tensor.dtype != dtype and _is_cast(name, tensor) and not is_spared(name) else tensor.dtype

    return dtype_of


def is_quantised(checkpoint: Checkpoint) -> bool:
    stated = any(checkpoint.config.get(name) for name in QUANTISATION_FIELDS)
    return stated or is_packed(checkpoint) or any(tensor.dtype.is_fp8 for tensor in checkpoint.tensors.values())


def is_packed(checkpoint: Checkpoint) -> bool:
    """Whether the tensors are quantised, and this is stated where transformers does not look, as by ModelOpt or MLX."""
    stated = checkpoint.config.get("quantization") or any(name in checkpoint.side_files for name in LISTING_FILES)
    return bool(stated) and not all(tensor.dtype.is_plain_float for tensor in checkpoint.tensors.values())


def stated_dtype(config: Config) -> DType | None:
    parts = [config, *(value for value in config.values() if isinstance(value, dict))]
    stated = next((part[name] for part in parts for name in DTYPE_FIELDS if part.get(name)), None)
    return next((dtype for dtype in DType if dtype.is_plain_float and dtype.torch_name == stated), None)


def parameters_by_dtype(tensors: Iterable[Tensor]) -> Counter[DType]:
    counts: Counter[DType] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.count
    return counts


def main_dtype(tensors: Iterable[Tensor]) -> DType:
    """The dtype of most of the parameters."""
    return parameters_by_dtype(tensors).most_common(1)[0][0]


def state_dtype(config: Config, dtype: DType) -> Config:
    """Set the dtype under the spelling that the config uses, in the configs of its parts too."""
    unstated = {} if any(name in config for name in DTYPE_FIELDS) else {"torch_dtype": None}
    return _restate(config | unstated, dtype)


def _restate(config: Config, dtype: DType) -> Config:
    restated = dict(config)
    for key, value in config.items():
        if key in DTYPE_FIELDS:
            restated[key] = dtype.torch_name
        elif isinstance(value, dict) and ("model_type" in value or key.endswith("_config")) and "." not in key:
            restated[key] = _restate(value, dtype)
    return restated


def _is_cast(name: str, tensor: Tensor) -> bool:
    return tensor.dtype.is_plain_float and not (tensor.dtype == DType.F32 and ROUTER_BIAS.search(name))
