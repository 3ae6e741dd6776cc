"""Turns a location into a pinned `Folder`, and sends each read to the backend that owns the file."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import BadInputError, TransientError
from .files import Backend, File, Listing, Range, is_inside, merge_ranges
from .local import LocalDisk
from .threads import map_in_threads

if TYPE_CHECKING:
    from .hub import Hub

HUB_SCHEME = "hf://"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
HEADER_READERS = 8
HASHERS = 4

Item = TypeVar("Item")
Header = TypeVar("Header")


class Storage:
    """One job's access to files. `on_download` is told of each byte that crosses the network."""

    def __init__(
        self,
        cache_dir: Path,
        on_download: Callable[[int], None] = lambda _size: None,
        stop: threading.Event | None = None,
    ) -> None:
        self.cache_dir = cache_dir
        self._on_download = on_download
        self.stop = stop or threading.Event()
        self._disk = LocalDisk()

    @cached_property
    def _hub(self) -> "Hub":
        from .hub import Hub  # its client is slow to import, and local jobs never need it

        return Hub(self.cache_dir, self._on_download, self.stop)

    def _backend(self, location: str) -> Backend:
        return self._hub if location.startswith(HUB_SCHEME) else self._disk

    def open(self, location: str) -> "Folder":
        """Pin a local folder, `hf://org/name[@revision]`, or a bare `org/name` that is no local path."""
        if location.startswith(HUB_SCHEME):
            return self._open_repository(location.removeprefix(HUB_SCHEME))
        if "://" in location:
            scheme = location.partition("://")[0]
            raise BadInputError(f"Cannot read from {scheme}:// locations. Give a local folder or hf://org/name.")
        path = os.path.expanduser(location)
        if os.path.isdir(path):
            return Folder(self, os.path.realpath(path))
        if os.path.exists(path):
            raise BadInputError(f"{location} is a file. Give the folder that holds the checkpoint.")
        if not HUB_NAME.fullmatch(location):
            raise BadInputError(f"The source {location} does not exist.")
        try:
            return self._open_repository(location)
        except (BadInputError, TransientError) as error:
            raise type(error)(f"There is no local folder {location}, so it was taken for a Hub name. {error}") from None

    def _open_repository(self, name: str) -> "Folder":
        if not HUB_NAME.fullmatch(name):
            raise BadInputError(f"{HUB_SCHEME}{name} is not of the form hf://org/name or hf://org/name@revision.")
        repository, _, revision = name.partition("@")
        commit = self._hub.pin(repository, revision or None)
        return Folder(self, f"{HUB_SCHEME}{repository}@{commit}", commit)

    def list_folder(self, location: str) -> Listing:
        return self._backend(location).list_folder(location)

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if offset < 0 or offset + len(buffer) > file.size:
            raise BadInputError(
                f"{file.location} is cut off or damaged: it has {file.size} bytes, "
                f"but bytes {offset} to {offset + len(buffer)} are needed. Download or copy it again."
            )
        if len(buffer):
            self._backend(file.location).read_into(file, offset, buffer)

    def read(self, file: File, offset: int = 0, size: int | None = None) -> bytes:
        buffer = bytearray(file.size - offset if size is None else size)
        self.read_into(file, offset, memoryview(buffer))
        return bytes(buffer)

    def bytes_to_fetch(self, ranges: Iterable[Range]) -> int:
        return sum(backend.bytes_to_fetch(own) for backend, own in self._by_backend(ranges))

    def fetch(self, ranges: Iterable[Range]) -> None:
        for backend, own in self._by_backend(ranges):
            backend.fetch(own)

    def bytes_to_confirm(self, files: Iterable[File]) -> int:
        return sum(self._backend(file.location).bytes_to_confirm(file) for file in files)

    def confirm(self, files: Iterable[File], advance: Callable[[int], None]) -> list[File]:
        """Raise if a file is not its pinned version. Returns those for which that cannot be told."""
        listed = sorted(set(files))
        confirmed = map_in_threads(
            lambda file: self._backend(file.location).confirm(file, advance), listed, HASHERS, self.stop
        )
        return [file for file, is_sure in zip(listed, confirmed, strict=True) if not is_sure]

    def distrust(self, folder: "Folder") -> None:
        self._backend(folder.location).distrust()

    def _by_backend(self, ranges: Iterable[Range]) -> Iterator[tuple[Backend, tuple[Range, ...]]]:
        merged = [(self._backend(item.file.location), item) for item in merge_ranges(ranges)]
        for backend in {backend for backend, _ in merged}:
            yield backend, tuple(item for owner, item in merged if owner is backend)


class Folder:
    """A folder at a pinned revision. It is listed once, so that a job sees one version of each file."""

    def __init__(self, storage: Storage, location: str, revision: str | None = None) -> None:
        self.storage = storage
        self.location = location
        self.revision = revision
        self._children: dict[str, Folder] = {}

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        if name not in self._children:
            self._children[name] = Folder(self.storage, f"{self.location}/{name}", self.revision)
        return self._children[name]

    @property
    def is_local(self) -> bool:
        return "://" not in self.location

    @cached_property
    def listing(self) -> Listing:
        return self.storage.list_folder(self.location)

    def find(self, path: str) -> File | None:
        if not is_inside(path):
            raise BadInputError(f"The checkpoint in {self} names the file {path!r}, which is outside its folder.")
        first, _, rest = path.partition("/")
        return (self / first).find(rest) if rest else self.listing.files.get(first)

    def path_of(self, file: File) -> str:
        """The path that `find` takes for this file."""
        return file.location.removeprefix(f"{self}/")

    def require(self, path: str, why: str) -> File:
        """The file at `path`; `why` completes the sentence 'X is missing, but ...'."""
        if file := self.find(path):
            return file
        raise BadInputError(f"{self}/{path} is missing, but {why}. Download or copy the checkpoint again.")

    def read_headers(self, read: Callable[[Item], Header], items: Iterable[Item]) -> list[Header]:
        """Call `read` on each item, several at once where each read waits for a server."""
        if self.is_local:
            return [read(item) for item in items]
        return map_in_threads(read, items, HEADER_READERS, self.storage.stop)
