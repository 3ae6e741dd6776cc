"""Finds the Prefect server: the configured one, else that of a running `ckptflow up`, else the embedded one."""

import logging
import os
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import httpx
from prefect import get_client, settings
from prefect.client.orchestration import SyncPrefectClient
from prefect.logging.handlers import PrefectConsoleHandler

from ...errors import BadInputError, CkptflowError, TransientError
from .access import Server, running_stack
from .server import embedded
from .server.gate import HOSTS_VARIABLE

ADVICE = "Check PREFECT_API_URL and your credentials."


def known_server() -> Server | None:
    url, stack = settings.get_current_settings().api.url, running_stack()
    # The stack's own address replaces localhost, whose other address may be a stranger's.
    if not url or (stack and url.rstrip("/").replace("//localhost:", "//127.0.0.1:", 1) == stack.url):
        return stack
    return Server(url)


@contextmanager
def using(server: Server) -> Iterator[None]:
    changes: dict[Any, Any] = {}
    if server.url != settings.get_current_settings().api.url:
        changes = {settings.PREFECT_API_URL: server.url, settings.PREFECT_UI_URL: server.url.removesuffix("/api")}
    if server.password:
        changes[settings.PREFECT_API_AUTH_STRING] = server.password
        _bypass_proxies(httpx.URL(server.url).host)
    with settings.temporary_settings(changes):
        yield


def _bypass_proxies(host: str) -> None:
    """A proxy would read the password. Prefect's clients take theirs only from the environment."""
    proxies = urllib.request.getproxies()
    if proxies.keys() - {"no"} and not urllib.request.proxy_bypass(host):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [proxies.get("no"), host]))


@contextmanager
def connect(*, or_embedded: bool = False) -> Iterator[SyncPrefectClient]:
    """A client whose faults become messages. Only what needs no workers can make do with the embedded server."""
    server = known_server()
    if not server and not or_embedded:
        raise BadInputError("No Prefect server is configured. Start one with ckptflow up, or set PREFECT_API_URL.")
    with ExitStack() as stack:
        stack.enter_context(using(server or embedded.server()))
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
    if status == httpx.codes.UNAUTHORIZED:
        advice = f"It wants its password in PREFECT_API_AUTH_STRING, or on Cloud a PREFECT_API_KEY. {advice}"
    if status == httpx.codes.BAD_REQUEST and HOSTS_VARIABLE in error.response.text:
        advice = f"Add {client.api_url.host} to {HOSTS_VARIABLE} where it runs."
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
