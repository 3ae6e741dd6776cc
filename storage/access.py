"""Sends each read to the backend that owns the file."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import BadInputError, BadWeightsError, CheckFailedError, DamagedDownloadError
from . import views
from .assumptions import Assumptions
from .cache.recent_pages import Revisited
from .cache.remote import CachedRemote, Origin, StreamedRemote
from .cache.retained import Retained
from .files import HUB_SCHEME, S3_SCHEME, Backend, File, Listing, Range
from .local.disk import LocalDisk
from .retries import Retrier
from .stated_crcs import StatedCrcs
from .threads import map_in_threads

if TYPE_CHECKING:
    from .hub.hub_origin import Hub
    from .s3.s3_client import S3Client

HASHERS = 4

STREAM_MEMORY = 64 << 20


class Storage:
    """One job's access to files. `on_download` is told of each byte that crosses the network.

    With `stream`, remote files are read through that many bytes of memory, and never touch the disk.
    """

    def __init__(
        self,
        cache_dir: Path,
        on_download: Callable[[int], None] = lambda _size: None,
        stop: threading.Event | None = None,
        *,
        stream: int | None = None,
        output_memory: int = STREAM_MEMORY,
        say: Callable[[str], None] = lambda _message: None,
    ) -> None:
        self.cache_dir = cache_dir
        self.stop = stop or threading.Event()
        self.retry = Retrier(self.stop, say)
        self.is_streaming = stream is not None
        self._on_download = on_download
        self._stream, self._output_memory = stream, output_memory
        self._parent: Storage | None = None
        self._disk = LocalDisk()
        self.assumptions = Assumptions()
        self.crcs = StatedCrcs()
        self.listings: dict[str, Listing] = {}  # every folder that was looked into
        self._retained = Retained()
        self._revisited = Revisited(
            lambda file, *at: self._backend(file.location).read_into(file, *at), (stream or 0) // 2
        )

    @cached_property
    def outputs(self) -> "Storage":
        """For staged and published files, which are neither cached nor counted as downloads."""
        outputs = Storage(self.cache_dir, stop=self.stop, stream=self._output_memory, say=self.retry.say)
        outputs._parent = self
        return outputs

    # The clients are slow to import, and local jobs never need them.
    @cached_property
    def s3(self) -> "S3Client":
        from .s3.s3_client import S3Client

        return self._parent.s3 if self._parent else S3Client(self.retry)

    @cached_property
    def hub(self) -> "Hub":
        from .hub.hub_origin import Hub

        return Hub(self.retry)

    @cached_property
    def _hub_files(self) -> Backend:
        from .hub.hub_cache import WithHubCache

        return WithHubCache(self._remote(self.hub), self.stop)

    @cached_property
    def _s3_files(self) -> Backend:
        from .s3.s3_origin import S3

        return self._remote(S3(self.s3))

    @cached_property
    def _views(self) -> views.Views:
        return views.Views(self.outputs)

    def _remote(self, origin: Origin) -> Backend:
        if self._stream is None:
            return CachedRemote(origin, self.retry, self._on_download, self.cache_dir)
        return StreamedRemote(origin, self.retry, self._on_download, self._stream, self._passing)

    def _passing(self, file: File, offset: int, content: memoryview) -> None:
        self._retained.keep_from(file, offset, content)

    def retain(self, ranges: Iterable[Range]) -> None:
        """From now on, keep these streamed bytes when they pass, as far as memory allows, and no others."""
        if self._stream:
            self._retained = Retained(self._with_surroundings(ranges), self._stream // 4)

    def _backend(self, location: str) -> Backend:
        if location.startswith("/"):
            return self._disk
        if location.startswith(views.SCHEME):
            return self._views
        if location.startswith(S3_SCHEME):
            return self._s3_files
        return self._hub_files if location.startswith(HUB_SCHEME) else self._disk

    def join(self, files: Mapping[str, Sequence[Range]]) -> str:
        """The location of a folder whose files, by their paths, are these ranges of `outputs` end to end."""
        return self._views.join(files)

    def rejoin(self, file: File, ranges: Sequence[Range]) -> None:
        """Read a joined file from other ranges, of the same size in all."""
        self._views.rejoin(file, ranges)

    def hold(self, name: str, content: bytes) -> File:
        """A file that is only in memory."""
        return self._views.hold(name, content)

    def derive(self, original: File, kind: str, size: int, read: Callable[[int, memoryview], None]) -> File:
        """A file whose bytes `read` works out from another's, as by decompressing it."""
        return self._views.derive(original, kind, size, read)

    def expect_revisits(self, file: File) -> None:
        """Keep what was last read of a streamed file, so that reading it again downloads nothing."""
        if self.is_streaming and "://" in file.location:
            self._revisited.files.add(file)

    def list_folder(self, location: str) -> Listing:
        listing = self._backend(location).list_folder(location)
        if not location.startswith(views.SCHEME):
            self.listings[location] = listing
        return listing

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        self._read_unchecked(file, offset, buffer)
        try:
            self.assumptions.check(span := Range(file, offset, offset + len(buffer)), self._read_header)
            self.crcs.check(span, buffer, self._read_header)
        except (DamagedDownloadError, BadWeightsError):
            if file.location.startswith(views.JOINED):
                name = file.location.removeprefix(views.JOINED).partition("/")[2]
                raise CheckFailedError(f"{name} is damaged in the output, in a header near byte {offset}.") from None
            self._backend(file.location).distrust()
            raise

    def _read_header(self, header: Range) -> bytes:
        self._read_unchecked(header.file, header.start, memoryview(content := bytearray(header.size)))
        return bytes(content)

    def _read_unchecked(self, file: File, offset: int, buffer: memoryview) -> None:
        if offset < 0 or offset + len(buffer) > file.size:
            raise BadInputError(
                f"{file.location} is cut off or damaged: it has {file.size} bytes, "
                f"but bytes {offset} to {offset + len(buffer)} are needed. Download or copy it again."
            )
        if self._revisited.files and file in self._revisited.files:
            self._revisited.read_into(file, offset, buffer)
        elif len(buffer) and not self._retained.read_into(file, offset, buffer):
            self._backend(file.location).read_into(file, offset, buffer)

    def read(self, file: File, offset: int = 0, size: int | None = None) -> bytes:
        buffer = bytearray(file.size - offset if size is None else size)
        self.read_into(file, offset, memoryview(buffer))
        return bytes(buffer)

    def bytes_to_fetch(self, ranges: Iterable[Range]) -> int:
        return sum(backend.bytes_to_fetch(own) for backend, own in self._by_backend(ranges))

    def fetch(self, ranges: Iterable[Range]) -> None:
        """Download these into the cache. Streamed ones are fetched ahead, so give them in the order of reading."""
        for backend, own in self._by_backend(ranges):
            backend.fetch([item for item in self._revisited.first_reads(own) if not self._retained.holds(item)])

    def bytes_to_confirm(self, files: Iterable[File]) -> int:
        return sum(self._backend(file.location).bytes_to_confirm(file) for file in files)

    def confirm(self, files: Iterable[File], advance: Callable[[int], None]) -> list[File]:
        """Raise if a file is not its pinned version. Returns those for which that cannot be told."""
        listed = sorted(set(files))
        confirmed = map_in_threads(
            lambda file: self._backend(file.location).confirm(file, advance), listed, HASHERS, self.stop
        )
        return [file for file, is_sure in zip(listed, confirmed, strict=True) if not is_sure]

    def distrust(self, location: str) -> None:
        self._backend(location).distrust()

    def _with_surroundings(self, ranges: Iterable[Range]) -> Iterator[Range]:
        for span in self.assumptions.with_headers(ranges):
            yield span
            yield from self.crcs.descriptors(span)

    def _by_backend(self, ranges: Iterable[Range]) -> Iterable[tuple[Backend, list[Range]]]:
        owned: dict[Backend, list[Range]] = defaultdict(list)
        for item in self._with_surroundings(item for item in ranges if not item.file.location.startswith("/")):
            if item.size:
                owned[self._backend(item.file.location)].append(item)
        return owned.items()
