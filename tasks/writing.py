"""Writes a job's units as tasks: all in this run, or shared out among the workers of the CPU pool."""

from collections.abc import Iterable
from concurrent.futures import Future
from itertools import groupby
from typing import Any

from prefect.futures import PrefectFuture, wait

from ..pipeline.job import Job
from ..pipeline.plan.units import Unit
from ..pipeline.run import sharing
from ..pipeline.run.workload import Workload
from ..storage.threads import results_as_they_come
from . import steps
from .child_runs import Crew, Helper
from .client.runs import WRITE_SHARE, Notes, failure_of
from .support import Handle

Writes = list[PrefectFuture[Any]]


def write_units(job: Job, work: Handle[Workload], units: Iterable[Unit], after: Writes | None = None) -> Writes:
    futures: Writes = []
    try:
        with job.stopping_on_error():
            for unit in units:
                futures.append(steps.write.submit(job, work, unit.number, wait_for=after or [], return_state=False))
            for future in results_as_they_come(map(_once_ended, futures)):
                future.result()
    finally:
        wait(futures)  # no thread may still be writing when the job gives up its lock
    return futures


def _once_ended(future: PrefectFuture[Any]) -> Future[PrefectFuture[Any]]:
    ended: Future[PrefectFuture[Any]] = Future()
    future.add_done_callback(ended.set_result)
    return ended


def write_all(job: Job, work: Handle[Workload], crew: Crew | None) -> Writes:
    first, *later = work.value.waves()
    futures = _FanOut(crew, work).write(first) if crew and job.recipe.workers > 1 else write_units(job, work, first)
    for wave in later:
        futures += write_units(job, work, wave, list(futures))
    return futures


def divide(units: list[Unit], workers: int) -> list[list[Unit]]:
    """At most `workers` runs of neighbouring units, so that each worker downloads a part of the source of its own."""
    shares = groupby(enumerate(units), lambda item: item[0] * min(workers, len(units)) // len(units))
    return [[unit for _, unit in share] for _, share in shares]


class _FanOut:
    """The job's own run is the first of the workers, and takes over what no other worker finishes.

    So a pool that is full of jobs, each waiting for its helpers, cannot deadlock.
    """

    def __init__(self, crew: Crew, work: Handle[Workload]) -> None:
        self._crew, self._work, self._job = crew, work, crew.attempt.job
        self._shares: list[tuple[Helper, list[Unit]]] = []
        self._shown = 0

    def write(self, units: list[Unit]) -> Writes:
        others = divide(self._unfinished(units), self._job.recipe.workers)[1:]
        self._shares = [
            (self._crew.start(WRITE_SHARE, f"share-{number}", units=[unit.number for unit in share]), share)
            for number, share in enumerate(others, 2)
        ]
        self._crew.attempt.watchers.append(self._show_progress)
        given = {unit.number for share in others for unit in share}
        futures = write_units(self._job, self._work, [unit for unit in units if unit.number not in given])
        outstanding = {helper.name: (helper, share) for helper, share in self._shares}
        while outstanding:
            self._crew.wait(lambda: any(self._is_due(helper) for helper, _ in outstanding.values()))
            for name in [name for name, (helper, _) in outstanding.items() if self._is_due(helper)]:
                futures += self._finish(*outstanding.pop(name))
        self._crew.attempt.watchers.remove(self._show_progress)
        self._show_progress()
        return futures

    def _is_due(self, helper: Helper) -> bool:
        return helper.state.is_final() or helper.seconds_waiting > self._crew.policy.share_wait

    def _finish(self, helper: Helper, share: list[Unit]) -> Writes:
        why = str(failure_of(helper.run) or "Its units are not in staging.")
        if not helper.state.is_final():
            why = f"No worker was free for {self._crew.policy.share_wait:g} s."
            self._crew.dismiss(helper)
        if refusal := helper.refusal:
            raise refusal
        sharing.collect(self._job, self._work.value)
        if left := self._unfinished(share):
            self._job.progress.say(f"{helper.name} left {len(left)} of {len(share)} units to this worker. {why}")
        else:
            self._job.progress.say(f"{helper.worker} wrote {helper.name}: {len(share)} units.")
        return write_units(self._job, self._work, left)

    def _unfinished(self, units: list[Unit]) -> list[Unit]:
        return [unit for unit in units if not self._work.value.is_finished(unit)]

    def _show_progress(self) -> None:
        written = max(self._shown, sum(Notes.of(helper.run).done for helper, _ in self._shares))
        self._job.progress.advance("write", written - self._shown)
        self._shown = written
