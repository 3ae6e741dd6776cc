"""The steps that move weights: write and upload."""

from functools import partial
from importlib.metadata import version

from ...checks import Report
from ..job import PARALLEL_UNITS, Job, timed
from ..plan.units import Unit
from ..record import Record, RecordedFile, RecordedSource
from .finite import require_finite
from .result import Result, summarise
from .unit_writer import reads_of, write_unit
from .validation import standing_report, with_costs
from .workload import Workload


@timed("write")
def write(job: Job, work: Workload, unit: Unit) -> None:
    """Download the unit's source ranges and write it to staging, unless it is there."""
    if work.is_finished(unit):
        return
    job.advance("write", 0)
    job.storage.fetch(reads_of(unit, job.memory))
    memory, is_checked = job.memory // PARALLEL_UNITS, job.recipe.validate != "none"
    with work.staging.sinks(work.blueprint.plan, unit, memory // 2, is_read_back=is_checked) as open_sink:
        entry = write_unit(
            unit,
            open_sink,
            list(work.finished.values()) if unit.is_last else (),
            read=job.storage.read_into,
            memory=memory // 4 if job.storage.is_streaming else memory,
            advance=partial(job.advance, "write"),
            searches_values=not is_checked,
        )
    work.staging.add_entry(entry)
    work.finished[unit.number] = entry
    work.written.append(unit)


def upload(job: Job, work: Workload, report: Report) -> Result:
    """Publish: the destination changes from its old content to the whole new one."""
    destination = work.destination
    with job.timing("upload"):
        require_finite(job, work, report)
        if not standing_report(job, work):
            work.lock()
            has_begun = destination.is_published or destination.is_publishing
            if (work.is_up_to_date or not job.recipe.overwrite) and not has_begun:
                destination.require_unchanged()
            if work.is_up_to_date:
                destination.write_record(_record(job, work, report))
            else:
                destination.publish(_record(job, work, report), work.staging, work.staged)
    return summarise(job, work, report)


def _record(job: Job, work: Workload, report: Report) -> Record:
    source, adapter, plan = work.blueprint.draft.source, work.blueprint.draft.adapter, work.blueprint.plan
    parts = work.written_parts()
    files = {
        name: work.reused.get(name) or RecordedFile(size=file.size, fingerprint=file.fingerprint, parts=parts[name])
        for name, file in sorted(plan.files.items())
    }
    return Record(
        ckptflow_version=version("ckptflow"),
        fingerprint=plan.fingerprint,
        source=RecordedSource(
            location=source.folder.location, revision=source.folder.revision, format=source.format.name
        ),
        adapter=RecordedSource(location=adapter.location, revision=adapter.revision, format="peft")
        if adapter
        else None,
        inputs=work.inputs,
        recipe=job.recipe.model_dump(mode="json"),
        format=work.blueprint.draft.target.name,
        files=files,
        report=with_costs(job, work, report),
    )
