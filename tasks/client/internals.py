"""All that we use of Prefect beyond its documented interface. tests/tasks/test_internals.py holds a release to it."""

import warnings
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import WorkerFlowRunResponse
from prefect.flow_engine import run_flow as run_flow  # alone in taking a run that exists
from prefect.results import ResultRecord
from prefect.runner._cancellation_manager import CancellationManager
from prefect.states import Completed, State
from prefect.workers.process import ProcessWorker
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

READ_THEN_WRITE = ("/create_flow_run", "/flow_runs/", "/labels", "/deployments/")

_will_write = ContextVar("will_write", default=False)

# These are process workers to the server, so that Prefect's own workers can serve the same pools.
warnings.filterwarnings("ignore", message="Type '.*Worker' at .* has key 'process'")


class ChoosingWorker(ProcessWorker):
    def choose(self, offers: list[FlowRun]) -> list[FlowRun]:
        """Which of the pool's due runs this worker may take."""
        return offers

    async def _get_scheduled_flow_runs(self) -> list[WorkerFlowRunResponse]:
        offers = await super()._get_scheduled_flow_runs()
        chosen = {run.id for run in self.choose([offer.flow_run for offer in offers])}
        return [offer for offer in offers if offer.flow_run.id in chosen]


def ignore_stale_cancellations() -> None:
    """For a worker's process. It is sent the last minute's events, so it would kill a run that was retried at once."""

    async def cancel_by_id(self: CancellationManager, flow_run_id: UUID) -> None:
        run = await self._client.read_flow_run(flow_run_id)
        if run.state and (run.state.is_cancelling() or run.state.is_cancelled()):
            await self.cancel(run)

    CancellationManager.cancel_by_id = cancel_by_id  # type: ignore[method-assign]


def completed_with(result: Any, shown: BaseModel, message: str) -> State[Any]:
    """A state whose `result()` is `result` in this process, and the JSON of `shown` for those who ask the server.

    Of a result, Prefect sends only the metadata that says where it lies. Other JSON in that place is kept as it is.
    """
    record: ResultRecord[Any] = ResultRecord.model_construct(result=result, metadata=shown)
    record.mark_persisted()
    return Completed(message=message, data=record)


def server_app(*, embedded: bool) -> ASGIApp:
    """Prefect's server, on which requests that read and then write queue for SQLite's write lock.

    SQLite fails such a transaction at once if another has written in between, the server answers 503, and the client
    backs off for up to a minute.
    """
    from prefect.server.api.server import create_app
    from sqlalchemy import Engine, event

    app = create_app(ephemeral=embedded, final=True)
    event.listen(Engine, "before_cursor_execute", _lock_first, retval=True)

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        method = scope.get("method")
        _will_write.set(method == "DELETE" or (method in ("POST", "PATCH") and scope["path"].endswith(READ_THEN_WRITE)))
        await app(scope, receive, send)

    return marked


def _lock_first(_connection: Any, _cursor: Any, statement: str, parameters: Any, *_rest: Any) -> tuple[str, Any]:
    return "BEGIN IMMEDIATE" if statement == "BEGIN DEFERRED" and _will_write.get() else statement, parameters
