"""Folders that exist only in this process, whose files are joined or derived from others, or held in memory."""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import xxhash

from .files import File, Listing, Range

SCHEME = "view://"
JOINED = f"{SCHEME}output-"


class Behind(Protocol):
    """What reads the ranges."""

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None: ...

    def fetch(self, ranges: Iterable[Range]) -> None: ...


class Views:
    def __init__(self, behind: Behind) -> None:
        self._behind = behind
        self._listings: dict[str, Listing] = defaultdict(Listing)
        self._joined: dict[File, tuple[list[int], Sequence[Range]]] = {}
        self._held: dict[File, bytes] = {}
        self._derived: dict[File, Callable[[int, memoryview], None]] = {}
        self._numbers = itertools.count(1)

    def join(self, files: Mapping[str, Sequence[Range]]) -> str:
        """Returns the location of a folder that holds these files, by their paths."""
        root = f"{JOINED}{next(self._numbers)}"
        for path, ranges in files.items():
            *folders, name = path.split("/")
            location = root
            for folder in folders:
                self._listings[location].folders.add(folder)
                location += f"/{folder}"
            size = sum(item.size for item in ranges)
            file = self._listings[location].files[name] = File(f"{root}/{path}", size, f"{root}/{path}")
            self.rejoin(file, ranges)
        return root

    def rejoin(self, file: File, ranges: Sequence[Range]) -> None:
        self._joined[file] = [0, *itertools.accumulate(item.size for item in ranges)][:-1], ranges

    def hold(self, name: str, content: bytes) -> File:
        file = File(f"{SCHEME}memory/{name}", len(content), f"xxh3:{xxhash.xxh3_128_hexdigest(content)}")
        self._held[file] = content
        return file

    def derive(self, original: File, kind: str, size: int, read: Callable[[int, memoryview], None]) -> File:
        file = File(f"{SCHEME}{kind}/{original.location}", size, f"{kind}:{original.identity}")
        self._derived[file] = read
        return file

    def list_folder(self, location: str) -> Listing:
        return self._listings[location]

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if file in self._derived:
            self._derived[file](offset, buffer)
            return
        if file in self._held:
            buffer[:] = self._held[file][offset : offset + len(buffer)]
            return
        for item in self._resolve(Range(file, offset, offset + len(buffer))):
            self._behind.read_into(item.file, item.start, buffer[: item.size])
            buffer = buffer[item.size :]

    def bytes_to_fetch(self, ranges: Sequence[Range]) -> int:
        return 0

    def fetch(self, ranges: Sequence[Range]) -> None:
        self._behind.fetch(self._parts(ranges))

    def bytes_to_confirm(self, file: File) -> int:
        return 0

    def confirm(self, file: File, advance: Callable[[int], None]) -> bool:
        return True

    def distrust(self) -> None:
        """Nothing is kept."""

    def _parts(self, ranges: Iterable[Range]) -> list[Range]:
        return [part for item in ranges if item.file in self._joined for part in self._resolve(item)]

    def _resolve(self, wanted: Range) -> Iterator[Range]:
        offsets, ranges = self._joined[wanted.file]
        position, index = wanted.start, bisect_right(offsets, wanted.start) - 1
        while position < wanted.stop:
            item = ranges[index]
            start = item.start + position - offsets[index]
            stop = min(item.stop, start + wanted.stop - position)
            yield Range(item.file, start, stop)
            position, index = position + stop - start, index + 1
