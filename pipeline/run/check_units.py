"""Divides the bytes check into units, each of which can run once certain units of writing are finished.

What is compared comes from the format's reader. The plan only says when those bytes will be there.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import itemgetter

from ...checks.bytes.comparison import Pair
from ...checks.bytes.structure import Literal
from ...model.checkpoint import Checksum
from ...storage import File, Folder, Range
from ...storage.files import merge_ranges
from ..plan.lanes import PlannedFile
from ..plan.units import Plan, Unit

Needs = frozenset[int]


@dataclass
class CheckUnit:
    """It has tensors and the literals in the ranges `around` them, a written unit's hashes, or a part of a file's CRC.

    `masters` are weights of the output, each with its master weight there. `needs` are numbers of written units.
    """

    needs: Needs
    pairs: list[Pair] = field(default_factory=list)
    masters: list[Pair] = field(default_factory=list)
    around: list[Range] = field(default_factory=list)
    hashed: int | None = None
    crc_of: Range | None = None
    size: int = 0
    number: int = 0

    def source_ranges(self) -> Iterator[Range]:
        return (span for pair in self.pairs for span in pair.expected.ranges())

    def output_ranges(self) -> Iterator[Range]:
        yield from (span for pair in self.pairs for span in pair.actual.ranges())
        yield from (span for _, *both in self.masters for tensor in both for span in tensor.ranges())
        yield from [self.crc_of] if self.crc_of else ()


class Divider:
    """Tensors that need the same written units go together, so whoever wrote those can check them."""

    def __init__(self, plan: Plan, folder: Folder, unit_size: int) -> None:
        self._unit_size = unit_size
        self._all = frozenset(unit.number for unit in plan.units)
        self._by_needs: dict[tuple[int, int], list[CheckUnit]] = defaultdict(list)
        self._apart: list[CheckUnit] = []
        files = {name: file for name in plan.files if (file := folder.find(name))}
        self.sound_files = {
            file: plan.files[name] for name, file in files.items() if file.size == plan.files[name].size
        }
        self._writers: dict[File, list[tuple[int, int]]] = defaultdict(list)
        for unit in plan.units:
            for span in _written_by(unit, files):
                self._writers[span.file].append((span.start, unit.number))
        for starts in self._writers.values():
            starts.sort()

    def add_pairs(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            self._with_room(self._needs(pair.actual.ranges()), pair.expected.nbytes).pairs.append(pair)

    def add_masters(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            needs = self._needs([*pair.expected.ranges(), *pair.actual.ranges()])
            self._with_room(needs, pair.expected.nbytes).masters.append(pair)

    def add_literals(self) -> None:
        """Each goes with what follows it, so that one request brings both, unless that would have to wait for it."""
        units = self._comparing()
        starts: dict[File, list[tuple[int, int]]] = defaultdict(list)
        for index, unit in enumerate(units):
            for span in merge_ranges(unit.output_ranges()):
                starts[span.file].append((span.start, index))
        for file, planned in self.sound_files.items():
            turns = [max(turn) for _, turn in groupby(sorted(starts.pop(file, ())), key=itemgetter(1))]
            cuts = {0, file.size, *(start + 1 for start, _ in turns), *(start for start, _ in self._writers[file])}
            for span in (Range(file, *ends) for ends in pairwise(sorted(cuts))):
                if first := next(literals_in(span, planned), None):
                    needs, at = self._needs([first.span]), bisect_left(turns, (span.start, 0))
                    near = units[turns[min(at, len(turns) - 1)][1]] if turns else None
                    (near if near and needs <= near.needs else self._with_room(needs, 0)).around.append(span)

    def add_hashes(self, written: Iterable[Unit]) -> None:
        self._apart += [CheckUnit(frozenset([unit.number]), hashed=unit.number, size=unit.size) for unit in written]

    def add_checksums(self, stated: Iterable[Checksum]) -> None:
        """A file's CRC is worked out in parts, to be joined."""
        for (file, start, stop), _ in stated:
            cuts = [start, *(at for at, _ in self._writers.get(file, ()) if start < at < stop), stop]
            for part in (Range(file, *ends) for ends in pairwise(cuts)):
                self._apart.append(CheckUnit(self._needs([part]), crc_of=part, size=part.size))

    def units(self) -> list[CheckUnit]:
        units = sorted([*self._comparing(), *self._apart], key=lambda unit: max(unit.needs, default=0))
        for number, unit in enumerate(units, 1):
            unit.number = number
        return units

    def _comparing(self) -> list[CheckUnit]:
        return [unit for _, units in sorted(self._by_needs.items()) for unit in units]

    def _with_room(self, needs: Needs, size: int) -> CheckUnit:
        units = self._by_needs[max(needs, default=0), min(needs, default=0)]
        if not units or (size and units[-1].size >= self._unit_size):
            units.append(CheckUnit(needs))
        units[-1].size += size
        if not needs <= units[-1].needs:
            units[-1].needs |= needs
        return units[-1]

    def _needs(self, spans: Iterable[Range]) -> Needs:
        found: set[int] = set()
        for file, start, stop in spans:
            if start == stop:
                continue
            if not (starts := self._writers.get(file)):  # the reader has derived this file from others
                return self._all
            first, last = bisect_right(starts, (start + 1, 0)) - 1, bisect_left(starts, (stop, 0))
            found.update(number for _, number in starts[first:last])
        return frozenset(found)


def literals_in(span: Range, planned: PlannedFile) -> Iterator[Literal]:
    """Those that start in this range."""
    for start, stop, segment in planned.segments(span.start, span.stop):
        if start >= span.start and isinstance(segment, bytes):
            yield Literal(Range(span.file, start, stop), segment)


def _written_by(unit: Unit, files: dict[str, File]) -> list[Range]:
    return merge_ranges(Range(files[name], start, stop) for name, start, stop in unit.spans() if name in files)
