"""A folder at a pinned revision, on any storage."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from ..errors import BadInputError
from .files import File, Listing, is_inside
from .threads import map_in_threads

if TYPE_CHECKING:
    from .access import Storage

HUB_SCHEME = "hf://"
S3_SCHEME = "s3://"
FILE_SUFFIXES = (".nemo", ".ckpt")  # of checkpoints that are one file
STREAM_MEMORY = 64 << 20
HEADER_READERS = 8

Item = TypeVar("Item")
Header = TypeVar("Header")


class Folder:
    """It is listed once, so that a job sees one version of each file."""

    def __init__(self, storage: "Storage", location: str, revision: str | None = None) -> None:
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
