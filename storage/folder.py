"""A folder at a pinned revision, on any storage."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from ..errors import BadInputError
from .access import Storage
from .files import File, Listing, is_inside
from .local.disk import lies_within
from .threads import map_in_threads

FILE_SUFFIXES = (".nemo", ".ckpt")  # of checkpoints that are one file
HEADER_READERS = 8
DEEPEST = 16
MOST_ROUTES = 100  # to one folder; links to links would otherwise multiply without end

Item = TypeVar("Item")
Header = TypeVar("Header")


class Folder:
    """It is listed once, so that a job sees one version of each file."""

    def __init__(self, storage: Storage, location: str, revision: str | None = None) -> None:
        self.storage = storage
        self.location = location
        self.revision = revision
        self.directory = self  # for a checkpoint that is one file, the folder around it
        self.chosen: str | None = None  # the file that the user named, of those that the folder holds
        self._path = location
        self._children: dict[str, Folder] = {}
        self._home = location  # the folder that was opened, of which this one may be a part
        self._routes: Counter[str] = Counter()

    def __str__(self) -> str:
        return self._path

    def __truediv__(self, name: str) -> "Folder":
        if name not in self._children:
            child = self._children[name] = Folder(self.storage, f"{self}/{name}", self.revision)
            child._home, child._routes = self._home, self._routes
        return self._children[name]

    def only(self, name: str) -> "Folder":
        """One file of this folder as a source: it has the file's location, and lists nothing else."""
        single = Folder(self.storage, f"{self._path.removesuffix('/')}/{name}", self.revision)
        single.listing, single.directory = Listing({name: self.listing.files[name]}), self
        single._home = self._home
        return single

    def choosing(self, name: str) -> "Folder":
        """The same folder, with one file singled out. Its location is that file's, so that it opens the same again."""
        whole = Folder(self.storage, self.only(name).location, self.revision)
        whole.listing, whole.chosen, whole._path, whole._home = self.listing, name, self._path, self._home
        return whole

    def listed(self) -> Iterator["Folder"]:
        """This folder and those below it, as far as they were looked into."""
        if "listing" in vars(self):
            yield self
        for child in [*self._children.values()]:
            yield from child.listed()

    @property
    def is_local(self) -> bool:
        return "://" not in self.location

    @cached_property
    def listing(self) -> Listing:
        if self.is_local:
            self._routes[real := os.path.realpath(self.location)] += 1
            if self._routes[real] > MOST_ROUTES:
                raise BadInputError(f"Links in {self._home} lead to {real} in over {MOST_ROUTES} ways. Remove them.")
        return self.storage.list_folder(self.location)

    def owns(self, location: str) -> bool:
        """False for a file or folder in here that is really elsewhere, behind a link."""
        return not self.is_local or lies_within(location, self._home)

    def find(self, path: str) -> File | None:
        if not is_inside(path):
            raise BadInputError(f"The checkpoint in {self} names the file {path!r}, which is outside its folder.")
        first, _, rest = path.partition("/")
        return (self / first).find(rest) if rest else self.listing.files.get(first)

    def walk(self, levels: int = DEEPEST) -> dict[str, File]:
        """Every file below this folder, by its path."""
        if levels < 0:
            raise BadInputError(f"{self} lies more than {DEEPEST} folders deep.")
        files = dict(self.listing.files)
        for name in sorted(self.listing.folders):
            files |= {f"{name}/{path}": file for path, file in (self / name).walk(levels - 1).items()}
        return files

    def path_of(self, file: File) -> str:
        """The path that `find` takes for this file."""
        return file.location.removeprefix(f"{self.directory}/")

    def require(self, path: str, why: str) -> File:
        """The file at `path`; `why` completes the sentence 'X is missing, but ...'."""
        if file := self.find(path):
            return file
        parent, _, name = path.rpartition("/")
        if name in (self / parent if parent else self).listing.unreadable:
            raise BadInputError(
                f"{self}/{path} is a dangling link, or cannot be read. Download the checkpoint again, "
                "or copy the files that its links point to, as with cp -L."
            )
        raise BadInputError(f"{self}/{path} is missing, but {why}. Download or copy the checkpoint again.")

    def read_headers(self, read: Callable[[Item], Header], items: Iterable[Item]) -> list[Header]:
        """Call `read` on each item, several at once where each read waits for a server."""
        if self.is_local:
            return [read(item) for item in items]
        return map_in_threads(read, items, HEADER_READERS, self.storage.stop)
