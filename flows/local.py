"""Runs the convert flow in this process: on the configured Prefect server, or else on the embedded one."""

import logging
from contextlib import ExitStack

import httpx
from prefect import get_client, settings
from prefect.context import FlowRunContext
from prefect.logging.handlers import PrefectConsoleHandler

from ..errors import BadInputError, TransientError
from ..pipeline import direct
from ..pipeline.job import Job
from ..pipeline.result import Result
from .convert import convert, local_job

EMBEDDED_START_SECONDS = 240  # its first start migrates a database, which takes a minute on a busy machine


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
            stack.enter_context(
                settings.temporary_settings(
                    updates={settings.PREFECT_SERVER_EPHEMERAL_ENABLED: True},
                    set_defaults={
                        settings.PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: EMBEDDED_START_SECONDS,
                        settings.PREFECT_SERVER_ANALYTICS_ENABLED: False,
                    },
                )
            )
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
