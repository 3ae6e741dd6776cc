"""Turns a location into a pinned `Folder`, and sends each read to the backend that owns the file."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import BadInputError, TransientError
from . import views
from .files import Backend, File, Listing, Range, is_inside, merge_ranges
from .local import LocalDisk
from .remote import CachedRemote, Origin, StreamedRemote
from .retries import Retrier
from .threads import map_in_threads

if TYPE_CHECKING:
    from .hub import Hub
    from .s3_client import S3Client

HUB_SCHEME = "hf://"
S3_SCHEME = "s3://"
FILE_SUFFIXES = (".nemo", ".ckpt")  # of checkpoints that are one file
STREAM_MEMORY = 64 << 20
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
PATH_FIRST = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)/(?P<path>[^@]+)(?P<revision>@.+)?")
COMMIT_FIRST = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?P<revision>@[0-9a-f]{40})/(?P<path>.+)")
HEADER_READERS = 8
HASHERS = 4

Item = TypeVar("Item")
Header = TypeVar("Header")


def parse_hub_name(name: str) -> tuple[str, str | None]:
    """The repository and the revision of `org/name[@revision]`."""
    if not HUB_NAME.fullmatch(name := name.rstrip("/")):
        shown = "That location" if ":" in name else HUB_SCHEME + name  # user:secret@ is not echoed
        raise BadInputError(f"{shown} is not of the form hf://org/name or hf://org/name@revision.")
    repository, _, revision = name.partition("@")
    return repository, revision or None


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

    @cached_property
    def outputs(self) -> "Storage":
        """For staged and published files, which are neither cached nor counted as downloads."""
        outputs = Storage(self.cache_dir, stop=self.stop, stream=self._output_memory, say=self.retry.say)
        outputs._parent = self
        return outputs

    # The clients are slow to import, and local jobs never need them.
    @cached_property
    def s3(self) -> "S3Client":
        from .s3_client import S3Client

        return self._parent.s3 if self._parent else S3Client(self.retry)

    @cached_property
    def _hub(self) -> "Hub":
        from .hub import Hub

        return Hub(self.retry)

    @cached_property
    def _hub_files(self) -> Backend:
        from .hub_cache import WithHubCache

        return WithHubCache(self._remote(self._hub), self.stop)

    @cached_property
    def _s3_files(self) -> Backend:
        from .s3 import S3

        return self._remote(S3(self.s3))

    @cached_property
    def _views(self) -> views.Views:
        return views.Views(self.outputs)

    def _remote(self, origin: Origin) -> Backend:
        if self._stream is None:
            return CachedRemote(origin, self.retry, self._on_download, self.cache_dir)
        return StreamedRemote(origin, self.retry, self._on_download, self._stream)

    def _backend(self, location: str) -> Backend:
        if location.startswith("/"):
            return self._disk
        if location.startswith(views.SCHEME):
            return self._views
        if location.startswith(S3_SCHEME):
            return self._s3_files
        return self._hub_files if location.startswith(HUB_SCHEME) else self._disk

    def join(self, files: Mapping[str, Sequence[Range]]) -> "Folder":
        """A folder whose files, by their paths, are these ranges of `outputs` end to end."""
        self.outputs.fetch(item for ranges in files.values() for item in ranges)
        return Folder(self, self._views.join(files))

    def hold(self, name: str, content: bytes) -> File:
        """A file that is only in memory."""
        return self._views.hold(name, content)

    def derive(self, original: File, kind: str, size: int, read: Callable[[int, memoryview], None]) -> File:
        """A file whose bytes `read` works out from another's, as by decompressing it."""
        return self._views.derive(original, kind, size, read)

    def open(self, location: str) -> "Folder":
        """Pin a local folder, an S3 prefix, `hf://org/name[@revision]`, or an `org/name` that is no local path."""
        if location.startswith(S3_SCHEME):
            return self._open_prefix(location)
        if location.startswith(HUB_SCHEME):
            return self._open_repository(location.removeprefix(HUB_SCHEME))
        if "://" in location:
            scheme = location.partition("://")[0]
            raise BadInputError(
                f"Cannot read from {scheme}:// locations. Give a folder, s3://bucket/prefix or hf://org/name."
            )
        path = os.path.expanduser(location)
        if os.path.isdir(path):
            return Folder(self, os.path.realpath(path))
        if os.path.isfile(path) and path.endswith(FILE_SUFFIXES):  # a link keeps its name, as in the Hub's cache
            parent, name = os.path.split(path)
            return Folder(self, os.path.realpath(parent)).only(name)
        if os.path.exists(path):
            raise BadInputError(f"{location} is a file. Give the folder that holds the checkpoint.")
        if not HUB_NAME.fullmatch(location):
            raise BadInputError(f"The source {location} does not exist.")
        try:
            return self._open_repository(location)
        except (BadInputError, TransientError) as error:
            raise type(error)(f"There is no local folder {location}, so it was taken for a Hub name. {error}") from None

    def _open_prefix(self, location: str) -> "Folder":
        from .s3_client import Key

        folder = Folder(self, str(Key.parse(location)))
        if not (folder.listing.files or folder.listing.folders):
            parent, _, name = folder.location.rpartition("/")
            if name.endswith(FILE_SUFFIXES) and name in (around := Folder(self, parent)).listing.files:
                return around.only(name)
            raise BadInputError(f"The source {folder} does not exist. Give the prefix that holds the checkpoint.")
        return folder

    def _open_repository(self, name: str) -> "Folder":
        """`org/name/path[@revision]` names a subfolder or file, and so does `org/name@commit/path`, its pinned form."""
        if within := PATH_FIRST.fullmatch(name) or COMMIT_FIRST.fullmatch(name):
            name = within["repository"] + (within["revision"] or "")
        repository, revision = parse_hub_name(name)
        commit = self._hub.pin(repository, revision)
        folder = Folder(self, f"{HUB_SCHEME}{repository}@{commit}", commit)
        for part in within["path"].rstrip("/").split("/") if within else ():
            if part in folder.listing.folders:
                folder /= part
            elif part in folder.listing.files and part.endswith(FILE_SUFFIXES):
                folder = folder.only(part)
            else:
                raise BadInputError(f"{folder} has no folder or checkpoint named {part}.")
        return folder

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
        self.directory = self  # for a checkpoint that is one file, the folder around it
        self._children: dict[str, Folder] = {}

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        if name not in self._children:
            self._children[name] = Folder(self.storage, f"{self.location}/{name}", self.revision)
        return self._children[name]

    def only(self, name: str) -> "Folder":
        """One file of this folder as a source: it has the file's location, and lists nothing else."""
        single = Folder(self.storage, f"{self.location.removesuffix('/')}/{name}", self.revision)
        single.listing, single.directory = Listing({name: self.listing.files[name]}), self
        return single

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

    def walk(self) -> dict[str, File]:
        """Every file below this folder, by its path."""
        files = dict(self.listing.files)
        for name in sorted(self.listing.folders):
            files |= {f"{name}/{path}": file for path, file in (self / name).walk().items()}
        return files

    def path_of(self, file: File) -> str:
        """The path that `find` takes for this file."""
        return file.location.removeprefix(f"{self.directory}/")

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
