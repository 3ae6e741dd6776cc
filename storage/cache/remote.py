"""The two ways of reading a remote file: through the download cache, or streamed with no disk."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from ...errors import DamagedDownloadError, StoppedError, TransientError
from ..files import File, Listing, Range, has_checksum, matches_checksum, merge_ranges
from ..retries import Retrier
from ..threads import map_in_threads
from .download_cache import RangeCache, VanishedError
from .read_ahead import CONNECTIONS, SMALL_READ, ReadAhead
from .requests import HEADER_GAP, bridged

SMALLEST_SHARE = 8 << 20  # the Hub limits requests, not bytes
LARGEST_REQUEST = 64 << 20


class Origin(Protocol):
    """A server that holds files."""

    def list_folder(self, location: str) -> Listing:
        """The content of a folder; empty if there is no such folder."""

    def chunks(self, wanted: Range) -> Iterator[bytes]:
        """One request: exactly these bytes of that version of the file, or an error after some of them."""

    def require_unchanged(self, file: File) -> None:
        """Raise if the location now holds another version."""


@dataclass(eq=False)
class _Remote:
    origin: Origin
    retry: Retrier
    on_download: Callable[[int], None]

    def list_folder(self, location: str) -> Listing:
        return self.origin.list_folder(location)

    def _chunks(self, wanted: Range) -> Iterator[bytes]:
        for chunk in self.origin.chunks(wanted):
            if self.retry.stop.is_set():
                raise StoppedError
            self.on_download(len(chunk))
            yield chunk


class CachedRemote(_Remote):
    def __init__(self, origin: Origin, retry: Retrier, on_download: Callable[[int], None], cache_dir: Path) -> None:
        super().__init__(origin, retry, on_download)
        self._cache = RangeCache(cache_dir)
        self._confirmed: set[File] = set()
        self._fetching = threading.Lock()

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        try:
            self._read(file, offset, buffer)
        except VanishedError:  # the cache was pruned meanwhile
            self._cache[file].rescan()
            self._read(file, offset, buffer)

    def _read(self, file: File, offset: int, buffer: memoryview) -> None:
        for gap in self._cache[file].gaps(offset, offset + len(buffer), verify=True):
            self._download(gap)
        self._cache[file].read_into(offset, buffer)

    def bytes_to_fetch(self, ranges: Sequence[Range]) -> int:
        return sum(gap.size for gap in self._gaps(ranges, verify=False))

    def fetch(self, ranges: Sequence[Range]) -> None:
        # One caller at a time, so that two units never download the same bytes.
        with self._fetching:
            for file in {item.file for item in ranges}:
                self._cache[file].rescan()  # another job may have added to it
            gaps = self._gaps(ranges, verify=True)
            share = sum(gap.size for gap in gaps) // CONNECTIONS + 1
            size = min(max(share, SMALLEST_SHARE), LARGEST_REQUEST)
            requests = [
                Range(file, at, min(at + size, stop)) for file, start, stop in gaps for at in range(start, stop, size)
            ]
            map_in_threads(self._download, requests, CONNECTIONS, self.retry.stop)

    def bytes_to_confirm(self, file: File) -> int:
        is_due = has_checksum(file) and file not in self._confirmed
        return file.size if is_due and not self._cache[file].gaps(0, file.size, verify=False) else 0

    def confirm(self, file: File, advance: Callable[[int], None]) -> bool:
        """A checksum can be compared only when the cache holds the whole file."""
        self.origin.require_unchanged(file)
        if not has_checksum(file):
            return True
        cached = self._cache[file]
        whole = not cached.gaps(0, file.size, verify=False) and not cached.gaps(0, file.size, verify=True)
        if whole and not self._matches_checksum(file, advance):
            raise DamagedDownloadError(f"{_damaged(file)} It has been removed from the cache: run the job again.")
        return whole

    def distrust(self) -> None:
        for cached in self._cache.opened():
            if cached.file not in self._confirmed:
                cached.remove_used()

    def _matches_checksum(self, file: File, advance: Callable[[int], None] = lambda _size: None) -> bool:
        """A file that does not match is removed from the cache."""
        if file not in self._confirmed:
            if matches_checksum(file, self._cache[file].chunks(), advance):
                self._confirmed.add(file)
            else:
                self._cache[file].clear()
        return file in self._confirmed

    def _gaps(self, ranges: Sequence[Range], *, verify: bool) -> list[Range]:
        """Headers that the cache holds already are fetched again, rather than cut a request in two."""
        spans = bridged(merge_ranges(ranges))
        return [
            gap for file, *span in spans for gap in bridged(self._cache[file].gaps(*span, verify=verify), HEADER_GAP)
        ]

    def _download(self, wanted: Range) -> None:
        file, cached = wanted.file, self._cache[wanted.file]

        def attempt() -> None:
            for gap in self._gaps([wanted], verify=True):  # what the last attempt left
                cached.store(gap, self._chunks(gap))
            if wanted.size == file.size and has_checksum(file) and not self._matches_checksum(file):
                raise TransientError(_damaged(file))

        self.retry(attempt)


class StreamedRemote(_Remote):
    def __init__(
        self,
        origin: Origin,
        retry: Retrier,
        on_download: Callable[[int], None],
        memory: int,
        on_passing: Callable[[File, int, memoryview], None],
    ) -> None:
        super().__init__(origin, retry, on_download)
        self._on_passing = on_passing
        self._ahead = ReadAhead(self._download, memory)
        self._tiny_file = lru_cache(64)(self._whole)  # configs are looked into, and then copied
        self._confirmed: set[File] = set()

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if len(buffer) == file.size <= SMALL_READ:
            buffer[:] = self._tiny_file(file)
        else:
            self._ahead.read_into(file, offset, buffer)

    def bytes_to_fetch(self, ranges: Sequence[Range]) -> int:
        return sum(item.size for item in bridged(merge_ranges(ranges)))

    def fetch(self, ranges: Sequence[Range]) -> None:
        self._ahead.announce([item for item in ranges if not item.size == item.file.size <= SMALL_READ])

    def bytes_to_confirm(self, file: File) -> int:
        return 0

    def confirm(self, file: File, advance: Callable[[int], None]) -> bool:
        self.origin.require_unchanged(file)
        return file in self._confirmed or not has_checksum(file)

    def distrust(self) -> None:
        self._tiny_file.cache_clear()

    def _whole(self, file: File) -> bytearray:
        self._download(file, 0, memoryview(content := bytearray(file.size)))
        return content

    def _download(self, file: File, offset: int, buffer: memoryview) -> None:
        done = 0

        def attempt() -> None:
            nonlocal done
            if done == len(buffer):  # the last answer ran over, or failed its checksum
                done = 0
            for chunk in self._chunks(Range(file, offset + done, offset + len(buffer))):
                buffer[done : done + len(chunk)] = chunk
                done += len(chunk)
            if done == file.size and has_checksum(file):
                if not matches_checksum(file, [buffer]):
                    raise TransientError(_damaged(file))
                self._confirmed.add(file)

        self.retry(attempt)
        self._on_passing(file, offset, buffer)


def _damaged(file: File) -> str:
    return f"{file.location} arrived damaged: its checksum is not the one that the Hub lists."
