"""Baichuan2 scales each row of its head to unit length at run time. Megatron does not, so it is done on export."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model.checkpoint import Checkpoint
from ..model.families import read_architecture
from ..model.naming import HUGGING_FACE, Naming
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


def with_head_for(checkpoint: Checkpoint, target: Naming) -> Checkpoint:
    """Give a canonical checkpoint the head that computes the same logits under the target's naming."""
    if checkpoint.naming == target or not (architecture := read_architecture(checkpoint.config)).normalized_head:
        return checkpoint
    if target == HUGGING_FACE:
        return checkpoint.warn(
            f"Baichuan2 scales each row of its head to unit length, and {checkpoint.naming.title} does not. "
            "If the head was trained there, give --model-type llama, which computes the same as it did there."
        )
    if checkpoint.naming != HUGGING_FACE:
        return checkpoint
    name = HUGGING_FACE.name_of("head", architecture)
    head = checkpoint.tensors[name]
    tensors = checkpoint.tensors | {name: computed(UnitRows(head), head.dtype, head.shape)}
    return replace(checkpoint, tensors=tensors).warn(
        f"Each row of {name} is normalised to unit length, as Baichuan2 does at run time, so that the logits agree. "
        "This step cannot be undone: converting back gives the normalised rows."
    )
