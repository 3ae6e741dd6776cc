"""Files whose segments are made when they are asked for, since a large model has them by the million."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ..tensors import Tensor
from .segments import Segment

BLOCK = 1 << 20

Cut = Callable[[Tensor, int], Tensor]


class Share(NamedTuple):
    """`cut(whole, rank)` is a rank's part of a tensor. It only slices and joins, and equal cuts are one object."""

    whole: Tensor
    cut: Cut


@dataclass(frozen=True, eq=False, slots=True)
class Sharded:
    """The segments of `pattern`, whose tensors stand for this rank's part of each share. Ranks have both in common."""

    pattern: Sequence[Segment]
    shares: Sequence[Share]
    rank: int

    def tensor(self, number: int) -> Tensor:
        whole, cut = self.shares[number]
        return cut(whole, self.rank)

    def __iter__(self) -> Iterator[Segment]:
        tensors = map(self.tensor, range(len(self.shares)))
        return (next(tensors) if isinstance(segment, Tensor) else segment for segment in self.pattern)


class Rendered:
    """Literal bytes that are too many to keep, in blocks. `render` gives them anew each time, in pieces of any size."""

    def __init__(self, render: Callable[[], Iterable[bytes]]) -> None:
        self._render, self.sizes, digest = render, list[int](), xxhash.xxh3_128()
        for block in self:
            digest.update(block)
            self.sizes.append(len(block))
        self.digest, self.size = digest.hexdigest(), sum(self.sizes)
        self._lock, self._blocks, self._at, self._block = threading.Lock(), iter(self), -1, b""

    def __iter__(self) -> Iterator[bytes]:
        block = bytearray()
        for piece in self._render():
            block += piece
            if len(block) >= BLOCK:
                yield bytes(block)
                block.clear()
        yield bytes(block)

    def __getitem__(self, at: int) -> bytes:
        """Quick only in rising order."""
        with self._lock:
            if at < self._at:
                self._blocks, self._at = iter(self), -1
            while self._at < at:
                self._block, self._at = next(self._blocks), self._at + 1
            return self._block


Content = list[Segment] | Sharded | Rendered  # each gives its segments when iterated
