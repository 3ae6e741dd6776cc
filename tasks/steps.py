"""One task per step. A task that finds nothing to do ends in the state Cached."""

import time
from itertools import count

from prefect.states import State

from ..checks import Evidence, Report
from ..errors import DestinationBusyError
from ..pipeline.job import Job
from ..pipeline.plan import planning
from ..pipeline.plan.transforms import Draft
from ..pipeline.run import execution, sharing, validation
from ..pipeline.run.early_check import EarlyCheck
from ..pipeline.run.result import Result
from ..pipeline.run.survey import survey
from ..pipeline.run.workload import Workload
from ..storage.retries import Retrier
from .support import Handle, finished, step

LOCK_POLL_SECONDS = 3


@step("download")
def download(job: Job) -> State[Handle[Draft]]:
    draft = planning.download(job)
    return finished(draft, cached=not draft.source.folder.is_local and not job.bytes_downloaded)


@step("merge")
def merge(job: Job, draft: Handle[Draft]) -> State[Handle[Draft]]:
    return finished(planning.merge(job, draft.value), cached=False)


@step("truncate")
def truncate(job: Job, draft: Handle[Draft]) -> State[Handle[Draft]]:
    truncated = planning.truncate(job, draft.value)
    return finished(truncated, cached=truncated is draft.value)


@step("convert")
def convert(job: Job, draft: Handle[Draft]) -> State[Handle[Draft]]:
    converted = planning.convert(job, draft.value)
    return finished(converted, cached=converted is draft.value)


@step("reshard")
def reshard(job: Job, draft: Handle[Draft], patience: float = 0) -> State[Handle[Workload]]:
    """`patience` is how long to wait for the destination's lock, which an earlier attempt may still hold."""
    blueprint, deadline = planning.reshard(job, draft.value), time.monotonic() + patience
    for tries in count():
        try:
            work = survey(job, blueprint)
            break
        except DestinationBusyError as error:
            if time.monotonic() >= deadline:
                raise
            if not tries:
                job.progress.say(f"Waiting for the lock. {error}")
            Retrier(job.stop).sleep(LOCK_POLL_SECONDS)
    return finished(work, cached=work.is_up_to_date)


@step("write", run_name="write-{number}")
def write(job: Job, work: Handle[Workload], number: int, early: EarlyCheck) -> State[Handle[None]]:
    unit = work.value.units[number - 1]
    cached = work.value.is_finished(unit)
    execution.write(job, work.value, unit)
    early.catch_up()
    return finished(None, cached=cached)


@step("validate")
def validate(
    job: Job, work: Handle[Workload], run_models: validation.ModelRunner, run_checks: validation.CheckRunner
) -> State[Handle[Report]]:
    cached = validation.standing_report(job, work.value) is not None
    return finished(validation.validate(job, work.value, run_models, run_checks), cached=cached)


@step("check")
def check(job: Job, work: Handle[Workload], numbers: list[int]) -> State[Handle[None]]:
    validation.check_share(job, work.value, set(numbers))
    return finished(None, cached=False)


@step("upload")
def upload(job: Job, work: Handle[Workload], report: Handle[Report]) -> State[Handle[Result]]:
    cached = validation.standing_report(job, work.value) is not None
    return finished(execution.upload(job, work.value, report.value), cached=cached)


@step("join")
def join(job: Job, ticket: sharing.Ticket) -> State[Handle[Workload]]:
    return finished(sharing.join(job, ticket), cached=False)


@step("run-models")
def run_models(job: Job, work: Handle[Workload]) -> State[Handle[Evidence]]:
    return finished(validation.run_models(job, work.value), cached=False)
