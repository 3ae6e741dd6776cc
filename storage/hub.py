"""Reading from the Hub: a pinned commit, and parallel range requests into the download cache."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ..errors import BadInputError, DamagedDownloadError, StoppedError, TransientError
from . import hub_client
from .cache import RangeCache
from .files import File, Listing, Range, is_inside
from .threads import abandonable, map_in_threads

CONNECTIONS = 8
SMALLEST_SHARE = 8 << 20  # the Hub limits requests, not bytes
LARGEST_REQUEST = 64 << 20
BRIDGED_SHARE = 0.01  # a gap is fetched to save a request only if it is this small beside what follows it
LISTING_SECONDS = 360  # the client sets no timeout here, and may itself wait out a five-minute rate limit
REQUEST_RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)

Answer = TypeVar("Answer")


class Hub:
    def __init__(self, cache_dir: Path, on_download: Callable[[int], None], stop: threading.Event) -> None:
        self._cache = RangeCache(cache_dir)
        self._on_download = on_download
        self._stop = stop
        self._commits: dict[tuple[str, str | None], str] = {}
        self._listings: dict[str, Listing] = defaultdict(Listing)
        self._addresses: dict[File, tuple[str, str, str]] = {}
        self._confirmed: set[File] = set()
        self._fetching = threading.Lock()

    def pin(self, repository: str, revision: str | None) -> str:
        """The commit that a revision names. It is asked once, so that a retry keeps to it."""
        if (repository, revision) not in self._commits:
            commit = self._retry(lambda: hub_client.resolve_commit(repository, revision))
            for entry in self._retry(lambda: hub_client.list_files(repository, commit), LISTING_SECONDS):
                identity = f"sha256:{entry.lfs.sha256}" if entry.lfs else f"git:{entry.blob_id}"
                self._add(repository, commit, entry.path, entry.size, identity)
            self._commits[repository, revision] = commit
        return self._commits[repository, revision]

    def _add(self, repository: str, commit: str, path: str, size: int, identity: str) -> None:
        if not is_inside(path):
            raise BadInputError(f"{repository} lists the file {path!r}, which is outside the repository.")
        *folders, name = path.split("/")
        location = f"hf://{repository}@{commit}"
        for folder in folders:
            self._listings[location].folders.add(folder)
            location += f"/{folder}"
        file = File(f"{location}/{name}", size, identity)
        self._listings[location].files[name] = file
        self._addresses[file] = repository, commit, path

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        cached = self._cache[file]
        for gap in cached.gaps(offset, offset + len(buffer), verify=True):
            self._download(gap)
        cached.read_into(offset, buffer)

    def bytes_to_fetch(self, ranges: Sequence[Range]) -> int:
        return sum(gap.size for gap in self._gaps(ranges, verify=False))

    def fetch(self, ranges: Sequence[Range]) -> None:
        # One caller at a time, so that two units never download the same bytes.
        with self._fetching:
            gaps = self._gaps(ranges, verify=True)
            share = sum(gap.size for gap in gaps) // CONNECTIONS + 1
            size = min(max(share, SMALLEST_SHARE), LARGEST_REQUEST)
            requests = [
                Range(file, at, min(at + size, stop)) for file, start, stop in gaps for at in range(start, stop, size)
            ]
            map_in_threads(self._download, requests, CONNECTIONS, self._stop)

    def bytes_to_confirm(self, file: File) -> int:
        return 0 if file in self._confirmed or self._cache[file].gaps(0, file.size, verify=False) else file.size

    def confirm(self, file: File, advance: Callable[[int], None]) -> bool:
        """Compare with the Hub's checksum, which is possible only when the cache holds the whole file."""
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
            kind, _, expected = file.identity.partition(":")
            git_prefix = b"blob %d\0" % file.size
            digest = hashlib.sha256() if kind == "sha256" else hashlib.sha1(git_prefix, usedforsecurity=False)
            for chunk in self._cache[file].chunks():
                digest.update(chunk)
                advance(len(chunk))
            if digest.hexdigest() == expected:
                self._confirmed.add(file)
            else:
                self._cache[file].clear()
        return file in self._confirmed

    def _gaps(self, ranges: Sequence[Range], *, verify: bool) -> list[Range]:
        bridged: list[Range] = []
        for item in ranges:
            if bridged and bridged[-1].file == item.file and item.start - bridged[-1].stop <= item.size * BRIDGED_SHARE:
                bridged[-1] = bridged[-1]._replace(stop=item.stop)
            else:
                bridged.append(item)
        return [gap for file, start, stop in bridged for gap in self._cache[file].gaps(start, stop, verify=verify)]

    def _download(self, wanted: Range) -> None:
        def attempt() -> None:
            self._cache[wanted.file].store(wanted, self._chunks(wanted))
            if wanted.size == wanted.file.size and not self._matches_checksum(wanted.file):
                raise TransientError(_damaged(wanted.file))

        self._retry(attempt)

    def _chunks(self, wanted: Range) -> Iterator[bytes]:
        for chunk in hub_client.stream_range(*self._addresses[wanted.file], wanted):
            if self._stop.is_set():
                raise StoppedError
            self._on_download(len(chunk))
            yield chunk

    def _retry(self, request: Callable[[], Answer], seconds: float = float("inf")) -> Answer:
        delays = iter(REQUEST_RETRY_DELAYS)
        while True:
            try:
                return abandonable(request, self._stop, seconds)
            except TimeoutError:
                fault = TransientError(f"The Hub did not answer within {seconds:.0f} s.")
            except TransientError as error:
                fault = error
            if (delay := next(delays, None)) is None:
                raise fault
            if self._stop.wait(max(delay, fault.wait if isinstance(fault, hub_client.HubBusyError) else 0)):
                raise StoppedError("The job was stopped.")

    def list_folder(self, location: str) -> Listing:
        return self._listings[location]


def _damaged(file: File) -> str:
    return f"{file.location} arrived damaged: its checksum is not the one that the Hub lists."
