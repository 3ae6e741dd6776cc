"""Writes one unit into the staging folder, hashing the bytes on their way."""

import struct
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import xxhash
from zlib_ng import zlib_ng

from ..storage import Range
from ..storage.writer import CopyRace, FileWriter
from ..tensors import Block, evaluate
from ..tensors.workspace import Reader
from .manifest import Entry, Part, PieceCrc, WrittenRanges
from .plan import CrcOf, Glue, Piece, Unit


def write_unit(
    unit: Unit,
    folder: Path,
    finished: Iterable[Entry],
    *,
    read: Reader,
    memory: int,
    race: CopyRace,
    advance: Callable[[int], None],
) -> Entry:
    """Returns once the bytes are durable. `finished` supplies the CRCs of pieces that other units wrote."""
    streams = {name: _FileStream(folder / name, race, advance) for name in unit.sizes}
    for item in unit.glue:
        streams[item.file].glue.append(item)
    for entry in finished:
        for name in entry.files.keys() & streams.keys():
            streams[name].earlier_crcs |= {crc.offset: crc for crc in entry.files[name].crcs}

    bundles = ([(piece, piece.tensor) for piece in bundle] for bundle in unit.bundles)
    with ExitStack() as stack:
        for stream in streams.values():
            stack.callback(stream.close)
        for blocks in stack.enter_context(closing(evaluate(bundles, read, memory))):
            for block in blocks:
                streams[block.tag.file].write_block(block)
        return Entry(fingerprint=unit.fingerprint, files={name: stream.finish() for name, stream in streams.items()})


class _FileStream:
    """A unit's share of one file, written in the file's order."""

    def __init__(self, path: Path, race: CopyRace, advance: Callable[[int], None]) -> None:
        self.glue: deque[Glue] = deque()
        self.earlier_crcs: dict[int, PieceCrc] = {}
        self._path, self._race = path, race
        self._writer: FileWriter | None = None
        self._advance = advance
        self._crcs: dict[int, PieceCrc] = {}
        self._parts: list[Part] = []
        self._digest = xxhash.xxh3_128()
        self._part_start = self._position = 0
        self._piece: Piece | None = None

    def write_block(self, block: Block[Piece]) -> None:
        piece, data = block.tag, block.data
        if piece is not self._piece:
            self._piece = piece
            self._write_glue(before=piece.offset)
            self._seek(piece.offset)
        if piece.needs_crc:
            crc = self._crcs.setdefault(piece.offset, PieceCrc(offset=piece.offset, size=piece.tensor.nbytes, crc32=0))
            crc.crc32 = zlib_ng.crc32(data, crc.crc32)
        self._write(data, block.origin)

    def finish(self) -> WrittenRanges:
        self._write_glue(before=float("inf"))
        self._end_part()
        if self._writer:
            self._writer.sync()
        self.close()
        return WrittenRanges(parts=self._parts, crcs=list(self._crcs.values()))

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _write_glue(self, before: float) -> None:
        while self.glue and self.glue[0].offset < before:
            _, offset, content = self.glue.popleft()
            self._seek(offset)
            self._write(memoryview(self._crc_bytes(content) if isinstance(content, CrcOf) else content))

    def _crc_bytes(self, wanted: CrcOf) -> bytes:
        crc, position = 0, wanted.start
        while position < wanted.stop:
            piece = self._crcs.get(position) or self.earlier_crcs[position]
            crc, position = zlib_ng.crc32_combine(crc, piece.crc32, piece.size), position + piece.size
        return struct.pack("<I", crc)

    def _seek(self, offset: int) -> None:
        if offset != self._position:
            self._end_part()
            self._part_start = self._position = offset

    def _end_part(self) -> None:
        if size := self._position - self._part_start:
            self._parts.append(Part(offset=self._part_start, size=size, xxh3=self._digest.hexdigest()))
        self._digest.reset()

    def _write(self, data: memoryview, origin: Range | None = None) -> None:
        self._writer = self._writer or FileWriter(self._path, self._race)
        self._digest.update(data)
        self._writer.write(self._position, data, origin)
        self._position += len(data)
        self._advance(len(data))
