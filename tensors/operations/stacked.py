"""Tensors of one shape and dtype as the entries of a new first axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..computed import Computed, Operation, Region, computed, within
from ..dtypes import DType
from ..expressions import Cast, Concatenated, Stored, Tensor, Zeros, concatenate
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
    """As views of the same bytes where it can, since those are copied without arithmetic."""
    views = [view for view in map(_as_entry, parts) if view]
    if len(views) == len(parts):
        return concatenate(views)
    return computed(Stacked(tuple(parts)), parts[0].dtype, (len(parts), *parts[0].shape))


def entries(tensor: Tensor) -> list[Tensor]:
    """Part by part, since indexing a whole of hundreds of parts would walk them all each time."""
    if isinstance(tensor, Computed) and isinstance(own := tensor.operation, Stacked) and tensor == stack(own.parts):
        return [*own.parts]
    if isinstance(tensor, Concatenated) and tensor.axis:
        return [concatenate(own, tensor.axis - 1) for own in zip(*map(entries, tensor.parts), strict=True)]
    parts = tensor.parts if isinstance(tensor, Concatenated) else (tensor,)
    return [part.index(position) for part in parts for position in range(part.shape[0])]


def _as_entry(tensor: Tensor) -> Tensor | None:
    shape = (1, *tensor.shape)
    if isinstance(tensor, Stored):
        return replace(tensor, shape=shape, strides=(tensor.count, *tensor.strides))
    if isinstance(tensor, Cast) and (source := _as_entry(tensor.source)):
        return replace(tensor, shape=shape, source=source)
    if isinstance(tensor, Concatenated) and all(parts := [*map(_as_entry, tensor.parts)]):
        return concatenate([part for part in parts if part], tensor.axis + 1)
    return Zeros(tensor.dtype, shape) if isinstance(tensor, Zeros) else None
