"""Divides an output into units: byte ranges of files that can be written in any order, on their own, and again.

Lanes that advance together are a table, in which a row is the next run of each. A unit keeps only which rows are its.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, zip_longest
from operator import attrgetter
from typing import NamedTuple

from ...containers.lazy_files import Sharded
from ...formats.base import Files, Output
from ...storage import Range
from ...tensors.evaluator import cut
from .fingerprints import as_json, file_fingerprints, fingerprint, fingerprint_of_text
from .lanes import ABSENT, NEVER, Glue, Lane, Measures, Piece, PlannedFile, Track, outlines_of, side_by_side

PIECES_PER_UNIT = 16
FILES_PER_UNIT = 64
ROWS_REMEMBERED = 4  # a row that spans many units is not cut anew for each

Tracks = tuple[Track, ...]


@dataclass(eq=False)
class _Table:
    tracks: Tracks
    cut_row: Callable[[Tracks, int], list[list[Piece]]]
    stretches: int = 0  # among all units


class _Stretch(NamedTuple):
    """From one bundle of a table to another, each as its row and its number there. Glue goes with a row's last."""

    table: _Table
    start: tuple[int, int]
    stop: tuple[int, int]

    def bundles(self) -> Iterator[list[Piece]]:
        (first, skipped), (last, taken) = self.start, self.stop
        for row in range(first, last + bool(taken)):
            bundles = self.table.cut_row(self.table.tracks, row)
            yield from bundles[skipped if row == first else 0 : taken if row == last else None]

    def runs(self, track: Track) -> range:
        return track.runs[self.start[0] : self.stop[0]]

    def spans(self, track: Track) -> Iterator[tuple[int, int]]:
        """The bytes of a lane, apart from the glue that is deferred."""
        gaps = (edge for run in sorted(track.deferred) if run in self.runs(track) for edge in track.glue_span(run))
        edges = [self._offset(track, *self.start), *gaps, self._offset(track, *self.stop)]
        return zip(edges[::2], edges[1::2], strict=True)

    def _offset(self, track: Track, row: int, number: int) -> int:
        if not number or row >= len(track.runs):
            return track.start_of(min(track.runs.start + row, track.runs.stop))
        later = (piece for bundle in self.table.cut_row(self.table.tracks, row)[number:] for piece in bundle)
        return next((own.offset for own in later if own.lane == track.lane), track.glue_span(track.runs[row])[0])


@dataclass(eq=False)
class Unit:
    """The pieces of a bundle come from one read. Within each lane, pieces and glue are in the file's order.

    The unit that `is_last` holds the checksums of tensors that span units, so it waits for all the others.
    Bundles and glue are made anew each time that they are asked for.
    """

    sizes: dict[str, int] = field(default_factory=dict)
    is_last: bool = False
    number: int = 0
    fingerprint: str = ""
    stretches: list[_Stretch] = field(default_factory=list, repr=False)
    deferred: list[tuple[Track, int]] = field(default_factory=list, repr=False)  # the runs whose glue is the last's

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def bundles(self) -> list[list[Piece]]:
        return [bundle for stretch in self.stretches for bundle in self.bundles_in(stretch)]

    def spans(self) -> list[tuple[str, int, int]]:
        """The ranges of files that it writes."""
        spans = [(track.lane.file, *track.glue_span(run)) for track, run in self.deferred]
        for stretch in self.stretches:
            spans += [(track.lane.file, *span) for track in stretch.table.tracks for span in stretch.spans(track)]
        return [(name, start, stop) for name, start, stop in spans if start < stop and name in self.sizes]

    def glue(self) -> dict[Lane, Iterator[Glue]]:
        """Of each lane that has any, made as it is consumed."""
        runs: dict[Track, list[int]] = {}
        for track, run in self.deferred:
            runs.setdefault(track, []).append(run)
        for stretch in self.stretches:
            for track in stretch.table.tracks:
                runs[track] = [run for run in stretch.runs(track) if run not in track.deferred]
        kept = {track: own for track, own in runs.items() if track.lane.file in self.sizes}
        return {
            track.lane: chain.from_iterable(map(track.glue, own))
            for track, own in kept.items()
            if any(map(track.has_glue, own))
        }

    def bundles_in(self, stretch: _Stretch) -> Iterator[list[Piece]]:
        return filter(None, ([own for own in bundle if own.lane.file in self.sizes] for bundle in stretch.bundles()))

    def ranges(self) -> Iterator[Range]:
        return _ranges_of(self.bundles)

    def without(self, files: Collection[str]) -> "Unit":
        """What remains to be written when these files are there already."""
        if not any(name in files for name in self.sizes):
            return self
        sizes = {name: size for name, size in self.sizes.items() if name not in files}
        return replace(self, sizes=sizes, fingerprint=fingerprint([self.fingerprint, [*sizes]]))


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
    """What these units read, in no order. Where they write files in full, whole tensors stand for their slices."""
    stretches = [(unit, stretch) for unit in units if unit.sizes for stretch in unit.stretches]
    counts = Counter(
        stretch.table
        for unit, stretch in stretches
        if all(track.lane.file in unit.sizes or not any(stretch.runs(track)) for track in stretch.table.tracks)
    )
    for unit, stretch in stretches:
        if counts[stretch.table] < stretch.table.stretches:
            yield from _ranges_of(unit.bundles_in(stretch))
    for table in (table for table, count in counts.items() if count == table.stretches):
        distinct = {id(own.content.shares if isinstance(own.content, Sharded) else own): own for own in table.tracks}
        for whole in {id(whole): whole for track in distinct.values() for whole in track.wholes()}.values():
            yield from whole.ranges()


def _ranges_of(bundles: Iterable[list[Piece]]) -> Iterator[Range]:
    return (source for bundle in bundles for piece in bundle for source in piece.tensor.ranges())


def make_plan(output: Output, unit_size: int) -> Plan:
    outlines, fingerprints = outlines_of(output.files()), file_fingerprints(output.groups)
    files = {
        name: PlannedFile(outlines[name].offsets[-1], fingerprints[name], content, outlines[name])
        for name, content in output.files()
    }
    units = _Divider(unit_size, files).divide(output.groups)
    for number, unit in enumerate(units, 1):
        unit.number = number
    return Plan(output, files, units, fingerprint(sorted((name, file.fingerprint) for name, file in files.items())))


def _cut_row(limit: int, tracks: Tracks, row: int) -> list[list[Piece]]:
    wholes = [track.piece(track.runs[row]) for track in tracks if row < len(track.runs) and track.runs[row]]
    offsets, bundles = {whole.lane: whole.offset for whole in wholes}, []
    for bundle, _ in cut([(whole, whole.tensor) for whole in wholes], limit, attrgetter("nbytes")) if wholes else ():
        bundles.append([Piece(lane, offsets[lane], rows, crc) for (lane, _, _, crc), rows in bundle])
        for lane, _, rows, _ in bundles[-1]:
            offsets[lane] += rows.nbytes
    return bundles


class _Divider:
    """It counts with the outlines' numbers, and makes tensors only for a row that must be cut."""

    def __init__(self, unit_size: int, files: dict[str, PlannedFile]) -> None:
        self._unit_size, self._files, self._limit = unit_size, files, unit_size // PIECES_PER_UNIT + 1
        self._cut_row = lru_cache(ROWS_REMEMBERED)(partial(_cut_row, self._limit))
        self._units, self._last = [Unit()], Unit(is_last=True)
        self._size = 0  # of the newest unit
        self._starts: dict[Track, int] = {}  # where its pieces begin
        self._places: list[str] = []  # of its pieces and its glue, as JSON
        self._glue: list[str] = []

    def divide(self, groups: Iterable[Files]) -> list[Unit]:
        for group in groups:
            if len(self._units[-1].sizes) + len(group) > FILES_PER_UNIT or self._size >= self._unit_size:
                self._start_unit()
            for tracks in side_by_side(group, self._files):
                self._add_table(_Table(tuple(tracks), self._cut_row))
        self._start_unit()
        self._seal(self._last, (), (track.glue_places(run) for track, run in self._last.deferred))
        return [unit for unit in (*self._units, self._last) if unit.sizes]

    def _add_table(self, table: _Table) -> None:
        start, tracks = (0, 0), table.tracks
        for row, measures in enumerate(zip_longest(*(track.measures() for track in tracks))):
            runs = [(track, own) for track, own in zip(tracks, measures, strict=True) if own]
            bundles = [[(track, offset, size) for track, (offset, size, _, _) in runs if offset != ABSENT]]
            if sum([size for _, _, size in bundles[0]]) > self._limit:
                of = {track.lane: track for track in tracks}
                parts = self._cut_row(tracks, row)
                bundles = [[(of[own.lane], own.offset, own.tensor.nbytes) for own in part] for part in parts]
            for number, bundle in enumerate(bundles):
                if bundle and self._size >= self._unit_size:
                    self._add_stretch(_Stretch(table, start, start := (row, number)))
                    self._start_unit()
                self._add_pieces(bundle)
            self._add_glue(runs, row)
        self._add_stretch(_Stretch(table, start, (max((len(track.runs) for track in tracks), default=0), 0)))

    def _add_stretch(self, stretch: _Stretch) -> None:
        self._units[-1].stretches.append(stretch)
        stretch.table.stretches += 1

    def _add_pieces(self, bundle: list[tuple[Track, int, int]]) -> None:
        sizes = self._units[-1].sizes
        for track, offset, size in bundle:
            self._starts.setdefault(track, offset)
            self._places.append(f"{track.opening}{offset},{size}]")
            sizes[track.lane.file] = sizes.get(track.lane.file, 0) + size
            self._size += size

    def _add_glue(self, runs: list[tuple[Track, Measures]], row: int) -> None:
        for track, (_, _, size, crc_start) in runs:
            if size == ABSENT:
                continue
            run, unit = track.runs[row], self._units[-1]
            if crc_start < self._starts.get(track, NEVER):  # it needs earlier units
                unit = self._last
                unit.deferred.append((track, run))
                track.deferred.add(run)
            else:
                self._glue.append(track.glue_places(run))
                self._size += size
            unit.sizes[track.lane.file] = unit.sizes.get(track.lane.file, 0) + size

    def _start_unit(self) -> None:
        self._seal(self._units[-1], [",".join(self._places)], [",".join(self._glue)])
        self._units.append(Unit())
        self._size, self._starts, self._places, self._glue = 0, {}, [], []

    def _seal(self, unit: Unit, places: Iterable[str], glue: Iterable[str]) -> None:
        """Its description is the fingerprints of its files, the places of its pieces, and those of its glue."""
        contents = as_json([self._files[name].fingerprint for name in unit.sizes])
        listed = (f",{text}" if at else text for at, text in enumerate(glue))
        unit.fingerprint = fingerprint_of_text(chain([f"[{contents},["], places, ["],["], listed, ["]]"]))
