"""Evaluates tensors block by block, in order, within a memory budget.

Threads read and compute the next blocks while the caller writes or compares the current one.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..storage import Range
from .computed import Computed
from .expressions import Stored, Tensor
from .workspace import Array, Reader, Workspace, as_bytes, footprint

Tag = TypeVar("Tag")
Bundle = Sequence[tuple[Tag, Tensor]]

LARGEST_BLOCK = 4 << 20  # larger blocks leave the processor's cache between being read and being written
SMALLEST_BLOCK = 256
THREADS = min(max(os.cpu_count() or 1, 2), 4)
WORKSPACES = THREADS + 1  # one is with the caller
BUFFERS_PER_WORKSPACE = 2


@dataclass(frozen=True)
class Evaluated(Generic[Tag]):
    """The next bytes of the tensor that was given with `tag`. They are valid until the next block is asked for."""

    tag: Tag
    piece: Tensor
    bits: Array

    @property
    def data(self) -> memoryview:
        return as_bytes(self.bits)

    @property
    def origin(self) -> Range | None:
        """The source range that holds exactly these bytes, if they are untouched."""
        return self.piece.span if isinstance(self.piece, Stored) and self.piece.is_dense else None


def evaluate(bundles: Iterable[Bundle[Tag]], read: Reader, memory: int) -> Generator[list[Evaluated[Tag]], None, None]:
    """Yield each bundle as one or more lists of blocks: a block of each of its tensors, in the order given.

    The tensors of a bundle advance together. So slices of one source share its reads, and tensors of equal
    shape are cut at the same places.
    """
    size = max(SMALLEST_BLOCK, min(LARGEST_BLOCK, memory // (WORKSPACES * BUFFERS_PER_WORKSPACE)))
    free = [Workspace(size, read) for _ in range(WORKSPACES)]
    running: deque[tuple[Workspace, Future[list[list[Evaluated[Tag]]]]]] = deque()
    with ThreadPoolExecutor(THREADS, "ckptflow-block") as pool:
        for batch in _batches(bundles, size):
            if not free:
                workspace, oldest = running.popleft()
                yield from oldest.result()
                free.append(workspace)
            workspace = free.pop()
            running.append((workspace, pool.submit(_compute, workspace, batch)))
        for _, future in running:
            yield from future.result()


def cut(bundle: Bundle[Tag], limit: int, cost: Callable[[Tensor], int]) -> Iterator[tuple[Bundle[Tag], int]]:
    """Cut a bundle into consecutive ones that cost at most `limit`, as far as single elements allow."""
    total = sum(cost(tensor) for _, tensor in bundle)
    longest = max((_steps(tensor)[2] for _, tensor in bundle if tensor.count > 1), default=1)
    if total <= limit or longest == 1:
        yield bundle, total
        return
    parts = math.ceil(longest / max(1, longest * limit // total))
    for index in range(parts):
        pieces = [(tag, piece) for tag, tensor in bundle if (piece := _part(tensor, index, parts))]
        yield from cut(pieces, limit, cost)


def _part(tensor: Tensor, index: int, parts: int) -> Tensor | None:
    if tensor.count <= 1:
        return tensor if index == 0 else None
    axis, step, count = _steps(tensor)
    start, stop = (min(count * bound // parts * step, tensor.shape[axis]) for bound in (index, index + 1))
    return tensor.slice(axis, start, stop) if start < stop else None


def _steps(tensor: Tensor) -> tuple[int, int, int]:
    """The axis on which slices are consecutive runs of the tensor's bytes, the least such slice, and their number."""
    if isinstance(tensor, Computed) and (band := tensor.operation.band):
        return 0, band, -(-tensor.shape[0] // band)
    return next((axis, 1, length) for axis, length in enumerate(tensor.shape) if length > 1)


def _batches(bundles: Iterable[Bundle[Tag]], size: int) -> Iterator[list[Bundle[Tag]]]:
    """Cut large bundles and gather small ones, so that each batch fills one workspace."""
    batch: list[Bundle[Tag]] = []
    used = 0
    for bundle in bundles:
        for piece, cost in cut(bundle, size, footprint):
            if batch and used + cost > size:
                yield batch
                batch, used = [], 0
            batch.append(piece)
            used += cost
    if batch:
        yield batch


def _compute(workspace: Workspace, batch: list[Bundle[Tag]]) -> list[list[Evaluated[Tag]]]:
    results = iter(workspace.compute([tensor for bundle in batch for _, tensor in bundle]))
    return [[Evaluated(tag, tensor, next(results)) for tag, tensor in bundle] for bundle in batch]
