"""Computes one block of tensors in two fixed buffers, reading each source byte once."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage import File
from . import casting
from .computed import Computed
from .expressions import Cast, Concatenated, Stored, Taken, Tensor, Zeros

Array = NDArray[Any]
Reader = Callable[[File, int, memoryview], None]
Leaf = tuple[Stored, Array]

ALIGNMENT = 8
SCRATCH_PRICE = 4  # an operation's own arrays lie outside the arena, so they are kept to a fraction of its size
DIRECT_READ = 256 << 10  # from this size on, a read of its own is cheaper than a merged read and a copy


def footprint(tensor: Tensor) -> int:
    """The bytes of a workspace that computing this tensor takes."""
    return _aligned(tensor.nbytes) + _temporaries(tensor)


def _temporaries(tensor: Tensor) -> int:
    if isinstance(tensor, Cast):
        return footprint(tensor.source)
    if isinstance(tensor, Taken):
        return 2 * footprint(tensor.source.slice(tensor.axis, 0, 1)) * len(tensor.indices)
    if isinstance(tensor, Computed) and tensor.count:
        if tensor.operation.is_elementwise and not tensor.operation.rows_share_inputs:
            return _needs(tensor)
        # What a single value needs, such as its whole row, cannot be cut away, so it is not charged.
        return _needs(tensor) - _needs(tensor.first_value())
    return sum(map(_temporaries, tensor.children()))


def _needs(tensor: Computed) -> int:
    inputs = tensor.children()
    scratch = tensor.operation.scratch * max(item.count for item in (tensor, *inputs))
    return sum(map(footprint, inputs)) + SCRATCH_PRICE * scratch


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def as_bytes(array: Array) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


class Workspace:
    """An arena for results and temporaries, and a window through which strided and small reads pass."""

    def __init__(self, size: int, read: Reader) -> None:
        self._read = read
        self._arena = np.empty(size, np.uint8)
        self._window = np.empty(size, np.uint8)
        self._used = 0
        self._last_inputs: tuple[Sequence[Tensor], list[Array]] = ((), [])

    def compute(self, tensors: Sequence[Tensor]) -> list[Array]:
        """The tensors' bits, as unsigned integers. They stay valid until the next call."""
        self._used = 0
        return self._compute(tensors)

    def _compute(self, tensors: Sequence[Tensor]) -> list[Array]:
        leaves: list[Leaf] = []
        afterwards: list[Callable[[], None]] = []
        self._last_inputs = ((), [])
        results = [self._allocate(tensor) for tensor in tensors]
        for tensor, result in zip(tensors, results, strict=True):
            self._collect(tensor, result, leaves, afterwards)
        self._read_leaves(leaves)
        for step in afterwards:
            step()
        return results

    def _allocate(self, tensor: Tensor) -> Array:
        start, self._used = self._used, self._used + _aligned(tensor.nbytes)
        if self._used > len(self._arena):  # single elements of very many tensors, under a tiny budget
            return np.empty(tensor.shape, tensor.dtype.bits)
        return np.ndarray(tensor.shape, tensor.dtype.bits, self._arena, start)

    def _collect(self, tensor: Tensor, out: Array, leaves: list[Leaf], afterwards: list[Callable[[], None]]) -> None:
        if not tensor.count:
            return
        match tensor:
            case Stored():
                leaves.extend(self._fitting(tensor, out))
            case Zeros():
                out[...] = 0
            case Concatenated():
                for part, start, stop in tensor.placed():
                    self._collect(part, out[_on(tensor.axis, slice(start, stop))], leaves, afterwards)
            case Cast():
                source = self._allocate(tensor.source)
                self._collect(tensor.source, source, leaves, afterwards)
                afterwards.append(partial(casting.convert, tensor, source, out))
            case Taken():
                afterwards.append(partial(self._gather, tensor, out))
            case Computed() if tensor.operation.is_elementwise:
                afterwards.append(partial(tensor.write, self._inputs(tensor, leaves, afterwards), out))
            case Computed():
                afterwards.append(partial(self._work_out, tensor, out))
            case _:
                raise TypeError(f"cannot evaluate {type(tensor).__name__}")

    def _inputs(self, node: Computed, leaves: list[Leaf], afterwards: list[Callable[[], None]]) -> list[Array]:
        """A band's scales and codes come one after the other, and share theirs."""
        items = node.children()
        if not (node.operation.band and items == self._last_inputs[0]):
            inputs = [self._allocate(item) for item in items]
            for item, bits in zip(items, inputs, strict=True):
                self._collect(item, bits, leaves, afterwards)
            self._last_inputs = items, inputs
        return self._last_inputs[1]

    def _fitting(self, leaf: Stored, out: Array) -> Iterator[Leaf]:
        """Cut a view whose elements lie far apart until each piece's span fits the window."""
        if leaf.span.size <= len(self._window):
            yield leaf, out
            return
        axis = max((axis for axis, length in enumerate(leaf.shape) if length > 1), key=leaf.strides.__getitem__)
        start = 0
        for piece in leaf.split(axis, min(leaf.shape[axis], math.ceil(leaf.span.size / len(self._window)))):
            assert isinstance(piece, Stored)
            yield from self._fitting(piece, out[_on(axis, slice(start, start + piece.shape[axis]))])
            start += piece.shape[axis]

    def _read_leaves(self, leaves: list[Leaf]) -> None:
        neighbours: list[Leaf] = []
        stop = 0
        for leaf, out in sorted(leaves, key=lambda pair: pair[0].span):
            span = leaf.span
            if span.size >= DIRECT_READ and leaf.is_dense and out.flags.c_contiguous:
                self._read(span.file, span.start, as_bytes(out))
                continue
            if neighbours:
                first = neighbours[0][0].span
                if span.file != first.file or span.start > stop or span.stop - first.start > len(self._window):
                    self._read_together(neighbours, stop)
                    neighbours = []
            stop = max(stop, span.stop) if neighbours else span.stop
            neighbours.append((leaf, out))
        if neighbours:
            self._read_together(neighbours, stop)

    def _read_together(self, leaves: list[Leaf], stop: int) -> None:
        file, start, _ = leaves[0][0].span
        self._read(file, start, self._window[: stop - start].data)
        for leaf, out in leaves:
            strides = [stride * leaf.dtype.itemsize for stride in leaf.strides]
            np.copyto(out, np.ndarray(leaf.shape, leaf.dtype.bits, self._window, leaf.offset - start, strides))

    def _gather(self, node: Taken, out: Array) -> None:
        """Go through the source in stretches no longer than the result, so that any permutation fits."""
        indices, used = np.array(node.indices), self._used
        stretch = len(indices)
        for number in np.unique(indices // stretch).tolist():
            start = number * stretch
            stop = min(start + stretch, node.source.shape[node.axis])
            (values,) = self._compute([node.source.slice(node.axis, start, stop)])
            wanted = np.flatnonzero((indices >= start) & (indices < stop))
            out[_on(node.axis, wanted)] = values.take(indices[wanted] - start, node.axis)
            self._used = used

    def _work_out(self, node: Computed, out: Array) -> None:
        inputs, used = node.children(), self._used
        node.write(self._compute(inputs), out)
        self._used = used


def _on(axis: int, index: slice | Array) -> tuple[slice | Array, ...]:
    return (*[slice(None)] * axis, index)
