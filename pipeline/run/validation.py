"""The validate step."""

from collections.abc import Callable
from functools import partial
from typing import get_args

from ...checks import MODEL_LEVELS, Check, Evidence, Report
from ...checks.bytes import bounds, checksums, source_copies, structure, values
from ...checks.bytes.comparison import Comparer
from ...checks.report import TaskCost
from ...errors import BadInputError, BadWeightsError, CheckFailedError, some
from ...families.common.hugging_face import labelled
from ...hazards import Hazard, HazardName, require_allowed
from ...storage import Folder
from ..job import Job, timed
from ..manifest import parts_match
from ..plan.planning import Blueprint
from ..plan.source import Source
from ..plan.units import source_ranges
from .workload import Workload


def admit(job: Job, blueprint: Blueprint, *, here: bool = True) -> None:
    """Refuse a level that cannot run for this model or, if the models will run `here`, on this machine."""
    if job.recipe.validate == "native" and job.recipe.quantize:
        raise BadInputError("--validate native cannot judge a quantised output by its logits. Use --validate logits.")
    if job.recipe.validate in MODEL_LEVELS:
        from . import model_runs  # torch takes seconds to import

        model_runs.admit(job, blueprint, here=here)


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
def validate(job: Job, work: Workload, run_models: Callable[[Job, Workload], Evidence] = run_models) -> Report:
    """Whatever the level, check that the source was consistent and did not change. Then check the output."""
    if report := standing_report(job, work):
        return report
    draft, level = work.blueprint.draft, job.recipe.validate
    checks: list[Check] = []
    warnings = list(work.blueprint.warnings)
    job.storage.crcs.is_collecting = False  # the output's are not the source's
    job.storage.fetch(work.copy_ranges())
    if level != "none" and not job.storage.is_streaming:  # so that whole files can be confirmed
        job.storage.fetch(source_ranges(work.blueprint.plan.units))
    files = work.source_files()
    job.progress.begin("checksum", job.storage.bytes_to_confirm(files))
    unconfirmed = job.storage.confirm(files, partial(job.advance, "checksum"))

    if draft.expected.copies:
        comparer = Comparer(job.storage.read_into, job.memory, lambda _size: job.advance("validate", 0))
        check, drifted = source_copies.check(draft.expected.copies, comparer)
        checks.append(check)
        warnings += drifted
    job.storage.retain(())
    report = Report.of(level, checks, draft.converted.dropped, warnings).accept(work.blueprint.hazards)
    if level != "none":
        _check_source_crc(job, draft.source, report)
        try:
            evidence = _check_output(job, work)
            require_allowed(evidence.hazards, job.recipe.allow)
            report.add(evidence)
            if level in MODEL_LEVELS:
                report.add(run_models(job, work))
        except CheckFailedError as error:
            published = f"An earlier run published it: delete {work.destination} and run the job again."
            raise CheckFailedError(f"{error} {published if work.is_up_to_date else 'Nothing was published.'}") from None
    units = (unit.ranges() for unit in work.units)
    checksums.finish_members(units, job.storage, job.memory, lambda _: job.advance("checksum", 0))
    if unconfirmed:
        names = some(draft.source.folder.path_of(file) for file in unconfirmed)
        report.not_checked.append(_unconfirmed(job, names))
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


def _unconfirmed(job: Job, names: str) -> str:
    if not job.storage.is_streaming:
        return f"Only part of {names} was downloaded, and the Hub has no checksum for a part."
    twice = "" if job.recipe.validate == "none" else " Its tensors were downloaded twice, and both downloads agree."
    return f"{names} was streamed, so it could not be compared with the Hub's checksum.{twice}"


def _check_output(job: Job, work: Workload) -> Evidence:
    draft = work.blueprint.draft
    folder = work.output_folder(job.storage)
    read = structure.read_back(folder, draft.target, draft.expected, decodes=bool(quantiser := draft.quantiser))
    expected, actual = labelled(draft.expected), labelled(read)
    decoded = {name for name, tensor in expected.tensors.items() if quantiser and quantiser.covers(name, tensor)}
    sound = structure.check(expected, actual, decoded)
    draft.target.check(read, work.blueprint.layout)
    pairs = values.pairs_of(expected, actual)
    job.storage.fetch(span for _, *both in pairs for tensor in both for span in tensor.ranges())
    job.progress.begin("validate", sum(pair.expected.nbytes for pair in pairs))
    memory = job.memory if folder.is_local and not job.storage.is_streaming else job.memory // 4  # beside read-ahead
    comparer = Comparer(job.storage.read_into, memory, partial(job.advance, "validate"))
    exact = [pair for pair in pairs if pair.label not in decoded]
    evidence = values.check(expected, exact, comparer, is_filled=job.recipe.fill != "real")
    if quantiser:
        evidence.checks.append(bounds.check([pair for pair in pairs if pair.label in decoded], quantiser, comparer))
    structure.check_headers(work.blueprint.plan.output, folder)
    if quantiser:
        _require_as_written(job, work, folder)
    if wrong := checksums.first_wrong(actual.checksums, job.storage, job.memory, lambda _: job.advance("validate", 0)):
        raise CheckFailedError(f"{wrong.rpartition('/')[2]} fails its own CRC in the output.")
    evidence.checks.insert(0, sound)
    return evidence


def _require_as_written(job: Job, work: Workload, folder: Folder) -> None:
    """Damage to a quantised value may stay within its bound."""
    for name in work.new_files():
        parts = [part for entry in work.finished.values() if name in entry.files for part in entry.files[name].parts]
        file = folder.require(name, "the job wrote it")
        if not parts_match(job.storage, file, parts, lambda _size: job.advance("validate", 0)):
            raise CheckFailedError(f"{name} has changed in the output since it was written.")
