"""The validate step."""

from collections.abc import Callable, Collection
from functools import partial
from typing import get_args

from ...checks import MODEL_LEVELS, Check, Evidence, Report
from ...checks.bytes import checksums, source_copies
from ...checks.bytes.comparison import Comparer
from ...checks.report import TaskCost
from ...errors import BadInputError, BadWeightsError, CheckFailedError, some
from ...hazards import Hazard, HazardName, require_allowed
from ...storage import File
from ..job import Job, timed
from ..plan.planning import Blueprint
from ..plan.source import Source
from .output_check import OutputCheck
from .workload import Workload

CheckRunner = Callable[[OutputCheck], None]
ModelRunner = Callable[[Job, Workload], Evidence]


def admit(job: Job, blueprint: Blueprint, *, here: bool = True) -> None:
    """Refuse a level that cannot run for this model or, if the models will run `here`, on this machine."""
    if job.recipe.validate == "native" and job.recipe.quantize:
        raise BadInputError("--validate native cannot judge a quantised output by its logits. Use --validate logits.")
    if job.recipe.validate in MODEL_LEVELS:
        from . import model_runs  # torch takes seconds to import

        model_runs.admit(job, blueprint, here=here)


def run_checks(check: OutputCheck) -> None:
    check.run(check.units)


def run_models(job: Job, work: Workload) -> Evidence:
    """The part of `logits` and `native` that runs models, for an output that has passed `bytes`."""
    from . import model_runs

    return model_runs.run(job, work)


def with_costs(job: Job, work: Workload, report: Report) -> Report:
    """The report, with the time and bytes of this run's tasks so far."""
    output = work.blueprint.plan.size
    is_checked = job.recipe.validate != "none" and not standing_report(job, work)
    moved = {
        "download": job.bytes_downloaded,
        "write": sum(unit.size for unit in work.written),
        "validate": output if is_checked else 0,
        "upload": 0 if work.is_up_to_date else output,
    }
    tasks = [
        TaskCost(name=name, seconds=round(took, 3), bytes=moved.get(name, 0)) for name, took in job.seconds.items()
    ]
    return report.model_copy(update={"tasks": tasks})


def standing_report(job: Job, work: Workload) -> Report | None:
    """The published report, if it is about these very files and goes as far as the recipe asks.

    The first release looked for no hazards, so its reports do not stand.
    """
    record = work.destination.record
    if not (record and work.is_up_to_date and record.inputs is not None and record.report.covers(job.recipe.validate)):
        return None
    return record.report if all(hazard.name in record.report.allowed for hazard in work.blueprint.hazards) else None


def earlier_hazards(work: Workload) -> list[Hazard]:
    """Those that were allowed when these very files were published. A rerun may not look far enough to meet them."""
    record = work.destination.record
    if not (record and work.destination.holds(work.blueprint.plan)):
        return []
    names = [name for name in get_args(HazardName) if name in record.report.allowed]
    return [
        Hazard(name, text.removeprefix(start))
        for name in names
        for text in record.report.warnings
        if text.startswith(start := f"Allowed as {name}: ")
    ]


@timed("validate")
def validate(
    job: Job, work: Workload, run_models: ModelRunner = run_models, run_checks: CheckRunner = run_checks
) -> Report:
    """Whatever the level, check that the source was consistent and did not change. Then check the output."""
    if report := standing_report(job, work):
        return report
    draft, level = work.blueprint.draft, job.recipe.validate
    checks: list[Check] = []
    warnings = list(work.blueprint.warnings)
    job.storage.crcs.is_collecting = False  # the output's are not the source's
    job.storage.fetch(work.copy_ranges())
    files = work.source_files()
    job.progress.begin("checksum", job.storage.bytes_to_confirm(files))
    unconfirmed = job.storage.confirm(files, partial(job.advance, "checksum"))

    if draft.expected.copies:
        comparer = Comparer(job.storage.read_into, job.memory, lambda _size: job.advance("validate", 0))
        agreed, drifted = source_copies.check(draft.expected.copies, comparer)
        checks.append(agreed)
        warnings += drifted
    job.storage.retain(())
    report = Report.of(level, checks, draft.converted.dropped, warnings).accept(work.blueprint.hazards)
    if level == "none" and draft.expected.run:
        report.not_checked.append("Only the first and last values of each master weight were held against its weight.")
    if level == "none":
        report.not_checked += _unconfirmed(job, work, unconfirmed)
    else:
        _check_source_crc(job, draft.source, report)
        try:
            evidence = _check_output(job, work, unconfirmed, run_checks)
            require_allowed(evidence.hazards, job.recipe.allow)
            report.add(evidence)
            if level in MODEL_LEVELS:
                report.add(run_models(job, work))
        except CheckFailedError as error:
            published = f"An earlier run published it: delete {work.destination} and run the job again."
            raise CheckFailedError(f"{error} {published if work.is_up_to_date else 'Nothing was published.'}") from None
    units = (unit.ranges() for unit in work.units)
    checksums.finish_members(units, job.storage, job.memory, lambda _: job.advance("checksum", 0))
    return report.accept([hazard for hazard in earlier_hazards(work) if hazard.name not in report.allowed])


def _check_source_crc(job: Job, source: Source, report: Report) -> None:
    if not (stated := source.checkpoint.checksums) or job.recipe.fill != "real":
        return
    if job.recipe.layers is not None and not source.folder.is_local:
        report.not_checked.append("The source's CRC covers its whole file, of which only a part was downloaded.")
        return
    job.progress.begin("checksum", sum(item.content.size for item in stated))
    if wrong := checksums.first_wrong(stated, job.storage, job.memory, partial(job.advance, "checksum")):
        job.storage.distrust(source.folder.location)
        raise BadWeightsError(f"{wrong} is damaged: it fails its own CRC. Download or copy it again.")
    report.checks.append(Check(name="crc", detail="the source has the CRC that it states"))


def _unconfirmed(job: Job, work: Workload, files: Collection[File]) -> list[str]:
    if not files:
        return []
    names = some(work.blueprint.draft.source.folder.path_of(file) for file in sorted(files))
    if not job.storage.is_streaming:
        by_each = " by any one worker" if job.recipe.workers > 1 else ""
        return [f"Only part of {names} was downloaded{by_each}, and the Hub has no checksum for a part."]
    twice = "" if job.recipe.validate == "none" else " Its tensors were downloaded twice, and both downloads agree."
    return [f"{names} was streamed, so it could not be compared with the Hub's checksum.{twice}"]


def _open_check(job: Job, work: Workload) -> OutputCheck:
    check = OutputCheck(job, work, work.output_folder(job.storage), job.memory, partial(job.advance, "validate"))
    check.collect()
    return check


def _check_output(job: Job, work: Workload, unconfirmed: Collection[File], run_checks: CheckRunner) -> Evidence:
    """Other workers may have confirmed the source files that are `unconfirmed` here."""
    check = _open_check(job, work)
    job.progress.begin("validate", sum(unit.size for unit in check.units))
    job.advance("validate", sum(unit.size for unit in check.units if unit.number in check.receipts))
    run_checks(check)
    evidence = check.evidence()
    evidence.not_checked += _unconfirmed(job, work, check.unconfirmed(unconfirmed))
    return evidence


@timed("validate")
def check_share(job: Job, work: Workload, numbers: Collection[int]) -> None:
    """Some units of the bytes check, for the job of another worker."""
    check = _open_check(job, work)
    share = [unit for unit in check.pending() if unit.number in numbers]
    job.progress.begin("validate", sum(unit.size for unit in share))
    check.run(share)
