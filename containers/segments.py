"""A file to be written is a list of segments, whose sizes are known before any weight is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..tensors import Tensor


@dataclass(frozen=True)
class Crc:
    """Four little-endian bytes: the CRC-32 of the tensor that stands `back` segments earlier."""

    back: int


@dataclass(frozen=True)
class FileCrc(Crc):
    """Four big-endian bytes: the CRC-32 of all that precedes the segment `back` places earlier. Not for `compact`."""


Segment = bytes | Tensor | Crc


def size_of(segment: Segment) -> int:
    if isinstance(segment, bytes):
        return len(segment)
    return 4 if isinstance(segment, Crc) else segment.nbytes


def total_size(segments: Iterable[Segment]) -> int:
    return sum(map(size_of, segments))


def compact(segments: Sequence[Segment]) -> list[Segment]:
    """The same file, with neighbouring literal bytes joined."""
    joined: list[Segment] = []
    moved_to: dict[int, int] = {}
    for is_literal, run in groupby(enumerate(segments), key=lambda item: isinstance(item[1], bytes)):
        if is_literal:
            joined.append(b"".join(segment for _, segment in run if isinstance(segment, bytes)))
            continue
        for at, segment in run:
            moved_to[at] = len(joined)
            joined.append(Crc(len(joined) - moved_to[at - segment.back]) if isinstance(segment, Crc) else segment)
    return joined
