"""The bytes check of an output, in units. Each leaves a receipt, so workers share them and a retry resumes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from importlib.metadata import version
from itertools import chain

from ...checks import Evidence, run_state
from ...checks.bytes import bounds, checksums, structure, values
from ...checks.bytes.comparison import Comparer
from ...errors import CheckFailedError
from ...storage import File, Folder, Range
from ..job import Job
from ..manifest import Receipt, lie_end_to_end, parts_match
from ..plan.fingerprints import digest
from ..staging import DiskStaging
from .check_units import CheckUnit, Divider, literals_in
from .source_checksums import SourceChecksums
from .workload import Workload


class OutputCheck:
    """Making one checks the structure of `folder`. `advance` is told of the bytes that are checked."""

    def __init__(self, job: Job, work: Workload, folder: Folder, memory: int, advance: Callable[[int], None]) -> None:
        self._job, self._work, self._folder, self._advance = job, work, folder, advance
        self.is_staged = not work.is_up_to_date  # else it is published, and there is no place for receipts
        draft, plan = work.blueprint.draft, work.blueprint.plan
        job.storage.crcs.is_collecting = False  # the output's are not the source's
        self._quantiser = draft.quantiser
        read = structure.read_back(folder, draft.target, draft.expected, decodes=bool(draft.quantiser))
        read = run_state.read_back(read, draft.expected) if draft.expected.run else read
        self._expected, actual = map(run_state.labelled_with_state, (draft.expected, read))
        tensors = self._expected.tensors
        self._decoded = {name for name in tensors if draft.quantiser and draft.quantiser.covers(name, tensors[name])}
        self._sound = structure.check(self._expected, actual, self._decoded)
        draft.target.check(read, work.blueprint.layout)
        is_on_disk = folder.is_local or (isinstance(work.staging, DiskStaging) and not work.reused)
        self._reads_ahead = job.storage.is_streaming or not is_on_disk
        self._comparer = Comparer(job.storage.read_into, memory // 4 if self._reads_ahead else memory, advance)

        divider = Divider(plan, folder, job.unit_size)
        divider.add_pairs(values.pairs_of(self._expected, actual))
        divider.add_masters(run_state.masters_and_weights(read) if read.run else ())
        divider.add_literals()
        if self._quantiser and self.is_staged:  # damage may stay within a value's bound
            divider.add_hashes(unit for unit in work.units if unit.sizes)
        divider.add_checksums(actual.checksums)
        self.units, self._planned, self._stated = divider.units(), divider.sound_files, actual.checksums
        self.receipts: dict[int, Receipt] = {}

    def pending(self, among: Iterable[CheckUnit] | None = None) -> list[CheckUnit]:
        return [unit for unit in (self.units if among is None else among) if unit.number not in self.receipts]

    def collect(self) -> None:
        """Take the receipts that were left while writing, by an earlier attempt or by another worker."""
        if self.is_staged:
            work = self._work
            void = set(work.staging.rewritten(work.units, work.finished))  # as by a worker that was taken for dead
            numbers = {self._fingerprint(unit): unit.number for unit in self.pending() if not unit.needs & void}
            found = work.staging.receipts(numbers)
            self.receipts |= {number: found[name] for name, number in numbers.items() if name in found}

    def run(self, units: Iterable[CheckUnit], source: SourceChecksums | None = None) -> None:
        due = self.pending(units)
        source = source or SourceChecksums(self._job, self._work, (span for own in due for span in own.source_ranges()))
        for unit in due:
            receipt = self._check(unit)
            receipt.unconfirmed = source.unconfirmed(unit.source_ranges())
            if self.is_staged:
                self._work.staging.add_receipt(self._work.blueprint.plan, receipt)
            self.receipts[unit.number] = receipt

    def evidence(self) -> Evidence:
        """Once every unit has its receipt."""
        sizes = {name: file.size for name, file in self._work.blueprint.plan.files.items()}
        structure.check_sizes(sizes, self._folder)
        self._require_written_once()
        self._require_stated_crcs()
        receipts = [self.receipts[unit.number] for unit in self.units]
        pairs = [pair for unit in self.units for pair in unit.pairs]
        exact = [pair for pair in pairs if pair.label not in self._decoded]
        found = {name for receipt in receipts for name in receipt.non_finite}
        non_finite = [name for name in self._expected.tensors if name in found]
        is_filled = self._job.recipe.fill != "real"
        evidence = values.evidence(self._expected, exact, non_finite, self._comparer, is_filled=is_filled)
        evidence.checks.insert(0, self._sound)
        if self._quantiser:
            decoded = [pair for pair in pairs if pair.label in self._decoded]
            evidence.checks.append(bounds.summary(decoded, self._quantiser, [own.errors for own in receipts]))
        evidence.checks += [run_state.MASTERS_ROUND] * any(unit.masters for unit in self.units)
        return evidence

    def unconfirmed(self, here: Collection[File]) -> set[File]:
        """The source files that were read without their checksum: by a unit or, if none reads them, `here`."""
        doubted = {location for receipt in self.receipts.values() for location in receipt.unconfirmed}
        if not (here or doubted):
            return set()
        read = {span.file for unit in self.units for span in unit.source_ranges()}
        return {file for file in read if file.location in doubted} | (set(here) - read)

    def _check(self, unit: CheckUnit) -> Receipt:
        storage, around = self._job.storage, [literal.span for literal in self._literals(unit)]
        exact = [pair for pair in unit.pairs if pair.label not in self._decoded]
        decoded = [pair for pair in unit.pairs if pair.label in self._decoded]
        in_order = chain(self._comparer.reads_of([*exact, *decoded]), around)
        storage.fetch(in_order if self._reads_ahead else unit.source_ranges())
        non_finite = values.require_equal(self._expected, exact, self._comparer)
        receipt = Receipt(fingerprint=self._fingerprint(unit), non_finite=non_finite)
        if self._quantiser:
            receipt.errors = bounds.require_within(decoded, self._quantiser, self._comparer)
        structure.check_literals(self._literals(unit), self._folder)
        if unit.masters:
            run_state.require_rounding(unit.masters, storage, self._comparer)
        for name, written in self._work.finished[unit.hashed].files.items() if unit.hashed else ():
            if not parts_match(storage, self._folder.require(name, "the job wrote it"), written.parts, self._advance):
                raise CheckFailedError(f"{name} has changed in the output since it was written.")
        if unit.crc_of:
            receipt.crc32 = checksums.crc_of(unit.crc_of, storage, self._comparer.memory, self._advance)
        return receipt

    def _literals(self, unit: CheckUnit) -> Iterator[structure.Literal]:
        return (own for span in unit.around for own in literals_in(span, self._planned[span.file]))

    def _require_stated_crcs(self) -> None:
        parts = sorted((unit.crc_of, self.receipts[unit.number].crc32) for unit in self.units if unit.crc_of)
        for content, stated in self._stated:
            if checksums.joined(content, parts) != stated:
                raise CheckFailedError(f"{self._folder.path_of(content.file)} fails its own CRC in the output.")

    def _require_written_once(self) -> None:
        """Bytes that no unit wrote were never checked, and those written twice may have changed since they were."""
        sizes = self._work.new_files()
        for name, parts in self._work.written_parts().items():
            if not lie_end_to_end(parts, sizes[name]):
                raise CheckFailedError(f"The parts that were written of {name} overlap, or leave a gap.")

    def _fingerprint(self, unit: CheckUnit) -> str:
        """A receipt holds for these very places, as they were written that once, and for the release that checked."""
        spans: list[Range] = [*unit.output_ranges(), *unit.around]
        paths = {file: self._folder.path_of(file) for file in {span.file for span in spans}}
        places = [(paths[file], start, stop) for file, start, stop in spans]
        entries = [entry.stamp for number in sorted(unit.needs) if (entry := self._work.finished.get(number))]
        labels = [pair.label for pair in (*unit.pairs, *unit.masters)]
        return digest([self._job_fingerprint, sorted(unit.needs), entries, labels, places, unit.hashed])

    @cached_property
    def _job_fingerprint(self) -> str:
        reused = sorted(own.model_dump_json() for own in self._work.reused.values())
        return digest([version("ckptflow"), self._work.blueprint.plan.fingerprint, self._job.unit_size, reused])
