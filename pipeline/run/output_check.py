"""The bytes check of a finished output, in units. Each leaves a receipt, so workers share them and a retry resumes.

A unit is a run of the tensors that the format's reader finds in the output. It owes nothing to the units of writing.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version

from ...checks import Evidence, run_state
from ...checks.bytes import bounds, checksums, structure, values
from ...checks.bytes.comparison import Comparer, Pair
from ...errors import CheckFailedError
from ...model.checkpoint import Checksum
from ...storage import File, Range
from ..job import Job
from ..manifest import HashedRange, Receipt, parts_match
from ..plan.units import digest
from .workload import Workload


@dataclass
class CheckUnit:
    """Beside tensors, it has the `literals` that lie next to them, the hashed `parts` of files, or a file's CRC.

    `masters` are weights of the output, each with its master weight there.
    """

    pairs: list[Pair] = field(default_factory=list)
    masters: list[Pair] = field(default_factory=list)
    literals: list[structure.Literal] = field(default_factory=list)
    parts: list[tuple[File, HashedRange]] = field(default_factory=list)
    checksums: list[Checksum] = field(default_factory=list)
    size: int = 0
    number: int = 0
    fingerprint: str = ""

    def source_ranges(self) -> Iterator[Range]:
        return (span for pair in self.pairs for span in pair.expected.ranges())

    def output_ranges(self) -> Iterator[Range]:
        return (span for pair in self.pairs for span in pair.actual.ranges())


class OutputCheck:
    """Making one checks the structure. `unconfirmed` source files could not be held against a checksum here."""

    def __init__(self, job: Job, work: Workload, unconfirmed: Collection[File] = ()) -> None:
        self._job, self._work, self.unconfirmed = job, work, set(unconfirmed)
        self.is_staged = not work.is_up_to_date  # else it is published, and there is no place for receipts
        draft = work.blueprint.draft
        job.storage.crcs.is_collecting = False  # the output's are not the source's
        self._folder, self._quantiser = work.output_folder(job.storage), draft.quantiser
        read = structure.read_back(self._folder, draft.target, draft.expected, decodes=bool(draft.quantiser))
        read = run_state.read_back(read, draft.expected) if draft.expected.run else read
        self._expected, actual = map(run_state.labelled_with_state, (draft.expected, read))
        tensors = self._expected.tensors
        self._decoded = {name for name in tensors if draft.quantiser and draft.quantiser.covers(name, tensors[name])}
        self._sound = structure.check(self._expected, actual, self._decoded)
        draft.target.check(read, work.blueprint.layout)
        is_on_disk = self._folder.is_local and not job.storage.is_streaming
        memory = job.memory if is_on_disk else job.memory // 4  # beside read-ahead
        self._comparer = Comparer(job.storage.read_into, memory, partial(job.advance, "validate"))
        masters = run_state.masters_and_weights(read) if read.run else []
        self.units = self._divide(values.pairs_of(self._expected, actual), masters, actual.checksums)
        self.receipts: dict[int, Receipt] = {}
        self.collect()

    def pending(self) -> list[CheckUnit]:
        return [unit for unit in self.units if unit.number not in self.receipts]

    def collect(self) -> None:
        """Take the receipts that an earlier attempt or another worker has left."""
        if self.is_staged:
            found = self._work.staging.receipts([unit.fingerprint for unit in self.pending()])
            self.receipts |= {unit.number: found[unit.fingerprint] for unit in self.units if unit.fingerprint in found}

    def run(self, units: Iterable[CheckUnit]) -> None:
        for unit in [unit for unit in units if unit.number not in self.receipts]:
            receipt = self._check(unit)
            if self.is_staged:
                self._work.staging.add_receipt(self._work.blueprint.plan, receipt)
            self.receipts[unit.number] = receipt

    def evidence(self) -> Evidence:
        """Once every unit has its receipt. Files that were confirmed wherever they were read leave `unconfirmed`."""
        sizes = {name: file.size for name, file in self._work.blueprint.plan.files.items()}
        structure.check_sizes(sizes, self._folder)
        receipts = [self.receipts[unit.number] for unit in self.units]
        pairs = [pair for unit in self.units for pair in unit.pairs]
        exact = [pair for pair in pairs if pair.label not in self._decoded]
        non_finite = [name for receipt in receipts for name in receipt.non_finite]
        is_filled = self._job.recipe.fill != "real"
        evidence = values.evidence(self._expected, exact, non_finite, self._comparer, is_filled=is_filled)
        evidence.checks.insert(0, self._sound)
        if self._quantiser:
            decoded = [pair for pair in pairs if pair.label in self._decoded]
            evidence.checks.append(bounds.summary(decoded, self._quantiser, [own.errors for own in receipts]))
        evidence.checks += [run_state.MASTERS_ROUND] * any(unit.masters for unit in self.units)
        if self.unconfirmed:
            doubted = {location for receipt in receipts for location in receipt.unconfirmed}
            read = {span.file for unit in self.units for span in unit.source_ranges()}
            self.unconfirmed -= {file for file in read if file.location not in doubted}
        return evidence

    def _check(self, unit: CheckUnit) -> Receipt:
        job, storage, sources = self._job, self._job.storage, list(unit.source_ranges())
        around = [literal.span for literal in unit.literals]
        exact = [pair for pair in unit.pairs if pair.label not in self._decoded]
        decoded = [pair for pair in unit.pairs if pair.label in self._decoded]
        storage.fetch([*self._comparer.reads_of([*exact, *decoded]), *around])
        receipt = Receipt(
            fingerprint=unit.fingerprint, non_finite=values.require_equal(self._expected, exact, self._comparer)
        )
        if self._quantiser:
            receipt.errors = bounds.require_within(decoded, self._quantiser, self._comparer)
        structure.check_literals(unit.literals, self._folder)
        if unit.masters:
            run_state.require_rounding(unit.masters, storage, self._comparer)
        advance = partial(job.advance, "validate")
        for file, part in unit.parts:
            if not parts_match(storage, file, [part], advance):
                raise CheckFailedError(f"{self._folder.path_of(file)} has changed in the output since it was written.")
        if wrong := checksums.first_wrong(unit.checksums, storage, job.memory, advance):
            raise CheckFailedError(f"{wrong.rpartition('/')[2]} fails its own CRC in the output.")
        receipt.unconfirmed = sorted({span.file.location for span in sources if span.file in self.unconfirmed})
        return receipt

    def _divide(self, pairs: list[Pair], masters: list[Pair], stated: Iterable[Checksum]) -> list[CheckUnit]:
        units = [CheckUnit()]

        def with_room(size: int) -> CheckUnit:
            if units[-1].size >= self._job.unit_size:
                units.append(CheckUnit())
            units[-1].size += size
            return units[-1]

        for pair in pairs:
            with_room(pair.expected.nbytes).pairs.append(pair)
        for pair in masters:
            with_room(pair.expected.nbytes).masters.append(pair)
        _place(structure.literals_of(self._work.blueprint.plan.output, self._folder), units)
        for file, part in self._written_parts() if self._quantiser else ():  # damage may stay within a value's bound
            with_room(part.size).parts.append((file, part))
        for checksum in stated:
            with_room(checksum.content.size).checksums.append(checksum)
        content = self._content()
        for number, unit in enumerate(units, 1):
            unit.number = number
            unit.fingerprint = digest([content, number, unit.size, [pair.label for pair in unit.pairs]])
        return units

    def _written_parts(self) -> Iterator[tuple[File, HashedRange]]:
        for _, entry in sorted(self._work.finished.items()):
            for name, written in entry.files.items():
                yield from ((self._folder.require(name, "the job wrote it"), part) for part in written.parts)

    def _content(self) -> str:
        """A receipt holds for these very bytes, and for the release that checked them."""
        work = self._work
        stored = [own.model_dump_json() for group in (work.finished, work.reused) for own in group.values()]
        return digest([version("ckptflow"), work.blueprint.plan.fingerprint, sorted(stored)])


def _place(literals: Iterable[structure.Literal], units: list[CheckUnit]) -> None:
    """Each goes to the unit that reads what follows it, so that one request brings both."""
    starts: dict[File, list[tuple[int, int]]] = defaultdict(list)
    for index, unit in enumerate(units if len(units) > 1 else ()):
        for span in unit.output_ranges():
            starts[span.file].append((span.start, index))
    for own in starts.values():
        own.sort()
    for literal in literals:
        own = starts.get(literal.span.file) or [(0, len(units) - 1)]
        units[own[min(bisect_left(own, (literal.span.start, 0)), len(own) - 1)][1]].literals.append(literal)
