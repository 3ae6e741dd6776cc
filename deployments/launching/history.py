"""Earlier runs of the convert flow: listing them, and running them again."""

import logging
import os
import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import LogFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import SetStateStatus
from prefect.client.schemas.sorting import LogSort
from prefect.states import AwaitingRetry
from pydantic import BaseModel, ValidationError

from ...errors import BadInputError, some
from ...pipeline.recipe import Recipe
from ...pipeline.recipe.locations import FIELDS, absolute, absolute_location, comparable, run_name
from ...pipeline.recipe.templates import require_true_name, with_options
from ...pipeline.run.result import Result
from ...tasks.client.artifacts import read_result
from ...tasks.client.runs import LABEL_PREFIX, PAGE, WORKER_LABEL, Notes, failure_of, find_runs, recipe_fields
from ...tasks.client.server import embedded
from ..watches import name_on

LOST = "Lost"
FAILED_STATES = ("Failed", "Crashed", LOST)
SHORTEST_ID = 4
TASK_WENT_WELL = ("Finished in state Completed", "Finished in state Cached")
PINNED = {"source", "lora", "base", "checkpoint_name"}  # an attempt has noted what these meant


class ListedRun(BaseModel):
    """One line of `ckptflow jobs`. `progress` is the percentage of the `phase` that is done."""

    id: UUID
    name: str
    state: str
    source: str
    destination: str
    created: datetime | None
    attempts: int
    worker: str | None
    phase: str | None
    progress: float | None
    cause: str | None
    warnings: list[str]
    watch: str | None

    @classmethod
    def of(cls, run: FlowRun) -> "ListedRun":
        notes, recipe, state = Notes.of(run), recipe_fields(run), state_of(run)
        failure = f"Its process on {notes.host} is gone." if state == LOST else failure_of(run)
        finished = bool(run.state and run.state.is_completed())
        return cls(
            id=run.id,
            name=run.name,
            state=state,
            source=str(recipe["source"]),
            destination=str(recipe["destination"]),
            created=run.created,
            attempts=run.run_count,
            worker=str(run.labels.get(WORKER_LABEL, notes.host)) or None,
            phase=None if finished else notes.phase or None,
            progress=100 if finished else round(100 * notes.done / notes.total, 1) if notes.total else None,
            cause=str(failure) if failure else None,
            warnings=notes.warnings.splitlines() if finished else [],
            watch=name_on(run),
        )


class LogEntry(BaseModel):
    time: datetime
    level: str
    message: str


class WholeRun(ListedRun):
    """`changed` is when it came into its state."""

    changed: datetime | None
    recipe: dict[str, Any]
    result: Result | None
    log: list[LogEntry]


def whole(client: SyncPrefectClient, run: FlowRun, log_entries: int) -> WholeRun:
    """With the end of its log."""
    result = None
    if run.state and run.state.is_completed():
        with suppress(BadInputError):  # earlier releases kept it only for deployed runs
            result = read_result(client, run, Result)
    log = [*islice(_log_backwards(client, run), log_entries)]
    listed, changed = ListedRun.of(run), run.state.timestamp if run.state else None
    for entry in log:
        if listed.cause and run.state and entry.message == run.state.message:  # which is in the form's words
            entry.message = listed.cause
    return WholeRun(**dict(listed), changed=changed, recipe=recipe_fields(run), result=result, log=log[::-1])


def _log_backwards(client: SyncPrefectClient, run: FlowRun) -> Iterator[LogEntry]:
    """Without Prefect's line for each task that went well, which does not even name it."""
    own, offset = LogFilter.model_validate({"flow_run_id": {"any_": [run.id]}}), 0
    while page := client.read_logs(own, limit=PAGE, offset=offset, sort=LogSort.TIMESTAMP_DESC):
        offset += len(page)
        for entry in page:
            if not (entry.task_run_id and entry.message.startswith(TASK_WENT_WELL)):
                yield LogEntry(time=entry.timestamp, level=logging.getLevelName(entry.level), message=entry.message)


def job_runs(client: SyncPrefectClient) -> Iterator[FlowRun]:
    """Newest first. Another project on the same server may have a flow called convert too."""
    return (run for run in find_runs(client, "convert") if {"source", "destination"} <= recipe_fields(run).keys())


def entries(client: SyncPrefectClient, limit: int, *, failed: bool) -> list[ListedRun]:
    wanted = (run for run in job_runs(client) if not failed or state_of(run) in FAILED_STATES)
    return [ListedRun.of(run) for run in islice(wanted, limit)]


def state_of(run: FlowRun) -> str:
    """Nothing on the embedded server notices a killed run, but the machine that ran it can tell."""
    notes = Notes.of(run)
    if not run.deployment_id and run.state and not run.state.is_final() and notes.host == socket.gethostname():
        try:
            os.kill(notes.pid, 0)
        except ProcessLookupError:
            return LOST
        except PermissionError:
            pass
    return run.state_name or "Unknown"


def find(client: SyncPrefectClient, wanted: str) -> FlowRun:
    """By its id, the start of its id, or its name. Of several runs of one name, the newest."""
    by_id = []
    for run in job_runs(client):
        if wanted in (run.name, str(run.id)):
            return run
        if len(wanted) >= SHORTEST_ID and str(run.id).startswith(wanted):
            by_id.append(run)
    if len(by_id) > 1:
        raise BadInputError(f"Several runs start with {wanted}: {some(run.id for run in by_id)}.")
    if not by_id:
        raise BadInputError(f"There is no run {wanted}. ckptflow jobs lists them.")
    return by_id[0]


def failed_runs(client: SyncPrefectClient) -> list[FlowRun]:
    """Oldest first. A run that a later one for the same destination has overtaken must not undo that one's work."""
    newest: dict[str, FlowRun] = {}
    for run in job_runs(client):
        if not recipe_fields(run).get("dry_run"):
            destination = str(recipe_fields(run)["destination"])
            place = destination if "://" in destination else os.path.join(Notes.of(run).directory, destination)
            newest.setdefault(comparable(place), run)
    return [run for run in reversed(newest.values()) if state_of(run) in FAILED_STATES]


def changed_fields(run: FlowRun, options: Mapping[str, Any], unset: Collection[str]) -> dict[str, Any]:
    """Paths among the options are meant from here."""
    places = {name: absolute_location(name, options[name], os.getcwd()) for name in FIELDS if options.get(name)}
    kept = {name: value for name, value in recipe_fields(run).items() if name not in unset}
    fields = with_options(kept, {**options, **places})
    if "destination" not in options:
        require_true_name(recipe_fields(run), fields)
    return fields


def recipe_to_retry(run: FlowRun, fields: dict[str, Any]) -> Recipe:
    """Raises if the run has not ended, or has nothing left to do."""
    state = state_of(run)
    if state != LOST and (not run.state or not run.state.is_final() or run.state.is_completed()):
        raise BadInputError(
            f"The run {run.name} is {state}. Only one that failed, crashed or was cancelled is retried."
        )
    if run.deployment_id and embedded.is_in_use():
        raise BadInputError(f"The run {run.name} needs the workers. Start them with ckptflow up, and retry it then.")
    try:
        recipe = Recipe.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        name, cause = fault["loc"][0], fault["msg"].removeprefix("Value error, ")
        advice = "Give that option another value, or take it out with --unset."
        raise BadInputError(f"The recipe of {run.name} cannot run: {name}: {cause}. {advice}") from None
    return recipe if run.deployment_id else absolute(recipe, Notes.of(run).directory or os.getcwd())


def with_fields(client: SyncPrefectClient, run: FlowRun, fields: dict[str, Any]) -> FlowRun:
    """They are the run's own from now on."""
    before = recipe_fields(run)
    if fields == before:
        return run
    client.update_flow_run(run.id, parameters={"recipe": fields})
    with suppress(ValidationError):
        if run.name == run_name(Recipe.model_validate(before)):  # else somebody chose it
            client.set_flow_run_name(run.id, run_name(Recipe.model_validate(fields)))
    if any(fields.get(name) != before.get(name) for name in PINNED):
        client.update_flow_run_labels(run.id, {LABEL_PREFIX + name: "" for name in ("pinned", "pinned_lora")})
    return client.read_flow_run(run.id)


def reschedule(client: SyncPrefectClient, run: FlowRun) -> None:
    """What the UI's Retry button does."""
    answer: Any = client.set_flow_run_state(run.id, AwaitingRetry(message="Retried with ckptflow retry."))
    if answer.status != SetStateStatus.ACCEPT:
        raise BadInputError(f"The server does not retry {run.name}: {answer.details.reason}")
