"""The download cache: byte ranges of remote files, kept on local disk for the next job.

A file has a folder named after its identity, holding pieces named `START-STOP.HASH`. A piece appears by a rename
and never changes, so jobs share the cache without locks. Its hash is checked before a job first relies on it,
because validation compares the output with these same bytes and could not see their damage.
Beside the pieces, the file `location` says where they came from, and its time when they were last used.
"""

import os
import re
import threading
import uuid
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import xxhash

from ...errors import StoppedError, TransientError
from ..files import File, Range
from ..local.disk import disk_errors, read_fully

PIECE_NAME = re.compile(r"(\d+)-(\d+)\.([0-9a-f]{32})")
CHUNK = 1 << 20
LARGEST_PIECE = 8 << 20  # the most that a killed job loses of each request
PIECES_PER_REQUEST = 8
RANGES = "ranges-v1"
LABEL = "location"


class VanishedError(TransientError):
    """A piece was removed while a job relied on it."""


class CachedRange(NamedTuple):
    start: int
    stop: int
    path: Path


class CachedFile:
    """The pieces of one remote file."""

    def __init__(self, folder: Path, file: File) -> None:
        self.file = file
        self._folder = folder
        self._lock = threading.Lock()
        self._intact: set[CachedRange] = set()
        self._pieces: list[CachedRange] = []
        self._longest = LARGEST_PIECE
        self.rescan()

    def rescan(self) -> None:
        with self._lock, disk_errors("read the cache", self._folder):
            try:
                names = os.listdir(self._folder)
            except (FileNotFoundError, NotADirectoryError):
                names = []
            matches = filter(None, map(PIECE_NAME.fullmatch, names))
            pieces = sorted(CachedRange(int(match[1]), int(match[2]), self._folder / match[0]) for match in matches)
            self._longest = max([self._longest, *(piece.stop - piece.start for piece in pieces)])
            self._pieces = pieces
        with suppress(OSError):
            os.utime(self._folder / LABEL)

    def gaps(self, start: int, stop: int, *, verify: bool) -> list[Range]:
        """What is absent between `start` and `stop`; with `verify`, damaged pieces are removed first."""
        gaps = []
        for piece in self._overlapping(start, stop):
            if verify and not self._verify(piece):
                continue
            if piece.start > start:
                gaps.append(Range(self.file, start, piece.start))
            start = max(start, piece.stop)
        return [*gaps, Range(self.file, start, stop)] if start < stop else gaps

    def store(self, wanted: Range, chunks: Iterable[bytes]) -> None:
        """Keep the range piece by piece, so that a download that is cut off or killed is not lost."""
        size = min(max(wanted.size // PIECES_PER_REQUEST, CHUNK), LARGEST_PIECE)
        position, remaining = wanted.start, iter(chunks)
        with disk_errors("write to the cache", self._folder):
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                if not (self._folder / LABEL).exists():
                    (self._folder / LABEL).write_text(self.file.location, encoding="utf-8")
                for first in remaining:
                    position = self._store_piece(position, chain([first], remaining), size)
            except FileNotFoundError:
                raise self._vanished() from None

    def _store_piece(self, start: int, chunks: Iterator[bytes], size: int) -> int:
        digest, stop, fault = xxhash.xxh3_128(), start, None
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as stream:
                try:
                    while stop - start < size and (chunk := next(chunks, None)) is not None:
                        digest.update(chunk)
                        stop += stream.write(chunk)
                except (TransientError, StoppedError) as error:
                    fault = error
            piece = CachedRange(start, stop, partial.replace(self._folder / f"{start}-{stop}.{digest.hexdigest()}"))
        finally:
            partial.unlink(missing_ok=True)
        with self._lock:
            self._longest = max(self._longest, stop - start)
            at = bisect_left(self._pieces, piece)
            self._pieces = [*self._pieces[:at], piece, *self._pieces[at:]]
            self._intact.add(piece)
        if fault:
            raise fault
        return stop

    def _vanished(self) -> VanishedError:
        return VanishedError(f"Part of {self.file.location} vanished from the cache in {self._folder}.")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        position, stop = offset, offset + len(buffer)
        for piece in self._overlapping(offset, stop):
            end = min(piece.stop, stop)
            if piece in self._intact and piece.start <= position < end:
                if not _read_piece(piece, position, buffer[position - offset : end - offset]):
                    self._remove(piece)
                    break
                position = end
        if position < stop:
            raise self._vanished()

    def chunks(self) -> Iterator[memoryview]:
        """The whole file, which must have no gaps."""
        buffer = memoryview(bytearray(CHUNK))
        for offset in range(0, self.file.size, CHUNK):
            chunk = buffer[: self.file.size - offset]
            self.read_into(offset, chunk)
            yield chunk

    def clear(self) -> None:
        for piece in self._pieces:
            self._remove(piece)

    def remove_used(self) -> None:
        """Remove the pieces that this job stored or relied on."""
        for piece in list(self._intact):
            self._remove(piece)

    def _overlapping(self, start: int, stop: int) -> list[CachedRange]:
        pieces = self._pieces
        first, last = (bisect_left(pieces, at, key=lambda piece: piece.start) for at in (start - self._longest, stop))
        return [piece for piece in pieces[first:last] if piece.stop > start]

    def _verify(self, piece: CachedRange) -> bool:
        if piece in self._intact:
            return True
        digest = xxhash.xxh3_128()
        try:
            with piece.path.open("rb") as stream:
                while chunk := stream.read(CHUNK):
                    digest.update(chunk)
            intact = piece.path.suffix == f".{digest.hexdigest()}"
        except OSError:
            intact = False
        if intact:
            self._intact.add(piece)
        else:
            self._remove(piece)
        return intact

    def _remove(self, piece: CachedRange) -> None:
        with self._lock, disk_errors("write to the cache", self._folder):
            self._pieces = [other for other in self._pieces if other != piece]
            self._intact.discard(piece)
            piece.path.unlink(missing_ok=True)


def _read_piece(piece: CachedRange, position: int, buffer: memoryview) -> bool:
    try:
        with piece.path.open("rb", buffering=0) as stream:
            return read_fully(stream.fileno(), position - piece.start, buffer)
    except OSError:
        return False


class RangeCache:
    def __init__(self, cache_dir: Path) -> None:
        self._root = cache_dir / RANGES
        self._files: dict[File, CachedFile] = {}
        self._lock = threading.Lock()

    def opened(self) -> list[CachedFile]:
        with self._lock:
            return list(self._files.values())

    def __getitem__(self, file: File) -> CachedFile:
        with self._lock:
            if file not in self._files:
                name = re.sub(r"\W", "-", file.identity)
                self._files[file] = CachedFile(self._root / name, file)
            return self._files[file]
