"""Runs the convert flow in this process: on the configured Prefect server, or else on the embedded one."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from uuid import UUID

import httpx
from prefect import get_client, settings
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import PrefectConsoleHandler

from ..errors import BadInputError, TransientError
from ..pipeline import direct
from ..pipeline.job import Job
from ..pipeline.result import Result
from ..tasks.support import ended_runs
from . import embedded
from .convert import convert, local_job

RECORDING_SECONDS = 15


def run(job: Job) -> Result:
    with ExitStack() as stack:
        if settings.get_current_settings().api.url:
            _require_server()
        elif not FlowRunContext.get():
            direct.preflight(job)  # nobody should wait for a server only to hear of a typing mistake
            job.progress.say(
                "No Prefect server is configured, so the embedded one is starting. "
                "This takes a moment (--direct runs without it)."
            )
            stack.enter_context(_embedded_server())
        stack.callback(local_job.reset, local_job.set(job))
        return convert(job.recipe)


def silence_console() -> None:
    """Keep Prefect's log, with its tracebacks, off the terminal. It still reaches the server."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, PrefectConsoleHandler):
            handler.setLevel(logging.CRITICAL)


def _require_server() -> None:
    advice = "Check PREFECT_API_URL and your credentials, or pass --direct to run without Prefect."
    with get_client(sync_client=True) as client:
        host = client.api_url.netloc.decode()
        try:
            client.read_flow_runs(limit=1)
        except httpx.HTTPStatusError as error:
            kind = TransientError if error.response.is_server_error else BadInputError
            raise kind(f"The Prefect server at {host} answered HTTP {error.response.status_code}. {advice}") from None
        except httpx.HTTPError:
            raise TransientError(f"The Prefect server at {host} cannot be reached. {advice}") from None


@contextmanager
def _embedded_server() -> Iterator[None]:
    ended: list[UUID] = []
    with settings.temporary_settings({settings.PREFECT_API_URL: embedded.api_url()}):
        token = ended_runs.set(ended)
        try:
            yield
        finally:
            ended_runs.reset(token)
            _wait_until_recorded(ended)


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
