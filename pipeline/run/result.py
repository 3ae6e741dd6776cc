"""What a job returns, which is also what `--json` prints."""

import time

from pydantic import BaseModel

from ...checks import Report
from ...errors import some
from ...formats import load_line
from ...transforms.precision import main_dtype
from ...transforms.select.layers import stated_layer_count
from ..job import Job
from .validation import earlier_hazards, with_costs
from .workload import Workload

MOST_NAMED = 200


class Result(BaseModel):
    """Files and bytes leave out `ckptflow.json`. A file counts as reused when none of it was written again.

    Where a framework cannot read the destination, `how_to_fetch` makes the copy that `how_to_load` names.
    `how_to_load_briefly` takes the flags from their file in the output. `record` is where `ckptflow.json` is.
    """

    source: str
    revision: str | None
    destination: str
    format: str
    layers: int | None
    parameters: int
    dtype: str
    tp: int
    pp: int
    ep: int
    etp: int | None = None
    files: dict[str, int]
    removed: list[str] = []
    replaced: list[str] = []
    dry_run: bool
    up_to_date: bool
    bytes_to_download: int
    bytes_to_write: int
    bytes_downloaded: int
    bytes_written: int
    bytes_reused: int
    files_written: int
    files_reused: int
    seconds: float
    how_to_fetch: str | None = None
    how_to_load: str
    how_to_load_briefly: str | None = None
    record: str | None = None
    serving: str | None = None
    report: Report


def summarise(job: Job, work: Workload, report: Report) -> Result:
    draft, plan, layout = work.blueprint.draft, work.blueprint.plan, work.blueprint.layout
    touched = {name for unit in work.written + work.pending() for name in unit.sizes}
    to_write = sum(unit.size for unit in work.written + work.pending())
    notes = [*work.destination.notes, *_changes(job, work)]  # about this run, so they are not in the stored report
    dropped = Report.of("none", [], draft.converted.dropped, []).dropped  # a report from the Hub names no files
    report = report.model_copy(update={"warnings": [*report.warnings, *notes], "dropped": dropped})
    report = with_costs(job, work, report)
    tensors = draft.converted.tensors.values()
    place, is_file = str(work.destination), bool(work.destination.file_name)
    loading = load_line.filled(plan.output.how_to_load, place, plan.fingerprint, is_file=is_file)
    record = f"{place.rpartition('/')[0] if is_file else place}/{work.destination.record_name}"
    return Result(
        source=draft.source.folder.location,
        revision=draft.source.folder.revision,
        destination=place,
        format=draft.target.name,
        layers=stated_layer_count(draft.converted.config),
        parameters=sum(tensor.count for tensor in tensors),
        dtype=str(draft.quantiser.dtype or draft.quantiser.name if draft.quantiser else main_dtype(tensors)),
        tp=layout.tp,
        pp=layout.pp,
        ep=layout.ep,
        etp=layout.etp,
        files={name: file.size for name, file in sorted(plan.files.items())},
        removed=sorted(work.destination.removed),
        replaced=sorted(work.destination.replaced),
        dry_run=job.recipe.dry_run,
        up_to_date=work.is_up_to_date,
        bytes_to_download=work.bytes_to_download,
        bytes_to_write=to_write,
        bytes_downloaded=job.bytes_downloaded,
        bytes_written=sum(unit.size for unit in work.written),
        bytes_reused=plan.size - to_write,
        files_written=0 if job.recipe.dry_run else len(touched),
        files_reused=len(plan.files) - len(touched),
        seconds=round(time.monotonic() - job.started, 3),
        how_to_fetch=loading.fetch,
        how_to_load=loading.line,
        how_to_load_briefly=loading.short,
        record=None if job.recipe.dry_run else record,
        serving=plan.output.serving,
        report=report,
    )


def _changes(job: Job, work: Workload) -> list[str]:
    removed, replaced = ("Would remove", "Would replace") if job.recipe.dry_run else ("Removed", "Replaced")
    changes = {
        "Changed since they were published, and so written again": work.altered,
        f"{removed} at the destination": work.destination.removed,
        f"{replaced} at the destination": work.destination.replaced,
        "These were added at the destination, and may change what loads": work.is_up_to_date
        and work.destination.doomed(),
    }
    return [f"{what}: {some(sorted(names), MOST_NAMED)}." for what, names in changes.items() if names]


def preview(job: Job, work: Workload) -> Result:
    """The result of a dry run."""
    blueprint = work.blueprint
    report = Report.of("none", [], blueprint.draft.converted.dropped, blueprint.warnings)
    return summarise(job, work, report.accept([*blueprint.hazards, *earlier_hazards(work)]))
