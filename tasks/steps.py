"""One task per step. A task that finds nothing to do ends in the state Cached."""

from prefect.states import State

from ..checks import Report
from ..pipeline import execution, planning, validation
from ..pipeline.job import Job
from ..pipeline.planning import Draft
from ..pipeline.result import Result
from ..pipeline.workload import Workload, survey
from .support import Handle, finished, step


@step("download")
def download(job: Job) -> State[Handle[Draft]]:
    draft = planning.download(job)
    return finished(draft, cached=not draft.source.folder.is_local and not job.bytes_downloaded)


@step("truncate")
def truncate(job: Job, draft: Handle[Draft]) -> State[Handle[Draft]]:
    truncated = planning.truncate(job, draft.value)
    return finished(truncated, cached=truncated is draft.value)


@step("convert")
def convert(job: Job, draft: Handle[Draft]) -> State[Handle[Draft]]:
    converted = planning.convert(job, draft.value)
    return finished(converted, cached=converted is draft.value)


@step("reshard")
def reshard(job: Job, draft: Handle[Draft]) -> State[Handle[Workload]]:
    work = survey(job, planning.reshard(job, draft.value))
    return finished(work, cached=work.is_up_to_date)


@step("write", run_name="write-{number}")
def write(job: Job, work: Handle[Workload], number: int) -> State[Handle[None]]:
    unit = work.value.units[number - 1]
    cached = work.value.is_finished(unit)
    execution.write(job, work.value, unit)
    return finished(None, cached=cached)


@step("validate")
def validate(job: Job, work: Handle[Workload]) -> State[Handle[Report]]:
    cached = validation.standing_report(job, work.value) is not None
    return finished(validation.validate(job, work.value), cached=cached)


@step("upload")
def upload(job: Job, work: Handle[Workload], report: Handle[Report]) -> State[Handle[Result]]:
    cached = validation.standing_report(job, work.value) is not None
    return finished(execution.upload(job, work.value, report.value), cached=cached)
