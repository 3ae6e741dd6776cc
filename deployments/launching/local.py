"""Runs the convert flow in this process: on the Prefect server that can be found, or else on the embedded one."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import cast
from uuid import UUID

import httpx
from prefect import get_client, settings, tags
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound

from ...errors import StoppedError
from ...flows.convert import convert, local_job
from ...pipeline.job import Job
from ...pipeline.run import direct
from ...pipeline.run.result import Result
from ...tasks.client import connection
from ...tasks.client.internals import run_flow
from ...tasks.client.runs import HEARTBEAT_SECONDS, TAG
from ...tasks.client.server import embedded
from ...tasks.support import started_runs

RECORDING_SECONDS = 15


def run(job: Job, again: FlowRun | None = None) -> Result:
    """`again` is an earlier run without a deployment, of which this becomes the next attempt."""
    with ExitStack() as stack:
        if server := connection.known_server():
            stack.enter_context(connection.using(server))
            with get_client(sync_client=True) as client:
                connection.require_server(client, f"{connection.ADVICE} --direct runs without Prefect.")
        elif not FlowRunContext.get():
            direct.preflight(job)  # nobody should wait for a server only to hear of a typing mistake
            job.progress.say(
                "No Prefect server is configured, so the embedded one is starting. "
                "This takes a moment (--direct runs without it)."
            )
            stack.enter_context(connection.using(embedded.server()))
        if embedded.is_in_use():
            stack.enter_context(_recording_tasks())
        # The tag and the heartbeats let a server that ckptflow was deployed to notice when this process dies.
        stack.enter_context(tags(TAG))
        stack.enter_context(
            settings.temporary_settings({settings.PREFECT_FLOWS_HEARTBEAT_FREQUENCY: HEARTBEAT_SECONDS})
        )
        stack.callback(local_job.reset, local_job.set(job))
        try:
            return cast(Result, run_flow(convert, again, {"recipe": job.recipe})) if again else convert(job.recipe)
        except Abort as reason:
            raise StoppedError(str(reason)) from None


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
