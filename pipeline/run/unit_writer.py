"""Writes one unit to staging, hashing the bytes on their way."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing

import xxhash
from zlib_ng import zlib_ng

from ...storage import Range
from ...storage.files import merge_ranges
from ...tensors import Evaluated, evaluate, reading_order
from ...tensors.finite import all_finite
from ...tensors.workspace import Reader
from ..manifest import Entry, HashedRange, PieceCrc, WrittenRanges
from ..plan.lanes import CrcOf, Glue, Piece
from ..plan.units import Unit
from ..staging import Sink

NEGLIGIBLE_OVERLAP = 0.001  # as where neighbours share a row of scales


def write_unit(
    unit: Unit,
    open_sink: Callable[[str], Sink],
    finished: Iterable[Entry],
    *,
    read: Reader,
    memory: int,
    advance: Callable[[int], None],
    searches_values: bool = False,
) -> Entry:
    """Returns once the bytes are durable. `finished` supplies the CRCs of pieces that other units wrote."""
    own_bundles, glue = unit.bundles, unit.glue()
    pieces = [piece for bundle in own_bundles for piece in bundle]
    lanes = sorted({piece.lane for piece in pieces} | glue.keys())
    earlier: dict[str, dict[int, PieceCrc]] = defaultdict(dict)
    for entry in finished:
        for name, written in entry.files.items():
            earlier[name].update((crc.offset, crc) for crc in written.crcs)
    streams = {
        lane: _LaneStream(open_sink(lane.file), glue.get(lane, ()), earlier[lane.file], advance) for lane in lanes
    }
    for piece in pieces:
        streams[piece.lane].tensor_bytes_left += piece.tensor.nbytes

    bundles = ([(piece, piece.tensor) for piece in part] for bundle in own_bundles for part in _by_reads(bundle))
    is_finite = searches_values
    with closing(evaluate(bundles, read, memory)) as evaluated:
        for blocks in evaluated:
            for block in blocks:
                streams[block.tag.lane].write_block(block)
                is_finite = is_finite and all_finite(block.bits, block.piece.dtype)
    files = {name: WrittenRanges(parts=[], crcs=[], objects=[]) for name in unit.sizes}
    for lane, stream in streams.items():
        stream.finish(files[lane.file])
    return Entry(fingerprint=unit.fingerprint, files=files, is_finite=is_finite, stamp=uuid.uuid4().hex)


def reads_of(unit: Unit, memory: int) -> Iterator[Range]:
    """In the order of `write_unit`."""
    parts = (part for bundle in unit.bundles for part in _by_reads(bundle))
    return reading_order(([piece.tensor for piece in part] for part in parts), memory)


def _by_reads(bundle: list[Piece]) -> list[list[Piece]]:
    """Pieces that share no reads, such as slices of rows, go one after the other: long reads beat many short ones."""
    spans = [span for piece in bundle for span in piece.tensor.ranges()]
    apart, together = (sum(span.size for span in own) for own in (spans, merge_ranges(spans)))
    return [[piece] for piece in bundle] if together >= apart * (1 - NEGLIGIBLE_OVERLAP) else [bundle]


class _LaneStream:
    """A unit's share of one lane, written in the file's order."""

    def __init__(
        self, sink: Sink, glue: Iterable[Glue], earlier_crcs: Mapping[int, PieceCrc], advance: Callable[[int], None]
    ) -> None:
        self._glue = iter(glue)
        self._next_glue = next(self._glue, None)
        self.tensor_bytes_left = 0
        self._sink = sink
        self._earlier_crcs = earlier_crcs
        self._advance = advance
        self._crcs: dict[int, PieceCrc] = {}
        self._parts: list[HashedRange] = []
        self._digest = xxhash.xxh3_128()
        self._part_start = self._position = 0
        self._piece: Piece | None = None

    def write_block(self, block: Evaluated[Piece]) -> None:
        piece, data = block.tag, block.data
        if piece is not self._piece:
            self._piece = piece
            self._write_glue(before=piece.offset)
            self._seek(piece.offset)
        if piece.needs_crc:
            crc = self._crcs.setdefault(piece.offset, PieceCrc(offset=piece.offset, size=piece.tensor.nbytes, crc32=0))
            crc.crc32 = zlib_ng.crc32(data, crc.crc32)
        self._write(data, block.origin)
        self.tensor_bytes_left -= len(data)
        if len(data) and not self.tensor_bytes_left:  # so that a sink's buffer does not wait for the other files
            self._write_glue(before=float("inf"))
            self._sink.end()

    def finish(self, written: WrittenRanges) -> None:
        self._write_glue(before=float("inf"))
        self._end_part()
        written.parts += self._parts
        written.crcs += self._crcs.values()
        written.objects += self._sink.sync()

    def _write_glue(self, before: float) -> None:
        while self._next_glue and self._next_glue.offset < before:
            (_, offset, content), self._next_glue = self._next_glue, next(self._glue, None)
            self._seek(offset)
            self._write(memoryview(self._crc_bytes(content) if isinstance(content, CrcOf) else content))

    def _crc_bytes(self, wanted: CrcOf) -> bytes:
        crc, position, literals = 0, wanted.start, dict(wanted.literals)
        while position < wanted.stop:
            if literal := literals.get(position):
                crc, position = zlib_ng.crc32(literal, crc), position + len(literal)
                continue
            piece = self._crcs.get(position) or self._earlier_crcs[position]
            crc, position = zlib_ng.crc32_combine(crc, piece.crc32, piece.size), position + piece.size
        return crc.to_bytes(4, wanted.byte_order)

    def _seek(self, offset: int) -> None:
        if offset != self._position:
            self._end_part()
            self._part_start = self._position = offset

    def _end_part(self) -> None:
        if size := self._position - self._part_start:
            self._parts.append(HashedRange(offset=self._part_start, size=size, xxh3=self._digest.hexdigest()))
        self._digest.reset()

    def _write(self, data: memoryview, origin: Range | None = None) -> None:
        if not len(data):
            return
        self._digest.update(data)
        self._sink.write(self._position, data, origin)
        self._position += len(data)
        self._advance(len(data))
