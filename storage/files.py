"""Pinned files, byte ranges of them, and what a place that holds files must offer."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

HUB_SCHEME = "hf://"
S3_SCHEME = "s3://"


@dataclass(frozen=True, order=True, slots=True)
class File:
    """One version of a file. Equal `identity` means equal bytes, wherever the file lies."""

    location: str
    size: int
    identity: str

    @property
    def whole(self) -> "Range":
        return Range(self, 0, self.size)

    @property
    def is_local(self) -> bool:
        return "://" not in self.location.removeprefix("view://gunzip/")  # as local as what it is unpacked from


class Range(NamedTuple):
    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass
class Listing:
    """What lies directly in one folder. `unreadable` holds dangling links, sockets and the like."""

    files: dict[str, File] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    unreadable: set[str] = field(default_factory=set)


class Backend(Protocol):
    """A kind of place to read from."""

    def list_folder(self, location: str) -> Listing:
        """The content of a folder; empty if there is no such folder."""

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` completely, from that version of the file, or raise."""

    def bytes_to_fetch(self, ranges: Sequence[Range]) -> int:
        """How much `fetch` would download."""

    def fetch(self, ranges: Sequence[Range]) -> None:
        """Make these ranges, which may overlap, quick to read in this order."""

    def bytes_to_confirm(self, file: File) -> int:
        """How much `confirm` would hash."""

    def confirm(self, file: File, advance: Callable[[int], None]) -> bool:
        """Raise if what was read is not the file's pinned version. False if that cannot be told."""

    def distrust(self) -> None:
        """Forget the downloads used so far that no checksum vouches for, since they made no sense."""


def has_checksum(file: File) -> bool:
    """Whether the identity is a hash of the content, as on the Hub."""
    return file.identity.startswith(("sha256:", "git:"))


def matches_checksum(
    file: File, chunks: Iterable[bytes | memoryview], advance: Callable[[int], None] = lambda _size: None
) -> bool:
    kind, _, expected = file.identity.partition(":")
    start = b"blob %d\0" % file.size if kind == "git" else b""
    digest = hashlib.new("sha1" if len(expected) == 40 else "sha256", start, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
        advance(len(chunk))
    return digest.hexdigest() == expected


def merge_ranges(ranges: Iterable[Range]) -> list[Range]:
    """Sort ranges, and join those that touch or overlap."""
    by_file: dict[File, list[tuple[int, int]]] = defaultdict(list)  # comparing files is slow
    for file, start, stop in ranges:
        if start != stop:
            by_file[file].append((start, stop))
    merged: list[Range] = []
    for file in sorted(by_file):
        for start, stop in sorted(by_file[file]):
            if merged and merged[-1].file is file and start <= merged[-1].stop:
                merged[-1] = Range(file, merged[-1].start, max(merged[-1].stop, stop))
            else:
                merged.append(Range(file, start, stop))
    return merged


def is_inside(path: str) -> bool:
    """Whether a relative path taken from a file or a server stays within its folder."""
    return "\\" not in path and "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))
