"""The steps that move weights: write, validate and upload."""

from functools import partial
from importlib.metadata import version

from ..checks import Check, Report, source_copies, structure, values
from ..checks.comparison import Comparer
from ..errors import CheckFailedError, some
from ..storage import Folder
from .job import PARALLEL_UNITS, Job
from .manifest import Part
from .plan import Unit, source_ranges
from .record import Record, RecordedFile, RecordedSource
from .result import Result, summarise
from .unit_writer import write_unit
from .workload import Workload, require_unchanged


def write(job: Job, work: Workload, unit: Unit) -> None:
    """Download the unit's source ranges and write it to staging, unless it is there."""
    if work.is_finished(unit):
        return
    job.advance("write", 0)
    job.storage.fetch(unit.ranges())
    entry = write_unit(
        unit,
        work.staging.files,
        list(work.finished.values()) if unit.is_last else (),
        read=job.storage.read_into,
        memory=job.memory // PARALLEL_UNITS,
        race=work.race,
        advance=partial(job.advance, "write"),
    )
    work.staging.add_entry(entry)
    work.finished[unit.number] = entry
    work.written.append(unit)


def standing_report(job: Job, work: Workload) -> Report | None:
    """The published report, if it is about these very files and goes as far as the recipe asks."""
    record = work.destination.record
    return record.report if record and work.is_up_to_date and record.report.covers(job.recipe.validate) else None


def validate(job: Job, work: Workload) -> Report:
    """Whatever the level, check that the source was consistent and did not change. Then check the output."""
    if report := standing_report(job, work):
        return report
    draft, level = work.blueprint.draft, job.recipe.validate
    checks: list[Check] = []
    warnings = list(work.blueprint.warnings)
    job.storage.fetch(work.copy_ranges())
    if level != "none":
        job.storage.fetch(source_ranges(work.blueprint.plan.units))
    files = work.source_files()
    job.progress.begin("checksum", job.storage.bytes_to_confirm(files))
    unconfirmed = job.storage.confirm(files, partial(job.advance, "checksum"))

    if draft.expected.copies:
        comparer = Comparer(job.storage.read_into, job.memory, lambda _size: job.advance("validate", 0))
        check, drifted = source_copies.check(draft.expected.copies, comparer)
        checks.append(check)
        warnings += drifted
    if level != "none":
        try:
            checks += _check_output(job, work)
        except CheckFailedError as error:
            published = f"An earlier run published it: delete {work.destination.path} and run the job again."
            raise CheckFailedError(f"{error} {published if work.is_up_to_date else 'Nothing was published.'}") from None
    report = Report.of(level, checks, draft.converted.dropped, warnings)
    if unconfirmed:
        names = some(draft.source.folder.path_of(file) for file in unconfirmed)
        report.not_checked.append(f"Only part of {names} was downloaded, and the Hub has no checksum for a part.")
    return report


def upload(job: Job, work: Workload, report: Report) -> Result:
    """Publish: the destination changes in one step, from its old content to the whole new one."""
    if not standing_report(job, work):
        work.staging.lock()
        if (work.is_up_to_date or not job.recipe.overwrite) and not work.staging.is_published:
            require_unchanged(work)
        if work.is_up_to_date:
            work.staging.write_record(_record(job, work, report), work.destination.path)
        else:
            work.staging.publish(_record(job, work, report))
    return summarise(job, work, report)


def _check_output(job: Job, work: Workload) -> list[Check]:
    draft = work.blueprint.draft
    folder = Folder(job.storage, str(work.destination.path if work.is_up_to_date else work.staging.files))
    actual = structure.read_back(folder, draft.target, draft.expected)
    sound = structure.check(draft.expected, actual, work.blueprint.plan.output, folder)
    pairs = values.pairs_of(draft.expected, actual)
    job.progress.begin("validate", sum(pair.expected.nbytes for pair in pairs))
    return [sound, values.check(pairs, Comparer(job.storage.read_into, job.memory, partial(job.advance, "validate")))]


def _record(job: Job, work: Workload, report: Report) -> Record:
    source, plan = work.blueprint.draft.source, work.blueprint.plan
    parts: dict[str, list[Part]] = {name: [] for name in plan.files}
    for entry in work.finished.values():
        for name, written in entry.files.items():
            parts[name] += written.parts
    files = {
        name: work.reused.get(name)
        or RecordedFile(size=file.size, fingerprint=file.fingerprint, parts=sorted(parts[name], key=lambda p: p.offset))
        for name, file in sorted(plan.files.items())
    }
    return Record(
        ckptflow_version=version("ckptflow"),
        fingerprint=plan.fingerprint,
        source=RecordedSource(
            location=source.folder.location, revision=source.folder.revision, format=source.format.name
        ),
        recipe=job.recipe.model_dump(mode="json"),
        format=work.blueprint.draft.target.name,
        files=files,
        report=report,
    )
