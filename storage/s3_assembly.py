"""Puts an S3 object together from ranges of other files, on the server wherever S3's part limits allow."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .access import Storage
from .files import Range
from .folder import S3_SCHEME
from .s3_client import CONNECTIONS, Key, S3Client
from .s3_upload import LARGEST_PART, Upload, Uploads, smallest_part
from .threads import map_in_threads

HELD = 1 << 20
COPIED_PART = 256 << 20  # a larger copy can keep a connection silent for too long


class PlannedPart(NamedTuple):
    """One range that the server copies, or any number that pass through this machine."""

    ranges: list[Range]
    is_copied: bool

    @property
    def size(self) -> int:
        return sum(item.size for item in self.ranges)


def plan_parts(ranges: Sequence[Range]) -> Iterator[PlannedPart]:
    least = smallest_part(sum(item.size for item in ranges))
    usual = min(max(COPIED_PART, least), LARGEST_PART // 2)
    gathered = PlannedPart([], is_copied=False)
    for file, start, stop in ranges:
        while start < stop:
            if not gathered.ranges and stop - start >= least and file.location.startswith(S3_SCHEME):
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

    def __init__(self, storage: Storage, uploads: Uploads, memory: int, advance: Callable[[int], None]) -> None:
        self._storage, self._uploads, self._memory, self._advance = storage, uploads, memory, advance
        self._sizes: dict[Key, int] = {}
        self._small: dict[Key, bytearray] = {}
        self._started: dict[Key, Upload] = {}

    def prepare(self, objects: dict[Key, Sequence[Range]]) -> None:
        """Small objects wait in memory, since one request makes each."""
        self._sizes = {key: sum(item.size for item in ranges) for key, ranges in objects.items()}
        large = [key for key in objects if self._sizes[key] > HELD]
        small = [key for key in objects if self._sizes[key] <= HELD]
        stop = self._storage.stop
        contents = map_in_threads(lambda key: self._read(objects[key]), small, CONNECTIONS, stop)
        self._small = dict(zip(small, contents, strict=True))
        self._advance(sum(map(len, contents)))
        self._started = dict(zip(large, map_in_threads(self._uploads.start, large, CONNECTIONS, stop), strict=True))
        parts = [(key, number, part) for key in large for number, part in enumerate(plan_parts(objects[key]), 1)]
        largest = max((part.size for _, _, part in parts if not part.is_copied), default=1)
        map_in_threads(self._add, parts, min(max(self._memory // largest, 1), CONNECTIONS), stop)

    def complete(self, client: S3Client, key: Key) -> str:
        """Returns the ETag."""
        if key in self._small:
            return client.put(key, self._small[key])
        return self._started[key].complete(client, self._sizes[key])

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
