"""Finds the Prefect server: the configured one, else that of a running `ckptflow up`, else the embedded one."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx
from prefect import get_client, settings
from prefect.client.orchestration import SyncPrefectClient
from prefect.logging.handlers import PrefectConsoleHandler

from ..errors import BadInputError, CkptflowError, TransientError
from . import embedded

ADVICE = "Check PREFECT_API_URL and your credentials."


def stack_folder() -> Path:
    """Where `ckptflow up` keeps its logs and its address."""
    return settings.get_current_settings().home / "ckptflow"


def address_file() -> Path:
    """`ckptflow up` holds a lock on it for as long as the address in it is good."""
    return stack_folder() / "address"


def known_url() -> str | None:
    if url := settings.get_current_settings().api.url:
        return url
    try:
        with address_file().open() as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return stream.read() or None
    except OSError:
        pass
    return None


@contextmanager
def using(url: str) -> Iterator[None]:
    changes: dict[Any, Any] = {}
    if url != settings.get_current_settings().api.url:
        changes = {settings.PREFECT_API_URL: url, settings.PREFECT_UI_URL: url.removesuffix("/api")}
    with settings.temporary_settings(changes):
        yield


@contextmanager
def connect(*, or_embedded: bool = False) -> Iterator[SyncPrefectClient]:
    """A client whose faults become messages. Only what needs no workers can make do with the embedded server."""
    url = known_url()
    if not url and not or_embedded:
        raise BadInputError("No Prefect server is configured. Start one with ckptflow up, or set PREFECT_API_URL.")
    with ExitStack() as stack:
        stack.enter_context(using(url or embedded.api_url()))
        client = stack.enter_context(get_client(sync_client=True))
        require_server(client, ADVICE)
        try:
            yield client
        except httpx.HTTPError as error:
            raise explain(error, client, ADVICE) from None


def require_server(client: SyncPrefectClient, advice: str) -> None:
    try:
        client.read_flow_runs(limit=1)
    except httpx.HTTPError as error:
        raise explain(error, client, advice) from None


def explain(error: httpx.HTTPError, client: SyncPrefectClient, advice: str) -> CkptflowError:
    server = f"The Prefect server at {client.api_url.netloc.decode()}"
    if not isinstance(error, httpx.HTTPStatusError):
        return TransientError(f"{server} cannot be reached. {advice}")
    status = error.response.status_code
    if status in (httpx.codes.CONFLICT, httpx.codes.UNPROCESSABLE_ENTITY):
        return BadInputError(
            f"{server} refused: {error.response.text:.300} If its deployments are older, run ckptflow deploy."
        )
    return (TransientError if error.response.is_server_error else BadInputError)(
        f"{server} answered HTTP {status}. {advice}"
    )


def silence_console() -> None:
    """Keep Prefect's log, with its tracebacks, off the terminal. It still reaches the server."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, PrefectConsoleHandler):
            handler.setLevel(logging.CRITICAL)
