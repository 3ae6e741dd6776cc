"""Tensors whose bytes are cut without regard to their rows: joining such ranges, and making such cuts."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...storage import Range
from ..computed import Operation, Region, computed
from ..dtypes import DType
from ..expressions import Shape, Stored, Tensor, Zeros, concatenate


@dataclass(frozen=True)
class _SplitValue(Operation):
    """One value whose bytes lie apart."""

    octets: Tensor
    dtype: DType

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return [self.octets]

    def values(self, region: Region, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.frombuffer(inputs[0].tobytes(), self.dtype.numpy).reshape(())

    def describe(self) -> list[Any]:
        return ["split value", self.octets.describe()]


def from_ranges(dtype: DType, shape: Shape, ranges: Sequence[Range]) -> Tensor:
    """The row-major tensor whose bytes are exactly these ranges, end to end."""
    if not math.prod(shape):
        return Zeros(dtype, shape)
    bounds = [0, *accumulate(item.size for item in ranges)]

    def rest_from(position: int) -> Range:
        at = bisect_right(bounds, position) - 1
        return ranges[at]._replace(start=ranges[at].start + position - bounds[at])

    def dense(kind: DType, part: Shape, position: int) -> Tensor:
        file, start, _ = rest_from(position)
        return Stored.dense(kind, part, file, start)

    def build(axis: int, position: int) -> Tensor:
        """One entry of the axes before `axis`, which keep a length of 1."""
        ones, inner = (1,) * axis, shape[axis + 1 :]
        if axis == len(shape):
            octets = concatenate([dense(DType.U8, (1,), position + at) for at in range(dtype.itemsize)])
            return computed(_SplitValue(octets, dtype), dtype, ones)
        step = math.prod(inner) * dtype.itemsize
        parts, stop = [], position + shape[axis] * step
        while position < stop:
            whole = min(rest_from(position).size, stop - position) // step
            parts.append(dense(dtype, (*ones, whole, *inner), position) if whole else build(axis + 1, position))
            position += max(whole, 1) * step
        return concatenate(parts, axis)

    return dense(dtype, shape, 0) if rest_from(0).size == bounds[-1] else build(0, 0)


def stretch(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Tensors whose values, end to end, are `tensor.flatten()[start:stop]`."""
    if stop - start == tensor.count:
        yield tensor
        return
    axis = next(axis for axis, length in enumerate(tensor.shape) if length > 1)
    step = tensor.count // tensor.shape[axis]
    while start < stop:
        row, skipped = divmod(start, step)
        if not skipped and (whole := (stop - start) // step):
            yield tensor.slice(axis, row, row + whole)
            start += whole * step
        else:
            taken = min(stop - start, step - skipped)
            yield from stretch(tensor.slice(axis, row, row + 1), skipped, skipped + taken)
            start += taken
