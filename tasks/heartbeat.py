"""A live run keeps changing its labels. All that talks to the server again and again takes its pace from that."""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ..errors import BadInputError
from .client.runs import Notes

VARIABLE = "CKPTFLOW_HEARTBEAT"
SECONDS = 12.0
LAST_WORD_SECONDS = 10


def heartbeat_seconds() -> float:
    text = os.environ.get(VARIABLE)
    with suppress(ValueError):
        if 1 <= (seconds := float(text or SECONDS)) < math.inf:
            return seconds
    raise BadInputError(f"{VARIABLE} is {text}: give a number of seconds, at least 1.")


@contextmanager
def repeating(duty: Callable[[], None], seconds: float) -> Iterator[threading.Thread]:
    """At once and after each pause, in a thread. A request is sent only once, since a late one would be out of date."""
    over = threading.Event()

    def repeat() -> None:
        pause = 0.0
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            while not over.wait(pause):
                pause = seconds
                try:
                    duty()
                except httpx.HTTPError as error:
                    pause = max(seconds, _asked_pause(error))
                except Exception as error:
                    logging.getLogger(__name__).warning("This is tried again in %g s: %s", seconds, error)

    thread = threading.Thread(target=copy_context().run, args=(repeat,), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        over.set()
        thread.join(LAST_WORD_SECONDS)


def _asked_pause(error: httpx.HTTPError) -> float:
    if isinstance(error, httpx.HTTPStatusError):
        with suppress(InvalidHeader):
            return Retry().parse_retry_after(error.response.headers.get("Retry-After", "0"))
    return 0


@contextmanager
def beating(client: SyncPrefectClient) -> Iterator[None]:
    """For a flow that has no `Attempt`."""
    notes = Notes(heartbeat=heartbeat_seconds())
    with repeating(lambda: notes.beat().store(client, flow_run.id), notes.heartbeat):
        yield
