"""Finds the Prefect server: the configured one, else that of a running `ckptflow up`, else the embedded one."""

import logging
import os
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import httpx
from prefect import get_client, settings
from prefect.client.orchestration import PrefectClient, SyncPrefectClient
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
def connect(*, or_embedded: bool = False, advice: str = ADVICE) -> Iterator[SyncPrefectClient]:
    """A client whose faults become messages. Only what needs no workers can make do with the embedded server."""
    server = known_server()
    if not server and not or_embedded:
        raise BadInputError("No Prefect server is configured. Start one with ckptflow up, or set PREFECT_API_URL.")
    with ExitStack() as stack:
        stack.enter_context(using(server or embedded.server()))
        client = stack.enter_context(get_client(sync_client=True))
        with explaining(client, advice):
            client.read_flow_runs(limit=1)
            yield client


@contextmanager
def explaining(client: SyncPrefectClient, advice: str = ADVICE) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if fault := server_fault(error, client, advice):
            raise fault from None
        raise


def server_fault(
    error: BaseException, client: SyncPrefectClient | PrefectClient, advice: str = ADVICE
) -> CkptflowError | None:
    """None for an error that the server had no part in. Prefect wraps some of its faults in errors of its own."""
    server = f"The Prefect server at {client.api_url.netloc.decode()}"
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    for cause in () if isinstance(error, CkptflowError) else (error, error.__cause__):
        if isinstance(cause, httpx.HTTPStatusError):
            return _refusal(server, cause.response, advice)
        if isinstance(cause, httpx.HTTPError):
            return TransientError(f"{server} cannot be reached. {advice}".strip())
    return None


def _refusal(server: str, response: httpx.Response, advice: str) -> CkptflowError:
    status, request = response.status_code, response.request
    answer = f"{server} answered HTTP {status}: {' '.join(response.text.split()) or response.reason_phrase:.300}"
    if response.is_server_error or status in (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS):
        return TransientError(f"{answer} It is busy or failing.")
    if status == httpx.codes.UNAUTHORIZED:
        advice = f"It wants its password in PREFECT_API_AUTH_STRING, or on Cloud a PREFECT_API_KEY. {advice}"
    elif HOSTS_VARIABLE in response.text:
        advice = f"Add {request.url.host} to {HOSTS_VARIABLE} where it runs."
    elif request.url.path.endswith("/work_pools/"):
        advice = "On Prefect Cloud, pools for workers of your own need a paid plan."
    elif status in (httpx.codes.CONFLICT, httpx.codes.UNPROCESSABLE_ENTITY):
        advice = "If its deployments are older, run ckptflow deploy."
    return BadInputError(f"{answer} {advice}".strip())


def silence_console() -> None:
    """Keep Prefect's log, with its tracebacks, off the terminal. It still reaches the server."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, PrefectConsoleHandler):
            handler.setLevel(logging.CRITICAL)
