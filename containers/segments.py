"""A file to be written is a list of segments, whose sizes are known before any weight is read."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..tensors import Tensor


@dataclass(frozen=True)
class Crc:
    """Four little-endian bytes: the CRC-32 of the tensor that stands `back` segments earlier."""

    back: int


Segment = bytes | Tensor | Crc


def size_of(segment: Segment) -> int:
    if isinstance(segment, Tensor):
        return segment.nbytes
    return 4 if isinstance(segment, Crc) else len(segment)


def total_size(segments: Iterable[Segment]) -> int:
    return sum(map(size_of, segments))
