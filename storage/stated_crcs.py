"""The CRC-32s that a zip states for its members, checked on the bytes as they are read for other ends.

Threads read a member in any order, so the CRCs of its pieces are joined as they meet.
"""

import threading
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from zlib_ng import zlib_ng

from ..errors import BadWeightsError
from .files import File, Range

DESCRIPTOR = b"PK\x07\x08"
STOP = attrgetter("data.stop")


class _Piece(NamedTuple):
    start: int
    stop: int
    crc32: int


@dataclass(slots=True, eq=False)
class Member:
    """A `crc32` of None is still to be read from the descriptor that follows the data."""

    data: Range
    where: str
    name: str
    crc32: int | None
    is_sound: bool = False
    pieces: list[_Piece] = field(default_factory=list)

    @property
    def descriptor(self) -> Range:
        return Range(self.data.file, self.data.stop, self.data.stop + len(DESCRIPTOR) + 4)

    def unread(self, start: int, stop: int) -> list[Range]:
        gaps, start, stop = [], max(start, self.data.start), min(stop, self.data.stop)
        for piece in self.pieces:
            gaps.append(Range(self.data.file, start, min(piece.start, stop)))
            start = max(start, piece.stop)
        return [gap for gap in (*gaps, Range(self.data.file, start, stop)) if gap.size > 0]

    def join(self, new: _Piece) -> None:
        joined: list[_Piece] = []
        for piece in sorted([*self.pieces, new]):
            if joined and joined[-1].stop == piece.start:
                start, _, crc = joined.pop()
                piece = _Piece(start, piece.stop, zlib_ng.crc32_combine(crc, piece.crc32, piece.stop - piece.start))
            joined.append(piece)
        self.pieces = joined


class StatedCrcs:
    """Members are noted only while it `is_collecting`."""

    def __init__(self) -> None:
        self.is_collecting = False
        self._members: dict[File, list[Member]] = {}
        self._lock = threading.Lock()

    @property
    def has_members(self) -> bool:
        return bool(self._members)

    def add(self, member: Member) -> None:
        """torch writes a CRC of zero when it is told to compute none."""
        with self._lock:
            if self.is_collecting and member.crc32 != 0 and member.data.size and not self._within(member.data):
                insort(self._members.setdefault(member.data.file, []), member, key=STOP)

    def within(self, span: Range) -> list[Member]:
        if not self._members:
            return []
        with self._lock:
            return self._within(span)

    def _within(self, span: Range) -> list[Member]:
        members = self._members.get(span.file, [])
        first = last = bisect_right(members, span.start, key=STOP)
        while last < len(members) and members[last].data.start < span.stop:
            last += 1
        return members[first:last]

    def descriptors(self, span: Range) -> Iterator[Range]:
        """Those that reading this range leads to, so that they are downloaded with it."""
        return (item.descriptor for item in self.within(span) if item.crc32 is None and item.data.stop <= span.stop)

    def check(self, span: Range, content: memoryview, read: Callable[[Range], bytes]) -> None:
        """Raise if these bytes complete a member that fails its CRC."""
        for member in self.within(span):
            if member.is_sound:
                continue
            if member.crc32 is None and member.data.stop <= span.stop:
                descriptor = read(member.descriptor)
                member.crc32 = int.from_bytes(descriptor[-4:], "little") if descriptor.startswith(DESCRIPTOR) else 0
            while gaps := member.unread(span.start, span.stop):
                _, start, stop = gaps[0]
                crc = zlib_ng.crc32(content[start - span.start : stop - span.start])
                with self._lock:
                    if member.unread(start, stop) == gaps[:1]:  # unless another thread was quicker
                        member.join(_Piece(start, stop, crc))
            if not member.unread(*member.data[1:]):
                member.is_sound = member.crc32 in (0, member.pieces[0].crc32)
                if not member.is_sound:
                    raise BadWeightsError(
                        f"{member.where} is damaged: its entry {member.name} fails its CRC. Download or copy it again. "
                        "If you changed it in place on purpose, load it and save it again with torch."
                    )
