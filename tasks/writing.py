"""Writes a job's units as tasks: all in this run, or shared out among the workers of the CPU pool."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from prefect.futures import PrefectFuture, wait

from ..pipeline.job import Job
from ..pipeline.plan.units import Unit
from ..pipeline.run import sharing
from ..pipeline.run.early_check import EarlyCheck
from ..pipeline.run.workload import Workload
from ..storage.threads import results_as_they_come
from . import steps
from .child_runs import Crew
from .client.runs import WRITE_SHARE
from .shares import Chore, share_out
from .support import Handle

Writes = list[PrefectFuture[Any]]


def write_units(job: Job, work: Handle[Workload], units: list[Unit], after: Writes | None = None) -> Writes:
    futures, early = Writes(), EarlyCheck(job, work.value, units)
    try:
        with job.stopping_on_error():
            for unit in units:
                futures.append(
                    steps.write.submit(job, work, unit.number, early, wait_for=after or [], return_state=False)
                )
            for future in results_as_they_come(map(_once_ended, futures)):
                future.result()
    finally:
        wait(futures)  # no thread may still be writing when the job gives up its lock
    early.finish()
    return futures


def _once_ended(future: PrefectFuture[Any]) -> Future[PrefectFuture[Any]]:
    ended: Future[PrefectFuture[Any]] = Future()
    future.add_done_callback(ended.set_result)
    return ended


def write_all(job: Job, work: Handle[Workload], crew: Crew | None) -> Writes:
    first, *later = work.value.waves()
    futures = _write_shared(crew, work, first) if crew and job.recipe.workers > 1 else write_units(job, work, first)
    for wave in later:
        futures += write_units(job, work, wave, list(futures))
    return futures


def _write_shared(crew: Crew, work: Handle[Workload], units: list[Unit]) -> Writes:
    job, futures = crew.attempt.job, Writes()

    def unfinished(own: list[Unit]) -> list[Unit]:
        return [unit for unit in own if not work.value.is_finished(unit)]

    def write(own: list[Unit]) -> None:
        futures.extend(write_units(job, work, own))

    collect = partial(sharing.collect, job, work.value)
    share_out(crew, Chore(WRITE_SHARE, "share", "write", "wrote", write, collect, unfinished), units)
    return futures
