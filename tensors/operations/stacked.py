"""Tensors of one shape and dtype as the entries of a new first axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..computed import Operation, Region, computed, within
from ..dtypes import DType
from ..expressions import Tensor
from ..floats import Array


@dataclass(frozen=True)
class Stacked(Operation):
    parts: tuple[Tensor, ...]

    is_elementwise = True
    rows_share_inputs = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [within(self.parts[position], region[1:]) for position in region[0]]

    def describe(self) -> list[Any]:
        return ["stacked", [part.describe() for part in self.parts]]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        for position, bits in enumerate(inputs):
            out[position] = bits


def stack(parts: Sequence[Tensor]) -> Tensor:
    return computed(Stacked(tuple(parts)), parts[0].dtype, (len(parts), *parts[0].shape))
