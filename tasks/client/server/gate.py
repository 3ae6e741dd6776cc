"""Keeps web pages away from a Prefect server, which by itself answers to any name and acts for any origin."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

HOSTS_VARIABLE = "CKPTFLOW_ALLOWED_HOSTS"


class Gate:
    """`names` are the server's own, beside localhost. A proxy may send another Host than the page's, which is
    one of `proxies`. A stranger can point a name at this machine, but not an address: `any_address` takes them all.
    """

    def __init__(
        self, app: ASGIApp, names: Collection[str] = (), proxies: Collection[str] = (), *, any_address: bool = False
    ) -> None:
        self._app, self._any_address = app, any_address
        self._proxies = {proxy.lower() for proxy in proxies}
        self._names = {"localhost", *(name.lower() for name in names), *map(_name_in, proxies)} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(Headers(scope=scope))
        answer = self._app if refusal is None else refusal if scope["type"] == "http" else WebSocketClose()
        await answer(scope, receive, send)

    def _refusal(self, headers: Headers) -> PlainTextResponse | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(_name_in(host)):
            return PlainTextResponse(f"The server does not go by this name. Add it to {HOSTS_VARIABLE} there.", 400)
        if origin is not None and origin.lower().partition("://")[2] not in {host, *self._proxies}:
            return PlainTextResponse("The server does not act for the pages of another site.", 403)
        return None

    def _is_own(self, name: str) -> bool:
        try:
            return name in self._names or ipaddress.ip_address(name).is_loopback or self._any_address
        except ValueError:
            return False


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
