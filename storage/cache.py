"""The download cache: byte ranges of remote files, kept on local disk for the next job.

A file has a folder named after its identity, holding pieces named `START-STOP.HASH`. A piece appears by a rename
and never changes, so jobs share the cache without locks. Its hash is checked before a job first relies on it,
because validation compares the output with these same bytes and could not see their damage.
"""

import os
import re
import threading
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..errors import TransientError
from .files import File, Range
from .local import disk_errors, read_fully

PIECE_NAME = re.compile(r"(\d+)-(\d+)\.([0-9a-f]{32})")
CHUNK = 1 << 20


class Piece(NamedTuple):
    start: int
    stop: int
    path: Path


class CachedFile:
    """The pieces of one remote file."""

    def __init__(self, folder: Path, file: File) -> None:
        self.file = file
        self._folder = folder
        self._lock = threading.Lock()
        self._intact: set[Piece] = set()
        with disk_errors("read the cache", folder):
            names = os.listdir(folder) if folder.is_dir() else []
        matches = filter(None, map(PIECE_NAME.fullmatch, names))
        self._pieces = sorted(Piece(int(match[1]), int(match[2]), folder / match[0]) for match in matches)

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
        """Keep the range, provided that `chunks` ends without an error."""
        digest = xxhash.xxh3_128()
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        with disk_errors("write to the cache", self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as stream:
                    for chunk in chunks:
                        digest.update(chunk)
                        stream.write(chunk)
                path = partial.replace(self._folder / f"{wanted.start}-{wanted.stop}.{digest.hexdigest()}")
            finally:
                partial.unlink(missing_ok=True)
        piece = Piece(wanted.start, wanted.stop, path)
        with self._lock:
            self._pieces = sorted([*self._pieces, piece])
            self._intact.add(piece)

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
            raise TransientError(f"Part of {self.file.location} vanished from the cache in {self._folder}.")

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

    def _overlapping(self, start: int, stop: int) -> list[Piece]:
        return [piece for piece in self._pieces if piece.start < stop and piece.stop > start]

    def _verify(self, piece: Piece) -> bool:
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

    def _remove(self, piece: Piece) -> None:
        with self._lock, disk_errors("write to the cache", self._folder):
            self._pieces = [other for other in self._pieces if other != piece]
            self._intact.discard(piece)
            piece.path.unlink(missing_ok=True)


def _read_piece(piece: Piece, position: int, buffer: memoryview) -> bool:
    try:
        with piece.path.open("rb", buffering=0) as stream:
            return read_fully(stream.fileno(), position - piece.start, buffer)
    except OSError:
        return False


class RangeCache:
    def __init__(self, cache_dir: Path) -> None:
        self._root = cache_dir / "ranges-v1"
        self._files: dict[str, CachedFile] = {}
        self._lock = threading.Lock()

    def opened(self) -> list[CachedFile]:
        with self._lock:
            return list(self._files.values())

    def __getitem__(self, file: File) -> CachedFile:
        with self._lock:
            if file.location not in self._files:
                name = re.sub(r"\W", "-", file.identity)
                self._files[file.location] = CachedFile(self._root / name, file)
            return self._files[file.location]
