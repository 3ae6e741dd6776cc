"""Works out what is left to do, from the destination and from staging, and whether there is room for it."""

import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TypeVar

from ...errors import BadInputError, human_size
from ...hazards import require_allowed
from ...storage.local.disk import disk_errors
from ...storage.threads import map_in_threads
from ..destination.disk import existing_parent
from ..job import PARALLEL_UNITS, Job
from ..plan.planning import Blueprint
from ..plan.units import source_ranges
from . import sameness, validation
from .workload import Workload, open_workload

Item = TypeVar("Item")


def look(job: Job, work: Workload) -> None:
    """Read the destination, and tell whether it holds this job's output."""
    destination, blueprint = work.destination, work.blueprint
    destination.look()
    if record := destination.record:
        destination.is_own = destination.holds(blueprint.plan) or sameness.is_same_job(
            job, blueprint.draft, record, work.inputs, destination.location, destination.recorded_at
        )


def check_destination(job: Job, blueprint: Blueprint) -> None:
    """The refusals of `survey` that need no hashing, for a caller that wants them sooner."""
    work = open_workload(job, blueprint)
    work.destination.require_access()
    look(job, work)
    work.reuse(job, work.destination.candidates(work.blueprint.plan))
    _admit(job, work)


def survey(job: Job, blueprint: Blueprint) -> Workload:
    """Check what earlier attempts left, refuse what cannot succeed and, unless this is a dry run, set up staging."""
    work = open_workload(job, blueprint)
    with ExitStack() as attempt:
        # A failed attempt gives up its lock at once, so that a retry can take it.
        attempt.push(lambda _kind, error, _traceback: work.close(error))
        _survey(job, work)
        job.push(attempt.pop_all())
    return work


def _survey(job: Job, work: Workload) -> None:
    destination, acts = work.destination, not job.recipe.dry_run
    destination.require_access()
    if acts and (destination.home.exists() or (work.staging is not destination.home and work.staging.exists())):
        work.lock()
    look(job, work)
    plan = work.blueprint.plan
    if not job.recipe.overwrite and not destination.is_own:
        destination.require_replaceable(plan)
    _find_intact(job, work)
    _admit(job, work)
    if not work.is_up_to_date:
        destination.note_changes(work.new_files())
    if acts and not work.is_up_to_date:
        work.lock()
        destination.require_unchanged()
        work.staging.lay_out(plan, work.units, work.finished.values())
        destination.prepare(work.staging, work.new_files())
        job.storage.retain(work.copy_ranges())
        job.progress.begin("download", work.bytes_to_download)
        job.progress.begin("write", sum(unit.size for unit in work.pending()))


def _find_intact(job: Job, work: Workload) -> None:
    plan, advance = work.blueprint.plan, partial(job.advance, "check")
    destination, candidates = work.destination, work.destination.candidates(plan)
    checked = candidates if job.recipe.overwrite else destination.recorded(plan) | candidates
    job.progress.begin("check", sum(file.size for file in checked.values()))
    intact = _passing(job, lambda name: destination.is_intact(name, checked[name], advance), [*checked])
    work.reuse(job, {name: candidates[name] for name in intact if name in candidates})
    work.altered = sorted(checked.keys() - set(intact))
    if work.is_up_to_date:
        return

    claims = work.staging.claimed_entries(work.pending())
    job.progress.begin("check", sum(unit.size for unit in work.units if unit.number in claims))
    finished = _passing(job, lambda number: work.staging.is_intact(claims[number], advance), [*claims])
    work.finished = {number: claims[number] for number in finished}


def _passing(job: Job, test: Callable[[Item], bool], items: list[Item]) -> list[Item]:
    return list(compress(items, map_in_threads(test, items, PARALLEL_UNITS, job.stop)))


def _admit(job: Job, work: Workload) -> None:
    if not work.is_up_to_date:
        if not job.recipe.overwrite:
            work.destination.require_replaceable(work.blueprint.plan, work.altered)
        work.destination.require_free_paths()
        _admit_size(job, work)
    require_allowed(validation.earlier_hazards(work), job.recipe.allow)
    if not validation.standing_report(job, work):
        validation.admit(job, work.blueprint, here=job.runs_models)


def _admit_size(job: Job, work: Workload) -> None:
    storage, sizes = job.storage, work.new_files()
    work.destination.require_fitting(sizes)
    to_write = [*source_ranges(work.pending()), *work.copy_ranges()]
    to_validate = [] if job.recipe.validate == "none" else [*source_ranges(work.blueprint.plan.units)]
    with disk_errors("use", work.staging):
        needs = [*work.staging.room_needed(sizes), *work.destination.room_needed(work.staging, sizes)]
    if storage.is_streaming:  # nothing is kept, so validation downloads again
        work.bytes_to_download = storage.bytes_to_fetch(to_write) + storage.bytes_to_fetch(to_validate)
    else:
        work.bytes_to_download = storage.bytes_to_fetch(to_write + to_validate)
        needs.append((storage.cache_dir, work.bytes_to_download))
    if shortage := _shortage([(path, size) for path, size in needs if size]):
        if not job.recipe.dry_run:
            raise BadInputError(shortage)
        work.destination.notes.append(shortage)  # a job is often tried on another machine than it will run on


def _shortage(needs: list[tuple[Path, int]]) -> str | None:
    by_device: Counter[int] = Counter()
    for path, size in needs:
        with disk_errors("use", path):
            folder = existing_parent(path)
            device, free = folder.stat().st_dev, shutil.disk_usage(folder).free
        by_device[device] += size
        if by_device[device] > free:
            return (
                f"There is too little disk space at {folder}: "
                f"the job needs {human_size(by_device[device])}, and {human_size(free)} is free."
                " A job with --stream and its staging on S3 needs none."
            )
    return None
