"""Lets a Prefect server on SQLite create and label runs while other runs write to it.

Those requests read and then write. SQLite fails such a transaction at once if another has written in between, the
server answers 503, and the client backs off for up to a minute. One that takes the write lock first just queues.
"""

from contextvars import ContextVar
from typing import Any

from sqlalchemy import Engine, event
from starlette.types import ASGIApp, Receive, Scope, Send

READ_THEN_WRITE = ("/create_flow_run", "/flow_runs/", "/labels")

_will_write = ContextVar("will_write", default=False)


def queueing_writers(app: ASGIApp) -> ASGIApp:
    event.listen(Engine, "before_cursor_execute", _lock_first, retval=True)

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        _will_write.set(scope.get("method") in ("POST", "PATCH") and scope["path"].endswith(READ_THEN_WRITE))
        await app(scope, receive, send)

    return marked


def _lock_first(_connection: Any, _cursor: Any, statement: str, parameters: Any, *_rest: Any) -> tuple[str, Any]:
    return "BEGIN IMMEDIATE" if statement == "BEGIN DEFERRED" and _will_write.get() else statement, parameters
