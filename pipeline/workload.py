"""Works out what is left to do, from the destination and from staging, and whether there is room for it."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path
from types import TracebackType
from typing import TypeVar

from ..errors import BadInputError, BadWeightsError, CheckFailedError, DamagedDownloadError, human_size
from ..storage import File, Folder, Range, Storage
from ..storage.local import disk_errors
from ..storage.threads import map_in_threads
from ..storage.writer import CopyRace
from .destination import Destination, existing_parent, resolve
from .job import PARALLEL_UNITS, Job
from .manifest import Entry
from .plan import Unit, source_ranges
from .planning import Blueprint
from .record import RecordedFile
from .staging import Staging

Item = TypeVar("Item")

SPOIL_STAGING = (BadWeightsError, CheckFailedError, DamagedDownloadError)


@dataclass
class Workload:
    """`reused` files are intact at the destination, and `altered` ones are not. `units` leave out the former."""

    blueprint: Blueprint
    destination: Destination
    staging: Staging
    reused: dict[str, RecordedFile] = field(default_factory=dict)
    altered: list[str] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    finished: dict[int, Entry] = field(default_factory=dict)
    written: list[Unit] = field(default_factory=list)
    race: CopyRace = field(default_factory=CopyRace)
    bytes_to_download: int = 0

    @property
    def is_up_to_date(self) -> bool:
        """Whether the destination is already this job's whole output."""
        plan = self.blueprint.plan
        return self.destination.holds(plan) and self.reused.keys() == plan.files.keys()

    def output_folder(self, storage: Storage) -> Folder:
        """The finished output: staged or, if there was nothing to write, published. It may be on any storage."""
        return Folder(storage, str(self.destination.path if self.is_up_to_date else self.staging.files))

    def reuse(self, files: dict[str, RecordedFile]) -> None:
        self.reused = files
        self.units = [unit.without(files) for unit in self.blueprint.plan.units]

    def is_finished(self, unit: Unit) -> bool:
        return not unit.sizes or unit.number in self.finished

    def pending(self) -> list[Unit]:
        return [unit for unit in self.units if not self.is_finished(unit)]

    def waves(self) -> list[list[Unit]]:
        """The units of a wave can be written at once, when the wave before it has ended."""
        return [[unit for unit in self.units if unit.is_last == last] for last in (False, True)]

    def copy_ranges(self) -> Iterator[Range]:
        for copy in self.blueprint.draft.expected.copies:
            yield from (*copy.kept.ranges(), *copy.other.ranges())

    def source_files(self) -> set[File]:
        return {source.file for source in (*source_ranges(self.blueprint.plan.units), *self.copy_ranges())}


def check_destination(job: Job, blueprint: Blueprint) -> None:
    """The refusals of `survey` that need no hashing, for a caller that wants them sooner."""
    staging = _staging_of(job, blueprint)
    work = Workload(blueprint, Destination(staging.destination), staging)
    work.reuse(work.destination.candidates(blueprint.plan))
    _admit(job, work)


def survey(job: Job, blueprint: Blueprint) -> Workload:
    """Hash what earlier attempts left, refuse what cannot succeed and, unless this is a dry run, set up staging."""
    staging = _staging_of(job, blueprint)

    def close(_kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        staging.close(keep_finished_units=error is not None and not isinstance(error, SPOIL_STAGING))

    with ExitStack() as attempt, disk_errors("use", staging.root):
        attempt.push(close)  # a failed attempt gives up its lock at once, so that a retry can take it
        work = _survey(job, blueprint, staging)
        job.push(attempt.pop_all())
    return work


def _survey(job: Job, blueprint: Blueprint, staging: Staging) -> Workload:
    plan, acts = blueprint.plan, not job.recipe.dry_run
    if acts and staging.root.exists():
        staging.lock()
    work = Workload(blueprint, Destination(staging.destination), staging)
    if not job.recipe.overwrite and not work.destination.holds(plan):
        work.destination.require_replaceable(plan)
    _find_intact(job, work)
    _admit(job, work)
    if acts and not work.is_up_to_date:
        staging.lock()
        require_unchanged(work)
        staging.lay_out(plan.files, work.reused, work.finished.values())
        job.progress.begin("download", work.bytes_to_download)
        job.progress.begin("write", sum(unit.size for unit in work.pending()))
    return work


def require_unchanged(work: Workload) -> None:
    if not work.destination.is_unchanged():
        raise BadInputError(f"Something else wrote to {work.destination.path} during the job. Run the job again.")


def _staging_of(job: Job, blueprint: Blueprint) -> Staging:
    source, inputs = blueprint.draft.source, set[str]()
    if source.folder.is_local:
        files = (*source.checkpoint.weight_files(), *source.checkpoint.side_files.values())
        inputs = {source.folder.location, *(file.location for file in files)}
    inputs |= {os.path.expanduser(job.recipe.config)} if job.recipe.config else set()
    return Staging(resolve(job.recipe.destination, sorted(inputs), job.storage.cache_dir))


def _find_intact(job: Job, work: Workload) -> None:
    plan, advance = work.blueprint.plan, partial(job.advance, "check")
    candidates = work.destination.candidates(plan)
    job.progress.begin("check", sum(file.size for file in candidates.values()))
    intact = _passing(job, lambda name: work.destination.is_intact(name, candidates[name], advance), [*candidates])
    work.reuse({name: candidates[name] for name in intact})
    work.altered = sorted(candidates.keys() - work.reused.keys())

    claims = [(unit, entry) for unit in work.units if (entry := work.staging.claimed_entry(unit))]
    job.progress.begin("check", sum(unit.size for unit, _ in claims))
    finished = _passing(job, lambda claim: work.staging.is_intact(claim[1], advance), claims)
    work.finished = {unit.number: entry for unit, entry in finished}


def _passing(job: Job, test: Callable[[Item], bool], items: list[Item]) -> list[Item]:
    return list(compress(items, map_in_threads(test, items, PARALLEL_UNITS, job.stop)))


def _admit(job: Job, work: Workload) -> None:
    plan = work.blueprint.plan
    if work.is_up_to_date:
        return
    if not job.recipe.overwrite:
        work.destination.require_replaceable(plan)

    read = work.pending() if job.recipe.validate == "none" else plan.units
    work.bytes_to_download = job.storage.bytes_to_fetch([*source_ranges(read), *work.copy_ranges()])
    new_files = {name: file.size for name, file in plan.files.items() if name not in work.reused}
    to_write = sum(max(0, size - work.staging.allocated(name)) for name, size in new_files.items())
    _require_room([(work.staging.root, to_write), (job.storage.cache_dir, work.bytes_to_download)])


def _require_room(needs: list[tuple[Path, int]]) -> None:
    by_device: Counter[int] = Counter()
    for path, size in needs:
        with disk_errors("use", path):
            folder = existing_parent(path)
            device, free = folder.stat().st_dev, shutil.disk_usage(folder).free
        by_device[device] += size
        if by_device[device] > free:
            raise BadInputError(
                f"There is too little disk space at {folder}: "
                f"the job needs {human_size(by_device[device])}, and {human_size(free)} is free."
            )
