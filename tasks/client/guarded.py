"""Flows that are safe to call: Prefect would store their parameters unchecked, and on a server with no password."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import Flow, get_client, settings, tags
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import ObjectNotFound
from pydantic import BaseModel

from ...pipeline.recipe.locations import FIELDS, require_no_password
from ..endings import ending_plainly
from ..support import started_runs
from . import connection
from .runs import LOG_BATCH_SECONDS, TAG
from .server import embedded

RECORDING_SECONDS = 15

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class _GuardedFlow(Flow[Arguments, Value]):
    def __call__(self, *args: Any, **options: Any) -> Any:
        for parameter in (*args, *options.values()):
            _require_no_password_in(parameter)
        with hosted():
            return super().__call__(*args, **options)

    def with_options(self, **options: Any) -> Flow[Arguments, Value]:
        changed = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect makes a plain Flow
        return changed


def guarded_flow(**options: Any) -> Callable[[Callable[Arguments, Value]], Flow[Arguments, Value]]:
    """In place of `@flow`."""
    return lambda function: _GuardedFlow(ending_plainly(function), validate_parameters=False, **options)


def _require_no_password_in(parameter: Any) -> None:
    if isinstance(parameter, BaseModel | Mapping):
        fields = dict(parameter)
        require_no_password([*(fields.get(name) for name in FIELDS), *(fields.get("sources") or ())])
        for recipe in fields.get("recipes") or ():
            _require_no_password_in(recipe)


def is_within_a_run() -> bool:
    """Then the caller has a server already."""
    return bool(FlowRunContext.get() or TaskRunContext.get())


@contextmanager
def hosted() -> Iterator[None]:
    """For a run in this process: on the server that can be found, or else on the embedded one."""
    with ExitStack() as stack:
        if not is_within_a_run():
            stack.enter_context(connection.using(connection.known_server() or embedded.server()))
        if embedded.is_in_use():
            stack.enter_context(_recording_tasks())
        stack.enter_context(tags(TAG))  # so that recovery notices when this process dies
        batches: dict[Any, int] = {settings.PREFECT_LOGGING_TO_API_BATCH_INTERVAL: LOG_BATCH_SECONDS}
        stack.enter_context(settings.temporary_settings(set_defaults=batches))
        yield


@contextmanager
def _recording_tasks() -> Iterator[None]:
    started: list[UUID] = []
    token = started_runs.set(started)
    try:
        yield
    finally:
        started_runs.reset(token)
        _wait_until_recorded(started)


def _wait_until_recorded(task_runs: list[UUID]) -> None:
    """Task states reach the database some time after the tasks end. A server that stops sooner loses them."""
    deadline = time.monotonic() + RECORDING_SECONDS
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        for task_run in task_runs:
            while not _is_recorded(client, task_run) and time.monotonic() < deadline:
                time.sleep(0.1)


def _is_recorded(client: SyncPrefectClient, task_run: UUID) -> bool:
    try:
        state = client.read_task_run(task_run).state
    except ObjectNotFound:
        return False
    return state is not None and state.is_final()
