"""Baichuan2 scales each row of its head to unit length at run time. Megatron does not, so it is done on export."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..families.common.hugging_face import HUGGING_FACE, require_shapes
from ..families.common.registry import known_model
from ..model import HEAD
from ..model.checkpoint import Checkpoint
from ..tensors import Tensor
from ..tensors.computed import Operation, Region, computed, within

SHORTEST_ROW = 1e-12  # as in torch.nn.functional.normalize, so that a row of zeros stays one


@dataclass(frozen=True)
class UnitRows(Operation):
    source: Tensor
    scratch = 24

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [within(self.source, region[:-1])]

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        rows = np.ascontiguousarray(inputs[0], np.float64)
        lengths = np.maximum(np.sqrt(np.square(rows).sum(-1, keepdims=True)), SHORTEST_ROW)
        columns = region[-1]
        scaled: NDArray[Any] = rows[..., columns.start : columns.stop : columns.step] / lengths
        return scaled.astype(np.float32) if self.source.dtype.itemsize < 8 else scaled

    def describe(self) -> list[Any]:
        return ["unit rows", self.source.describe()]


def with_unit_head(checkpoint: Checkpoint) -> Checkpoint:
    """For a framework that uses the head as it is stored."""
    if not (model := known_model(checkpoint.config)) or not model.facts.normalized_head:
        return checkpoint
    name = HUGGING_FACE.name_of(HEAD, model)
    require_shapes(checkpoint.tensors, {name: (model.facts.vocab_size, model.facts.hidden_size)})
    head = checkpoint.tensors[name]
    tensors = checkpoint.tensors | {name: computed(UnitRows(head), head.dtype, head.shape)}
    return replace(checkpoint, tensors=tensors).warn(
        f"Each row of {name} is normalised to unit length, as Baichuan2 does at run time, so that the logits agree. "
        "This step cannot be undone: converting back gives the normalised rows."
    )


def with_head_warning(checkpoint: Checkpoint[Any], framework: str) -> Checkpoint[Any]:
    """For the way back from such a framework."""
    if not (model := known_model(checkpoint.config)) or not model.facts.normalized_head:
        return checkpoint
    return checkpoint.warn(
        f"Baichuan2 scales each row of its head to unit length, and {framework} does not. "
        "If the head was trained there, give --model-type llama, which computes the same as it did there."
    )
