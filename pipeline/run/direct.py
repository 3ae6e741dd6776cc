"""Runs a job's steps in this process, without Prefect."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...storage.threads import results_as_they_come
from ..job import PARALLEL_UNITS, RETRY_DELAYS, Job
from ..plan import planning
from . import execution, validation
from .result import Result, preview
from .survey import check_destination, survey

Outcome = TypeVar("Outcome")


def run(job: Job) -> Result:
    with job:
        work = _retrying(job, survey, _retrying(job, planning.plan_job))
        if job.recipe.dry_run:
            return preview(job, work)
        with ThreadPoolExecutor(PARALLEL_UNITS, "ckptflow-unit") as pool, job.stopping_on_error():
            for wave in work.waves():
                list(results_as_they_come(pool.submit(_retrying, job, execution.write, work, unit) for unit in wave))
        return _retrying(job, execution.upload, work, _retrying(job, validation.validate, work))


def preflight(job: Job) -> None:
    """Raise for bad input as the job would, without hashing or writing anything."""
    check_destination(job, _retrying(job, planning.plan_job))


def _retrying(job: Job, step: Callable[..., Outcome], *args: object) -> Outcome:
    return job.storage.retry.repeat(lambda: step(job, *args), RETRY_DELAYS)
