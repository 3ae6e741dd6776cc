"""The same values in the same order, in another shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..computed import Operation, Region, computed
from ..dtypes import DType
from ..expressions import Cast, Concatenated, Shape, Stored, Tensor, Zeros, concatenate, dense_strides
from ..floats import Array


@dataclass(frozen=True)
class Reshaped(Operation):
    source: Tensor
    shape: Shape

    is_elementwise = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [self._stretch(region)[0]]

    def describe(self) -> list[Any]:
        return ["reshaped", self.shape, self.source.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        size = dtype.itemsize
        strides = [axis.step * stride * size for axis, stride in zip(region, dense_strides(self.shape), strict=True)]
        out[...] = np.ndarray(out.shape, dtype.bits, inputs[0], self._stretch(region)[1] * size, strides)

    def _stretch(self, region: Region) -> tuple[Tensor, int]:
        """Consecutive values of the source that hold the region, and where among them it starts."""
        axes = list(zip(region, dense_strides(self.shape), strict=True))
        first, last = (sum(positions[end] * stride for positions, stride in axes) for end in (0, -1))
        stretch = self.source
        for axis, stride in enumerate(dense_strides(self.source.shape)):
            stretch = stretch.slice(axis, first // stride, last // stride + 1)
            first, last = first % stride, last % stride
            if stretch.shape[axis] > 1:
                break
        return stretch, first


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """As views of the same bytes where it can, since those are read straight into place."""
    if tensor.count != math.prod(shape):
        raise ValueError(f"cannot reshape {tensor.shape} to {shape}")
    return _view(tensor, shape) or computed(Reshaped(tensor, shape), tensor.dtype, shape)


def _view(tensor: Tensor, shape: Shape) -> Tensor | None:
    if tensor.shape == shape:
        return tensor
    if isinstance(tensor, Zeros) or not tensor.count:
        return Zeros(tensor.dtype, shape)
    if isinstance(tensor, Stored) and tensor.is_dense:
        return Stored.dense(tensor.dtype, shape, tensor.file, tensor.offset)
    if [length for length in tensor.shape if length > 1] == [*shape]:
        return tensor.without_axes(*(axis for axis, length in enumerate(tensor.shape) if length == 1))
    if isinstance(tensor, Cast):
        return replace(tensor, shape=shape, source=reshaped(tensor.source, shape))
    return _by_parts(tensor, shape) if isinstance(tensor, Concatenated) else None


def _by_parts(tensor: Concatenated, shape: Shape) -> Tensor | None:
    """If each part is whole entries of one axis of the new shape."""
    before = math.prod(tensor.shape[: tensor.axis])
    for axis in (axis for axis in range(len(shape)) if math.prod(shape[:axis]) == before):
        entry = math.prod(shape) // shape[axis]
        if not any(part.count % entry for part in tensor.parts):
            parts = [reshaped(part, (*shape[:axis], part.count // entry, *shape[axis + 1 :])) for part in tensor.parts]
            return concatenate(parts, axis)
    return None
