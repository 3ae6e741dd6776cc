"""Divides an output into units: byte ranges of files that can be written in any order, on their own, and again."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import xxhash

from ...containers import Crc, Segment, limits, size_of, total_size
from ...containers.segments import FileCrc
from ...formats.base import Files, Laned, Output
from ...storage import Range
from ...tensors import Tensor
from ...tensors.evaluator import cut

# Raise this when a fix changes the bytes that an unchanged plan gives, so that older output is not reused.
WRITER_VERSION = 1
PIECES_PER_UNIT = 16
FILES_PER_UNIT = 64


class CrcOf(NamedTuple):
    """The CRC-32 of a range of the same file. `literals` are the range's bytes between tensors, by their offsets."""

    start: int
    stop: int
    literals: tuple[tuple[int, bytes], ...] = ()
    byte_order: Literal["little", "big"] = "little"


class Lane(NamedTuple):
    """A stretch of a file that is written in order. Most files are one lane."""

    file: str
    number: int


class Piece(NamedTuple):
    """A tensor, or consecutive rows of one, at its place in a file."""

    lane: Lane
    offset: int
    tensor: Tensor
    needs_crc: bool


class Glue(NamedTuple):
    """What lies between tensors: headers, padding and checksums."""

    lane: Lane
    offset: int
    content: bytes | CrcOf

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else size_of(Crc(0))


@dataclass(frozen=True)
class PlannedFile:
    size: int
    fingerprint: str


@dataclass
class Unit:
    """The pieces of a bundle come from one read. Within each lane, pieces and glue are in the file's order.

    The unit that `is_last` holds the checksums of tensors that span units, so it waits for all the others.
    """

    bundles: list[list[Piece]] = field(default_factory=list)
    glue: list[Glue] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    is_last: bool = False
    number: int = 0
    fingerprint: str = ""

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def ranges(self) -> Iterator[Range]:
        return (source for bundle in self.bundles for piece in bundle for source in piece.tensor.ranges())

    def without(self, files: Collection[str]) -> "Unit":
        """What remains to be written when these files are there already."""
        if not any(name in files for name in self.sizes):
            return self
        bundles = [
            kept for bundle in self.bundles if (kept := [item for item in bundle if item.lane.file not in files])
        ]
        sizes = {name: size for name, size in self.sizes.items() if name not in files}
        glue = [item for item in self.glue if item.lane.file not in files]
        return Unit(bundles, glue, sizes, self.is_last, self.number, fingerprint([self.fingerprint, [*sizes]]))


@dataclass(frozen=True)
class Plan:
    output: Output
    files: dict[str, PlannedFile]
    units: list[Unit]
    fingerprint: str

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def source_ranges(units: Iterable[Unit]) -> Iterator[Range]:
    return (source for unit in units for source in unit.ranges())


def fingerprint(description: Any) -> str:
    return digest([WRITER_VERSION, description])


def digest(description: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(description, separators=(",", ":")).encode())


def make_plan(output: Output, unit_size: int) -> Plan:
    files = {
        name: PlannedFile(total_size(segments), fingerprint([_describe(segment) for segment in segments]))
        for name, segments in output.files()
    }
    limits.OUTPUT.require(sum(file.size for file in files.values()), "The output that the config describes")
    units = _Divider(unit_size).divide(output.groups)
    for number, unit in enumerate(units, 1):
        places = [(piece.lane.file, piece.offset, piece.tensor.nbytes) for bundle in unit.bundles for piece in bundle]
        glue = [(item.lane.file, item.offset) for item in unit.glue]
        contents = [files[name].fingerprint for name in unit.sizes]
        unit.number, unit.fingerprint = number, fingerprint([contents, places, glue])
    return Plan(output, files, units, fingerprint(sorted((name, file.fingerprint) for name, file in files.items())))


def _describe(segment: Segment) -> Any:
    if isinstance(segment, Tensor):
        return segment.describe()
    if isinstance(segment, FileCrc):
        return ["file crc", segment.back]
    return segment.back if isinstance(segment, Crc) else xxhash.xxh3_128_hexdigest(segment)


class _Run(NamedTuple):
    """A tensor and the glue that follows it. A file's first run has no tensor."""

    piece: Piece | None
    glue: list[Glue]


def _side_by_side(group: Files) -> list[list[list[_Run]]]:
    """The runs of each lane, grouped by the lanes that advance together."""
    lanes: list[list[list[_Run]]] = [[]]
    for name, segments in group.items():
        if isinstance(segments, Laned):
            runs = iter(_lanes(name, segments, [count for counts in segments.groups for count in counts]))
            lanes += [[next(runs) for _ in counts] for counts in segments.groups]
        else:
            lanes[0] += _lanes(name, segments, [len(segments)])
    return lanes


def _lanes(name: str, segments: list[Segment], tensor_counts: list[int]) -> list[list[_Run]]:
    offsets = [0, *accumulate(map(size_of, segments))]
    checksummed = {at - segment.back for at, segment in enumerate(segments) if isinstance(segment, Crc)}
    if any(isinstance(segment, FileCrc) for segment in segments):
        checksummed = set(range(len(segments)))
    lanes: list[list[_Run]] = [[] for _ in tensor_counts]
    lane, glue, seen, bounds = Lane(name, 0), list[Glue](), 0, list(accumulate(tensor_counts))
    lanes[0].append(_Run(None, glue))
    for at, segment in enumerate(segments):
        if isinstance(segment, bytes):
            glue.append(Glue(lane, offsets[at], segment))
        elif isinstance(segment, FileCrc):
            covered = zip(offsets, segments[: at - segment.back], strict=False)
            literals = tuple((offset, content) for offset, content in covered if isinstance(content, bytes) and content)
            glue.append(Glue(lane, offsets[at], CrcOf(0, offsets[at - segment.back], literals, "big")))
        elif isinstance(segment, Crc):
            glue.append(Glue(lane, offsets[at], CrcOf(offsets[at - segment.back], offsets[at - segment.back + 1])))
        else:
            while seen >= bounds[lane.number]:
                lane = Lane(name, lane.number + 1)
            glue, seen = [], seen + 1
            lanes[lane.number].append(_Run(Piece(lane, offsets[at], segment, at in checksummed), glue))
    return lanes


class _Divider:
    def __init__(self, unit_size: int) -> None:
        self._unit_size = unit_size
        self._units = [Unit()]
        self._last = Unit(is_last=True)
        self._size = 0  # of the newest unit
        self._starts: dict[Lane, int] = {}  # where its pieces begin

    def divide(self, groups: Iterable[Files]) -> list[Unit]:
        for group in groups:
            if len(self._units[-1].sizes) + len(group) > FILES_PER_UNIT or self._size >= self._unit_size:
                self._start_unit()
            for row in (row for lanes in _side_by_side(group) for row in zip_longest(*lanes)):
                runs = [run for run in row if run]
                self._add_pieces([run.piece for run in runs if run.piece])
                for run in runs:
                    self._add_glue(run.glue)
        return [unit for unit in (*self._units, self._last) if unit.sizes]

    def _start_unit(self) -> None:
        self._units.append(Unit())
        self._size, self._starts = 0, {}

    def _add_pieces(self, wholes: list[Piece]) -> None:
        if not wholes:
            return
        offsets = {whole.lane: whole.offset for whole in wholes}
        tagged = [(whole, whole.tensor) for whole in wholes]
        for bundle, _ in cut(tagged, self._unit_size // PIECES_PER_UNIT + 1, attrgetter("nbytes")):
            if self._size >= self._unit_size:
                self._start_unit()
            unit = self._units[-1]
            unit.bundles.append([Piece(lane, offsets[lane], rows, crc) for (lane, _, _, crc), rows in bundle])
            for lane, offset, rows, _ in unit.bundles[-1]:
                self._starts.setdefault(lane, offset)
                offsets[lane] += (size := rows.nbytes)
                self._count(unit, lane, size)

    def _add_glue(self, glue: list[Glue]) -> None:
        needs_earlier_units = any(
            isinstance(content, CrcOf) and content.start < self._starts.get(lane, offset + 1)
            for lane, offset, content in glue
        )
        unit = self._last if needs_earlier_units else self._units[-1]
        unit.glue += glue
        if glue:
            self._count(unit, glue[0].lane, glue[-1].offset + glue[-1].size - glue[0].offset)

    def _count(self, unit: Unit, lane: Lane, size: int) -> None:
        unit.sizes[lane.file] = unit.sizes.get(lane.file, 0) + size
        self._size += 0 if unit.is_last else size
