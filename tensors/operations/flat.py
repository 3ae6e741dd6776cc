"""A tensor's values on one axis, in row order, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..computed import Operation, Region, computed
from ..dtypes import DType
from ..expressions import Concatenated, Shape, Stored, Tensor, Zeros, concatenate, dense_strides
from ..floats import Array
from .stacked import stack


@dataclass(frozen=True)
class Flat(Operation):
    source: Tensor

    is_elementwise = True

    def inputs(self, region: Region) -> Sequence[Tensor]:
        return _stretch(self.source, region[0][0], region[0][-1] + 1)

    def describe(self) -> list[Any]:
        return ["flat", self.source.describe()]

    def write(self, region: Region, inputs: Sequence[Array], dtype: DType, out: Array) -> None:
        if region[0].step == 1:
            np.concatenate(inputs, axis=None, out=out)
        else:
            out[:] = np.concatenate(inputs, axis=None)[:: region[0].step]


def flattened(tensor: Tensor) -> Tensor:
    """As views of the same bytes where it can."""
    if len(tensor.shape) == 1:
        return tensor
    if isinstance(tensor, Zeros):
        return Zeros(tensor.dtype, (tensor.count,))
    if isinstance(tensor, Stored) and tensor.is_dense:
        return Stored.dense(tensor.dtype, (tensor.count,), tensor.file, tensor.offset)
    if isinstance(tensor, Concatenated) and tensor.axis == 0:
        return concatenate([flattened(part) for part in tensor.parts])
    return computed(Flat(tensor), tensor.dtype, (tensor.count,))


def unflattened(flat: Tensor, shape: Shape) -> Tensor:
    """`flat` is stored, in one piece or in several that may end within a row."""
    if isinstance(flat, Stored):
        strides = tuple(stride * flat.strides[0] for stride in dense_strides(shape))
        return Stored(flat.dtype, shape, flat.file, flat.offset, strides)
    assert isinstance(flat, Concatenated), "only stored values have views"
    if len(shape) == 1:
        return flat
    width, runs = math.prod(shape[1:]), []
    edges = {row for _, _, stop in flat.placed() for row in (stop // width, -(-stop // width))}
    for first, last in pairwise(sorted({0, *edges})):
        rows = flat.slice(0, first * width, last * width)
        is_one_piece = isinstance(rows, Stored)
        runs.append(
            unflattened(rows, (last - first, *shape[1:])) if is_one_piece else stack([unflattened(rows, shape[1:])])
        )
    return concatenate(runs)


def _stretch(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """The values from `start` to `stop`: the end of a row, whole rows, and the start of another."""
    if start == stop:
        return []
    width = tensor.count // tensor.shape[0]
    first, last = -(-start // width), stop // width
    if first > last:
        return _stretch(tensor.index(last), start % width, stop % width)
    rows = [tensor.slice(0, first, last)] if first < last else []
    before = _stretch(tensor.index(first - 1), start % width, width) if start % width else []
    after = _stretch(tensor.index(last), 0, stop % width) if stop % width else []
    return before + rows + after
