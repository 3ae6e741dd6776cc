"""Hands jobs to the workers, and follows them from a terminal."""

import os
import time
from typing import Any, cast, get_args
from uuid import UUID, uuid4

from prefect import Task
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, TaskRunResult
from prefect.context import TaskRunContext
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Pending
from prefect.utilities.urls import url_for

from ...errors import LeftRunning, StoppedError
from ...pipeline.job import Phase, Progress
from ...pipeline.recipe import Recipe
from ...pipeline.recipe.locations import absolute, run_name
from ...pipeline.run.result import Result
from ...storage.retries import Retrier
from .artifacts import read_result
from .connection import explaining
from .runs import CONVERT, WORKER_LABEL, Notes, deployment, failure_of, find_runs, has_worker

SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 12.0
OUTAGE_DELAYS = (5.0,) * 5  # the client itself tries for a minute before each


def submit(client: SyncPrefectClient, recipe: Recipe, **options: Any) -> FlowRun:
    """Options that are at their defaults are left out, so that workers of an earlier release take what they can."""
    recipe = absolute(recipe, os.getcwd())
    options.setdefault("idempotency_key", str(uuid4()))  # the client sends again if the answer is lost
    options.setdefault("name", run_name(recipe))
    parameters = {"recipe": recipe.model_dump(mode="json", exclude_defaults=True)}
    return client.create_flow_run_from_deployment(deployment(client, CONVERT).id, parameters=parameters, **options)


def stand_in(client: SyncPrefectClient, parent: UUID, name: str, after: UUID | None = None) -> UUID:
    """The task run by which Prefect knows a run as the child of another. The graph joins it to the task `after`."""
    inputs: dict[str, Any] = {"after": [TaskRunResult(id=after)] if after else []}
    task = Task(lambda: None, name=name)
    return client.create_task_run(task, parent, str(uuid4()), name=name, state=Pending(), task_inputs=inputs).id


def as_child(client: SyncPrefectClient) -> dict[str, UUID]:
    """The options of `submit` within a flow, unless that flow's run is on another server."""
    if not flow_run.id or not any(find_runs(client, id={"any_": [flow_run.id]})):
        return {}
    within = TaskRunContext.get()
    return {
        "parent_task_run_id": stand_in(client, UUID(flow_run.id), "convert", within.task_run.id if within else None)
    }


def follow(client: SyncPrefectClient, run: FlowRun, progress: Progress) -> Result:
    """Returns when the job has ended for good, which a crash is not: recovery retries it or fails it."""
    progress.say(f"Following {run.name}: {url_for(run) or run.id}")
    if not has_worker(client, "cpu"):
        progress.say("No CPU worker is online, so the job waits. Start one with ckptflow worker cpu.")
    view, began = _View(progress), time.monotonic()
    try:
        while not view.has_ended(run := _read(client, run)):
            pause = max(SHORTEST_PAUSE, (time.monotonic() - began) / 4)  # a long job is asked after seldom
            time.sleep(min(pause, Notes.of(run).heartbeat or LONGEST_PAUSE))
    except KeyboardInterrupt:
        later = f"ckptflow jobs {str(run.id)[:8]} shows it, and the UI can cancel it."
        raise LeftRunning(f"The job goes on without this terminal. {later}") from None
    if failure := failure_of(run):
        raise failure
    return read_result(client, run, Result)


def _read(client: SyncPrefectClient, run: FlowRun) -> FlowRun:
    def read() -> FlowRun:
        with explaining(client, "The job goes on without this terminal."):
            try:
                return client.read_flow_run(run.id)
            except ObjectNotFound:
                raise StoppedError(f"The run {run.name} was deleted.") from None

    return Retrier().repeat(read, OUTAGE_DELAYS)


class _View:
    """Plays a run's notes to the terminal."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._state: str | None = None
        self._notes = Notes()

    def has_ended(self, run: FlowRun) -> bool:
        if not (state := run.state):
            return False
        if state.name != self._state and state.is_running():
            self._progress.say(f"Running on {run.labels.get(WORKER_LABEL, 'a worker')}.")
        elif state.name != self._state and state.is_crashed():
            self._progress.say(f"Crashed: {state.message}")
        self._state = state.name
        if state.is_running() or state.is_completed():
            self._play(Notes.of(run))
        return state.is_final() and not state.is_crashed()

    def _play(self, notes: Notes) -> None:
        last, self._notes = self._notes, notes
        if notes.message and notes.message != last.message:
            self._progress.say(notes.message)
        if last.phase not in ("", notes.phase):
            self._progress.advance(cast(Phase, last.phase), last.total - last.done)
        if notes.phase in get_args(Phase):
            phase, continues = (
                cast(Phase, notes.phase),
                all(getattr(last, name) == getattr(notes, name) for name in ("phase", "pid", "total")),
            )
            if not continues:
                self._progress.begin(phase, notes.total)
            self._progress.advance(phase, notes.done - last.done if continues else notes.done)
