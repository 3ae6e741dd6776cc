"""Tensors as expressions over byte ranges. Building one reads nothing.

Expressions are plain, immutable data. Slicing pushes down to the leaves, so an expression mentions only the
bytes that it needs.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ..storage import File, Range
from .dtypes import DType

Shape = tuple[int, ...]

SHAPES_REMEMBERED = 1024  # a model has many tensors, but few shapes
MOST_RUNS = 16  # a `take` of more runs than this is gathered in memory instead of read run by run


class Tensor(ABC):
    __slots__ = ()

    dtype: DType
    shape: Shape

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "Tensor":
        """As `tensor[start:stop:step]` on one axis, but bounds outside the tensor are an error."""
        if not 0 <= start <= stop <= self.shape[axis] or step < 1:
            raise IndexError(f"{start}:{stop}:{step} is not within axis {axis} of {self.shape}")
        picked = range(start, stop, step)
        if len(picked) == self.shape[axis]:
            return self
        if not picked or not self.count:
            return Zeros(self.dtype, _with(self.shape, axis, len(picked)))
        return self._slice(axis, picked)

    def split(self, axis: int, parts: int) -> list["Tensor"]:
        """Consecutive slices that are as equal as the axis allows."""
        bounds = [self.shape[axis] * index // parts for index in range(parts + 1)]
        return [self.slice(axis, start, stop) for start, stop in pairwise(bounds)]

    def take(self, axis: int, indices: Sequence[int]) -> "Tensor":
        """Pick, repeat or permute positions on one axis."""
        if not indices:
            return self.slice(axis, 0, 0)
        breaks = [at for at in range(1, len(indices)) if indices[at] != indices[at - 1] + 1]
        if len(breaks) < MOST_RUNS:
            runs = pairwise([0, *breaks, len(indices)])
            return concatenate([self.slice(axis, indices[a], indices[b - 1] + 1) for a, b in runs], axis)
        low = min(indices)
        source = self.slice(axis, low, max(indices) + 1)
        shape = _with(self.shape, axis, len(indices))
        return Taken(self.dtype, shape, source, axis, tuple(index - low for index in indices))

    def index(self, position: int) -> "Tensor":
        """As `tensor[position]`: one entry of the first axis, without that axis."""
        return self.slice(0, position, position + 1)._keep_axes(tuple(range(1, len(self.shape))))

    def without_axes(self, *axes: int) -> "Tensor":
        """Each of them has length 1."""
        return self._keep_axes(tuple(axis for axis in range(len(self.shape)) if axis not in axes))

    def transpose(self) -> "Tensor":
        return self.permute(tuple(reversed(range(len(self.shape)))))

    def permute(self, axes: Shape) -> "Tensor":
        return self._keep_axes(axes)

    def ranges(self) -> Iterator[Range]:
        """Source ranges that cover all that the tensor reads."""
        for child in self.children():
            yield from child.ranges()

    def children(self) -> Sequence["Tensor"]:
        return ()

    @abstractmethod
    def describe(self) -> list[Any]:
        """JSON that is equal only for equal bytes. Stored fingerprints depend on its exact form."""

    @abstractmethod
    def _slice(self, axis: int, picked: range) -> "Tensor":
        """`picked` is within bounds, and neither empty nor the whole axis."""

    @abstractmethod
    def _keep_axes(self, axes: Shape) -> "Tensor":
        """Reorder the axes. Those left out have length 1."""


@dataclass(frozen=True, slots=True)
class Stored(Tensor):
    """A strided view of a file. `offset` is in bytes and `strides` are in elements."""

    dtype: DType
    shape: Shape
    file: File
    offset: int
    strides: Shape

    @classmethod
    def dense(cls, dtype: DType, shape: Shape, file: File, offset: int) -> "Stored":
        return cls(dtype, shape, file, offset, dense_strides(shape))

    @property
    def span(self) -> Range:
        """From the first byte read to the last."""
        return Range(self.file, self.offset, self.offset + _reach(self.shape, self.strides) * self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(length == 1 or stride == dense for length, stride, dense in axes)

    def ranges(self) -> Iterator[Range]:
        yield self.span

    def describe(self) -> list[Any]:
        return ["stored", self.dtype.name, self.shape, self.file.identity, self.offset, self.strides]

    def _slice(self, axis: int, picked: range) -> "Stored":
        stride = self.strides[axis]
        offset = self.offset + picked.start * stride * self.dtype.itemsize
        shape, strides = _with(self.shape, axis, len(picked)), _with(self.strides, axis, stride * picked.step)
        return Stored(self.dtype, shape, self.file, offset, strides)

    def _keep_axes(self, axes: Shape) -> "Stored":
        return Stored(self.dtype, _pick(self.shape, axes), self.file, self.offset, _pick(self.strides, axes))


@dataclass(frozen=True, slots=True)
class Zeros(Tensor):
    dtype: DType
    shape: Shape

    def describe(self) -> list[Any]:
        return ["zeros", self.dtype.name, self.shape]

    def _slice(self, axis: int, picked: range) -> Tensor:
        return Zeros(self.dtype, _with(self.shape, axis, len(picked)))

    def _keep_axes(self, axes: Shape) -> Tensor:
        return Zeros(self.dtype, _pick(self.shape, axes))


@dataclass(frozen=True, slots=True)
class Concatenated(Tensor):
    """Two or more parts, none of them empty."""

    dtype: DType
    shape: Shape
    parts: tuple[Tensor, ...]
    axis: int

    def placed(self) -> Iterator[tuple[Tensor, int, int]]:
        """Each part, with its start and stop on the axis."""
        start = 0
        for part in self.parts:
            stop = start + part.shape[self.axis]
            yield part, start, stop
            start = stop

    def children(self) -> Sequence[Tensor]:
        return self.parts

    def describe(self) -> list[Any]:
        return ["concatenated", self.axis, [part.describe() for part in self.parts]]

    def _slice(self, axis: int, picked: range) -> Tensor:
        if axis != self.axis:
            parts = [part.slice(axis, picked.start, picked.stop, picked.step) for part in self.parts]
            return concatenate(parts, self.axis)
        parts = []
        for part, start, stop in self.placed():
            if within := picked[bisect_left(picked, start) : bisect_left(picked, stop)]:
                parts.append(part.slice(axis, within[0] - start, within[-1] + 1 - start, picked.step))
        return concatenate(parts, axis)

    def _keep_axes(self, axes: Shape) -> Tensor:
        return concatenate([part._keep_axes(axes) for part in self.parts], axes.index(self.axis))


@dataclass(frozen=True, slots=True)
class Taken(Tensor):
    dtype: DType
    shape: Shape
    source: Tensor
    axis: int
    indices: tuple[int, ...]

    def children(self) -> Sequence[Tensor]:
        return (self.source,)

    def describe(self) -> list[Any]:
        return ["taken", self.axis, self.indices, self.source.describe()]

    def take(self, axis: int, indices: Sequence[int]) -> Tensor:
        if axis != self.axis:
            return Tensor.take(self, axis, indices)
        return self.source.take(axis, [self.indices[index] for index in indices])

    def _slice(self, axis: int, picked: range) -> Tensor:
        if axis == self.axis:
            return self.source.take(axis, self.indices[picked.start : picked.stop : picked.step])
        source = self.source.slice(axis, picked.start, picked.stop, picked.step)
        return replace(self, shape=_with(self.shape, axis, len(picked)), source=source)

    def _keep_axes(self, axes: Shape) -> Tensor:
        source = self.source._keep_axes(axes)
        return replace(self, shape=_pick(self.shape, axes), source=source, axis=axes.index(self.axis))


@dataclass(frozen=True, slots=True)
class Cast(Tensor):
    """`name` is for the message if a value overflows."""

    dtype: DType
    shape: Shape
    source: Tensor
    name: str = field(compare=False)

    def children(self) -> Sequence[Tensor]:
        return (self.source,)

    def describe(self) -> list[Any]:
        return ["cast", self.dtype.name, self.source.describe()]

    def _slice(self, axis: int, picked: range) -> Tensor:
        return cast(self.source._slice(axis, picked), self.dtype, self.name)

    def _keep_axes(self, axes: Shape) -> Tensor:
        return cast(self.source._keep_axes(axes), self.dtype, self.name)


def whole_file(file: File) -> Tensor:
    return Stored.dense(DType.U8, (file.size,), file, 0)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    first = tensors[0]
    if len({(tensor.dtype, _with(tensor.shape, axis, 0)) for tensor in tensors}) > 1:
        raise ValueError(f"cannot join on axis {axis}: {[(tensor.dtype.name, tensor.shape) for tensor in tensors]}")
    shape = _with(first.shape, axis, sum(tensor.shape[axis] for tensor in tensors))
    parts: list[Tensor] = []
    for tensor in tensors:
        for part in tensor.parts if isinstance(tensor, Concatenated) and tensor.axis == axis else (tensor,):
            if parts and (joined := _join_neighbours(parts[-1], part, axis)):
                parts[-1] = joined
            elif part.count:
                parts.append(part)
    if len(parts) < 2:
        return parts[0] if parts else Zeros(first.dtype, shape)
    return Concatenated(first.dtype, shape, tuple(parts), axis)


def interleave(tensors: Sequence[Tensor], axis: int, blocks: int) -> Tensor:
    """Cut each tensor into `blocks` blocks, and join the first block of each, then the second, and so on."""
    turns = zip(*(tensor.split(axis, blocks) for tensor in tensors), strict=True)
    return concatenate([block for turn in turns for block in turn], axis)


def pad(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Append zeros until the axis has this length."""
    if length < tensor.shape[axis]:
        raise ValueError(f"cannot pad axis {axis} of {tensor.shape} to {length}")
    return concatenate([tensor, Zeros(tensor.dtype, _with(tensor.shape, axis, length - tensor.shape[axis]))], axis)


def cast(tensor: Tensor, dtype: DType, name: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    if not (tensor.dtype.is_plain_float and dtype.is_plain_float):
        raise ValueError(f"cannot cast {name} from {tensor.dtype} to {dtype}")
    if tensor.dtype == DType.F64 and dtype != DType.F32:
        tensor = cast(tensor, DType.F32, name)  # torch rounds twice here too
    return Cast(dtype, tensor.shape, tensor, name)


@lru_cache(SHAPES_REMEMBERED)
def _reach(shape: Shape, strides: Shape) -> int:
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) if all(shape) else 0


@lru_cache(SHAPES_REMEMBERED)
def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _join_neighbours(first: Tensor, second: Tensor, axis: int) -> Stored | None:
    """One view for two, if the second goes on in the file where the first ends."""
    if not (isinstance(first, Stored) and isinstance(second, Stored)):
        return None
    following = first.offset + first.shape[axis] * first.strides[axis] * first.dtype.itemsize
    if (second.offset, second.strides, second.file) != (following, first.strides, first.file):
        return None
    return replace(first, shape=_with(first.shape, axis, first.shape[axis] + second.shape[axis]))


@lru_cache(SHAPES_REMEMBERED)  # so that the slices of all ranks share their shapes and strides
def _with(values: Shape, axis: int, value: int) -> Shape:
    return tuple(map(int, (*values[:axis], value, *values[axis + 1 :])))  # NumPy's numbers are equal keys


@lru_cache(SHAPES_REMEMBERED)
def _pick(values: Shape, axes: Shape) -> Shape:
    return tuple(int(values[axis]) for axis in axes)
