"""A model's tensors without their values, from its config alone."""

from dataclasses import replace
from typing import Any

from ..errors import UnknownShapesError
from ..families.common.hugging_face import HUGGING_FACE
from ..families.common.registry import follows_family, model_of, tied_as
from ..model import prediction
from ..model.blocks.loose import Integers, Opaque
from ..model.checkpoint import Checkpoint
from ..tensors import DType, Tensor, Zeros
from .encodings.quantisation import without_statements
from .precision import is_quantised, state_dtype, stated_dtype

QUANTISATION_RULE = "quantisation config of the weights that --fill replaces"


def blank_from_config(described: Checkpoint[Any], dtype: DType | None) -> Checkpoint:
    """Give a checkpoint the tensors that its config calls for, under Hugging Face's names."""
    described = _without_quantisation(described)
    config = described.config
    dtype = dtype or stated_dtype(config) or DType.F32
    model = model_of(config).predicting(0) if follows_family(config) else None
    if model and not any(isinstance(block, Opaque | Integers) for block in model.blocks()):
        shapes, config = HUGGING_FACE.shapes(model), tied_as(config, model.facts.tie_word_embeddings)
        tensors: dict[str, Tensor] = {name: Zeros(dtype, shape) for name, shape in shapes.items()}
    else:
        from .in_transformers import empty_model  # it imports torch and transformers

        if not (model_class := empty_model.model_class(config)):
            kind = next(iter(config.get("architectures") or ()), config.get("model_type"))
            raise UnknownShapesError(
                f"--fill cannot tell the tensors of a {kind} model: transformers has no such class, and the model's "
                "own code is never run. Give a source that has its unquantised weights; only their headers are read."
            )
        tensors = empty_model.blank_tensors(model_class, config, dtype)
        config = config | {"architectures": config.get("architectures") or [model_class.__name__]}
    if not any(prediction.MODULE.search(name) or prediction.TENSOR.search(name) for name in tensors):
        config = prediction.counted(config, 0)
    config = state_dtype(config, dtype)
    return replace(described, naming=HUGGING_FACE, model=None, tensors=tensors, config=config, copies=(), padding=())


def blank_from_headers(checkpoint: Checkpoint, dtype: DType | None) -> Checkpoint:
    """The same tensors as a checkpoint has, where its config is not enough."""
    if is_quantised(checkpoint):
        raise UnknownShapesError("its weights are quantised")
    tensors: dict[str, Tensor] = {
        name: Zeros(dtype or tensor.dtype, tensor.shape) if tensor.dtype.is_plain_float else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    return replace(_without_quantisation(checkpoint), tensors=tensors, copies=(), padding=())


def _without_quantisation(checkpoint: Checkpoint) -> Checkpoint:
    if (plain := without_statements(checkpoint, QUANTISATION_RULE)) is checkpoint:
        return checkpoint
    return plain.warn("--fill makes unquantised weights, so the output has no quantisation config.")
