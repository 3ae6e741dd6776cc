"""Divides an output into units: byte ranges of files that can be written in any order, on their own, and again."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import Any, Literal, NamedTuple

import xxhash

from ..containers import Crc, Segment, size_of, total_size
from ..containers.segments import FileCrc
from ..formats.base import Files, Output
from ..storage import Range
from ..tensors import Tensor
from ..tensors.evaluator import cut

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


class Piece(NamedTuple):
    """A tensor, or consecutive rows of one, at its place in a file."""

    file: str
    offset: int
    tensor: Tensor
    needs_crc: bool


class Glue(NamedTuple):
    """What lies between tensors: headers, padding and checksums."""

    file: str
    offset: int
    content: bytes | CrcOf


@dataclass(frozen=True)
class PlannedFile:
    size: int
    fingerprint: str


@dataclass
class Unit:
    """The pieces of a bundle come from one read. Within each file, pieces and glue are in the file's order.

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
        bundles = [kept for bundle in self.bundles if (kept := [piece for piece in bundle if piece.file not in files])]
        sizes = {name: size for name, size in self.sizes.items() if name not in files}
        glue = [item for item in self.glue if item.file not in files]
        return Unit(bundles, glue, sizes, self.is_last, self.number, fingerprint([self.fingerprint, [*sizes]]))


@dataclass(frozen=True)
class Plan:
    output: Output
    files: dict[str, PlannedFile]
    units: list[Unit]
    fingerprint: str


def source_ranges(units: Iterable[Unit]) -> Iterator[Range]:
    return (source for unit in units for source in unit.ranges())


def fingerprint(description: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([WRITER_VERSION, description], separators=(",", ":")).encode())


def make_plan(output: Output, unit_size: int) -> Plan:
    files = {
        name: PlannedFile(total_size(segments), fingerprint([_describe(segment) for segment in segments]))
        for name, segments in output.files()
    }
    units = _Divider(unit_size).divide(output.groups)
    for number, unit in enumerate(units, 1):
        places = [(piece.file, piece.offset, piece.tensor.nbytes) for bundle in unit.bundles for piece in bundle]
        contents = [files[name].fingerprint for name in unit.sizes]
        unit.number, unit.fingerprint = number, fingerprint([contents, places, [item[:2] for item in unit.glue]])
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


def _runs(name: str, segments: list[Segment]) -> list[_Run]:
    offsets = [0, *accumulate(map(size_of, segments))]
    checksummed = {at - segment.back for at, segment in enumerate(segments) if isinstance(segment, Crc)}
    if any(isinstance(segment, FileCrc) for segment in segments):
        checksummed = set(range(len(segments)))
    runs = [_Run(None, [])]
    for at, segment in enumerate(segments):
        glue = runs[-1].glue
        if isinstance(segment, Tensor):
            runs.append(_Run(Piece(name, offsets[at], segment, at in checksummed), []))
        elif isinstance(segment, FileCrc):
            covered = zip(offsets, segments[: at - segment.back], strict=False)
            literals = tuple((offset, content) for offset, content in covered if isinstance(content, bytes) and content)
            glue.append(Glue(name, offsets[at], CrcOf(0, offsets[at - segment.back], literals, "big")))
        elif isinstance(segment, Crc):
            glue.append(Glue(name, offsets[at], CrcOf(offsets[at - segment.back], offsets[at - segment.back + 1])))
        else:
            glue.append(Glue(name, offsets[at], segment))
    return runs


class _Divider:
    def __init__(self, unit_size: int) -> None:
        self._unit_size = unit_size
        self._units = [Unit()]
        self._last = Unit(is_last=True)
        self._starts: dict[str, int] = {}  # where the newest unit's pieces begin, in each file

    def divide(self, groups: Iterable[Files]) -> list[Unit]:
        for group in groups:
            if len(self._units[-1].sizes) + len(group) > FILES_PER_UNIT or self._units[-1].size >= self._unit_size:
                self._start_unit()
            for row in zip_longest(*(_runs(name, segments) for name, segments in group.items())):
                runs = [run for run in row if run]
                self._add_pieces([run.piece for run in runs if run.piece])
                for run in runs:
                    self._add_glue(run.glue)
        return [unit for unit in (*self._units, self._last) if unit.sizes]

    def _start_unit(self) -> None:
        self._units.append(Unit())
        self._starts = {}

    def _add_pieces(self, wholes: list[Piece]) -> None:
        if not wholes:
            return
        offsets = {whole.file: whole.offset for whole in wholes}
        tagged = [(whole, whole.tensor) for whole in wholes]
        for bundle, _ in cut(tagged, self._unit_size // PIECES_PER_UNIT + 1, lambda tensor: tensor.nbytes):
            if self._units[-1].size >= self._unit_size:
                self._start_unit()
            unit = self._units[-1]
            unit.bundles.append([whole._replace(offset=offsets[whole.file], tensor=rows) for whole, rows in bundle])
            for piece in unit.bundles[-1]:
                self._starts.setdefault(piece.file, piece.offset)
                offsets[piece.file] += piece.tensor.nbytes
                unit.sizes[piece.file] = unit.sizes.get(piece.file, 0) + piece.tensor.nbytes

    def _add_glue(self, glue: list[Glue]) -> None:
        needs_earlier_units = any(
            isinstance(item.content, CrcOf) and item.content.start < self._starts.get(item.file, item.offset + 1)
            for item in glue
        )
        unit = self._last if needs_earlier_units else self._units[-1]
        unit.glue += glue
        for item in glue:
            size = len(item.content) if isinstance(item.content, bytes) else size_of(Crc(0))
            unit.sizes[item.file] = unit.sizes.get(item.file, 0) + size
