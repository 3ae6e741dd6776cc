"""Runs a job's steps in this process, without Prefect."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...storage.threads import results_as_they_come
from ..job import PARALLEL_UNITS, RETRY_DELAYS, Job
from ..plan import planning
from ..plan.units import Unit
from . import execution, validation
from .early_check import EarlyCheck
from .result import Result, preview
from .survey import check_destination, survey
from .workload import Workload

Outcome = TypeVar("Outcome")


def run(job: Job) -> Result:
    with job:
        work = _retrying(job, survey, _retrying(job, planning.plan_job))
        if job.recipe.dry_run:
            return preview(job, work)
        for wave in work.waves():
            _write(job, work, wave)
        return _retrying(job, execution.upload, work, _retrying(job, validation.validate, work))


def _write(job: Job, work: Workload, units: list[Unit]) -> None:
    def write(unit: Unit) -> None:
        _retrying(job, execution.write, work, unit)
        early.catch_up()

    early = EarlyCheck(job, work, units)
    with ThreadPoolExecutor(PARALLEL_UNITS, "ckptflow-unit") as pool, job.stopping_on_error():
        list(results_as_they_come(pool.submit(write, unit) for unit in units))


def preflight(job: Job) -> None:
    """Raise for bad input as the job would, without hashing or writing anything."""
    check_destination(job, _retrying(job, planning.plan_job))


def _retrying(job: Job, step: Callable[..., Outcome], *args: object) -> Outcome:
    return job.storage.retry.repeat(lambda: step(job, *args), RETRY_DELAYS)
