"""Puts an S3 object together from ranges of other files, on the server wherever S3's part limits allow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..access import Storage
from ..files import S3_SCHEME, File, Range
from ..s3.s3_client import CONNECTIONS, Key, S3Client
from ..s3.s3_origin import S3
from ..s3.s3_upload import LARGEST_PART, SMALLEST_PART, Upload, Uploads, copy_object, smallest_part
from ..threads import map_in_threads
from .s3_rehearsal import Abilities

HELD = 1 << 20
COPIED_AT_ONCE = 64 << 20
COPIED_PART = 256 << 20  # a larger copy can keep a connection silent for too long
EQUAL_PART = 16 << 20  # one that spans two objects passes through memory


class PlannedPart(NamedTuple):
    """One range that the server copies, or any number that pass through this machine."""

    ranges: list[Range]
    is_copied: bool

    @property
    def size(self) -> int:
        return sum(item.size for item in self.ranges)


def is_whole_object(ranges: Sequence[Range]) -> bool:
    return len(ranges) == 1 and ranges[0] == ranges[0].file.whole and ranges[0].file.location.startswith(S3_SCHEME)


def plan_parts(ranges: Sequence[Range], abilities: Abilities, memory: int) -> Iterator[PlannedPart]:
    least = smallest_part(sum(item.size for item in ranges))
    may_copy = abilities.copies_parts and ranges[0].file.location.startswith(S3_SCHEME)
    if may_copy and ranges[1:] and abilities.joins_unequal_parts:
        yield from _unequal_parts(ranges, least)
        return
    wished = min(EQUAL_PART, memory // 2) if ranges[1:] else COPIED_PART
    for pieces in _equal_parts(ranges, max(wished, least) if may_copy else least):
        # S3 copies no range of a small object.
        yield PlannedPart(pieces, may_copy and len(pieces) == 1 and pieces[0].file.size > SMALLEST_PART)


def _equal_parts(ranges: Sequence[Range], size: int) -> Iterator[list[Range]]:
    gathered: list[Range] = []
    room = size
    for file, start, stop in ranges:
        while start < stop:
            gathered.append(piece := Range(file, start, min(stop, start + room)))
            start, room = piece.stop, room - piece.size
            if not room:
                yield gathered
                gathered, room = [], size
    if gathered:
        yield gathered


def _unequal_parts(ranges: Sequence[Range], least: int) -> Iterator[PlannedPart]:
    """They end where the ranges do, so that nearly all can be copied."""
    usual = min(max(COPIED_PART, least), LARGEST_PART // 2)
    gathered = PlannedPart([], is_copied=False)
    for file, start, stop in ranges:
        while start < stop:
            if not gathered.ranges and stop - start >= least:
                end = start + usual if stop - start >= usual + least else stop
                yield PlannedPart([Range(file, start, end)], is_copied=True)
            else:
                end = min(stop, start + least - gathered.size)
                gathered.ranges.append(Range(file, start, end))
                if gathered.size == least:
                    yield gathered
                    gathered = PlannedPart([], is_copied=False)
            start = end
    if gathered.ranges:
        yield gathered


class Assembly:
    """Objects whose bytes are with the server, but that appear only when each is completed."""

    def __init__(
        self, storage: Storage, uploads: Uploads, abilities: Abilities, memory: int, advance: Callable[[int], None]
    ) -> None:
        self._abilities = abilities
        self._storage, self._uploads, self._memory, self._advance = storage, uploads, memory, advance
        self._sizes: dict[Key, int] = {}
        self._small: dict[Key, bytearray] = {}
        self._copied: dict[Key, File] = {}
        self._started: dict[Key, Upload] = {}

    def prepare(self, objects: Mapping[Key, Sequence[Range]], *, copies: bool = False) -> None:
        """Small objects wait in memory, since one request makes each. With `copies`, each is one whole object."""
        self._sizes = {key: sum(item.size for item in ranges) for key, ranges in objects.items()}
        copies = copies and self._abilities.copies_objects
        medium = [key for key in objects if copies and HELD < self._sizes[key] <= COPIED_AT_ONCE]
        self._copied = {key: objects[key][0].file for key in medium}
        large = [key for key in objects if self._sizes[key] > HELD and key not in self._copied]
        small = [key for key in objects if self._sizes[key] <= HELD]
        stop = self._storage.stop
        contents = map_in_threads(lambda key: self._read(objects[key]), small, CONNECTIONS, stop)
        self._small = dict(zip(small, contents, strict=True))
        self._advance(sum(self._sizes[key] for key in small + medium))
        self._started = dict(zip(large, map_in_threads(self._uploads.start, large, CONNECTIONS, stop), strict=True))
        planned = {key: plan_parts(objects[key], self._abilities, self._memory) for key in large}
        parts = [(key, number, part) for key in large for number, part in enumerate(planned[key], 1)]
        largest = max((part.size for _, _, part in parts if not part.is_copied), default=1)
        map_in_threads(self._add, parts, min(max(self._memory // largest, 1), CONNECTIONS), stop)
        originals = {part.ranges[0].file for _, _, part in parts if part.is_copied}
        map_in_threads(S3(self._uploads.client).require_unchanged, originals, CONNECTIONS, stop)

    def complete(self, client: S3Client, before: Mapping[Key, str], key: Key) -> str:
        """Returns the ETag. `before` has those of the objects that are written over."""
        if key in self._small:
            return client.put(key, self._small[key])
        if key in self._copied:
            return copy_object(client, self._copied[key], key)
        return self._started[key].complete(client, self._sizes[key], before.get(key))

    def _add(self, numbered: tuple[Key, int, PlannedPart]) -> None:
        key, number, part = numbered
        if part.is_copied:
            self._started[key].copy(number, part.ranges[0])
        else:
            self._started[key].send(number, self._read(part.ranges))
        self._advance(part.size)

    def _read(self, ranges: Sequence[Range]) -> bytearray:
        content, position = bytearray(sum(item.size for item in ranges)), 0
        for item in ranges:
            self._storage.read_into(item.file, item.start, memoryview(content)[position : position + item.size])
            position += item.size
        return content
