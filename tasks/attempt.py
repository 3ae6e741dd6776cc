"""One attempt of a flow run: it tells the server how the job is going, and stops when the server no longer wants it."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from types import TracebackType
from typing import Any, Self, cast
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound
from prefect.states import Cancelled
from pydantic import BaseModel

from ..errors import human_size, printable
from ..pipeline.job import Job, Phase, Progress
from .client.runs import Notes, shorten, store_result
from .support import run_log

TICK_SECONDS = 2.0
LAST_WORD_SECONDS = 10
SHOWN_PHASES = ("write", "validate", "logits", "native", "upload")


class Parent(BaseModel):
    """The attempt that a helper works for: a run, for as long as it stays in one state."""

    run: UUID
    state: UUID


class Attempt(Progress):
    """Goes outside the `with` of its job. `watchers` are called at each tick, from the attempt's own thread."""

    def __init__(self, job: Job, parent: Parent | None = None) -> None:
        context = FlowRunContext.get()
        assert context
        assert context.flow_run
        assert context.flow_run.state
        self.job, self.run = job, context.flow_run
        self.client = cast(SyncPrefectClient, context.client)  # the flows are synchronous
        self.as_parent = Parent(run=self.run.id, state=context.flow_run.state.id)
        self.log = run_log()
        self.watchers: list[Callable[[], None]] = []
        self.notes = Notes(host=socket.gethostname(), pid=os.getpid(), directory=os.getcwd())
        earlier = Notes.of(self.run)
        if self.is_retry:
            self.notes.directory = earlier.directory or self.notes.directory
            self.notes.asked, self.notes.pinned = earlier.asked, earlier.pinned
            self.notes.asked_lora, self.notes.pinned_lora = earlier.asked_lora, earlier.pinned_lora
        self._parent, self._terminal = parent, job.progress
        self._counts: dict[Phase, list[int]] = {}  # done and total
        self._bars: dict[Phase, tuple[UUID, str]] = {}
        self._stored: Notes | None = None
        self._verdict: str | None = None
        self._must_cancel = False
        self._counting, self._telling, self._over = threading.Lock(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=copy_context().run, args=(self._keep_in_touch,), daemon=True)

    @property
    def is_deployed(self) -> bool:
        return self.run.deployment_id is not None

    @property
    def is_retry(self) -> bool:
        return self.run.run_count > 1

    def __enter__(self) -> Self:
        self.job.progress = self
        if self._parent:
            self._ask_whether_wanted()
            self._give_way()
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        self._over.set()
        self._thread.join(LAST_WORD_SECONDS)
        self.job.progress = self._terminal
        if isinstance(error, Exception):
            with suppress(httpx.HTTPError):
                self._ask_whether_wanted()
            self._give_way()
            self.notes.failed_with(error)
        if not self._verdict and not self._thread.is_alive():
            with suppress(httpx.HTTPError, ObjectNotFound):
                self._tell()

    def pin(self, asked: str, pinned: str, asked_lora: str = "", pinned_lora: str = "") -> None:
        """Stored at once, since the process may be killed before the next tick."""
        self.notes.asked, self.notes.pinned = asked, pinned
        self.notes.asked_lora, self.notes.pinned_lora = asked_lora, pinned_lora
        with suppress(httpx.HTTPError):
            self._tell()

    def keep(self, result: BaseModel) -> None:
        store_result(self.client, self.run.id, result)

    def count_as_written(self, size: int) -> None:
        """What earlier attempts wrote is part of the job's progress, though not of this attempt's work."""
        with self._counting:
            self._counts["write"] = [count + size for count in self._counts.get("write", [0, 0])]
            self.notes.phase = "write"

    def begin(self, phase: Phase, total_bytes: int) -> None:
        with self._counting:
            self._counts[phase] = [0, total_bytes]
        self._terminal.begin(phase, total_bytes)

    def advance(self, phase: Phase, size: int) -> None:
        with self._counting:
            if size and phase in self._counts:
                self._counts[phase][0] += size
                self.notes.phase = self.notes.phase if phase == "download" else phase  # it overlaps the writing
        self._terminal.advance(phase, size)

    def say(self, message: str) -> None:
        self.notes.message = shorten(printable(message))
        self.log.info("%s", message)
        self._terminal.say(message)

    def _keep_in_touch(self) -> None:
        while not self._verdict:
            for duty in (self._tell, *self.watchers):
                try:
                    duty()
                except Exception as error:  # a server that is away for a while must not fail the job
                    self.log.debug("The Prefect server did not answer: %r", error)
            if self._over.wait(TICK_SECONDS):
                return
            with suppress(Exception):
                self._ask_whether_wanted()

    def _tell(self) -> None:
        with self._telling:
            with self._counting:
                counts = {phase: (min(done, total), total) for phase, (done, total) in self._counts.items() if total}
                self.notes.done, self.notes.total = next(
                    (count for phase, count in counts.items() if phase == self.notes.phase), (0, 0)
                )
                self.notes.downloaded = self.job.bytes_downloaded
                notes = self.notes.model_copy()
            if notes != self._stored:
                notes.store(self.client, self.run.id)
                self._stored = notes
            for phase, (done, total) in counts.items():
                if phase in SHOWN_PHASES:
                    with suppress(httpx.HTTPError):
                        self._draw(phase, 100 * done / total, f"{phase}: {human_size(done)} of {human_size(total)}")

    def _draw(self, phase: Phase, percent: float, text: str) -> None:
        bar, drawn = self._bars.get(phase, (None, ""))
        if bar is None:
            created = ArtifactCreate(
                type="progress", key=f"{phase}-progress", data=percent, description=text, flow_run_id=self.run.id
            )
            bar = self.client.create_artifact(created).id
        elif text != drawn:
            self.client.update_artifact(bar, ArtifactUpdate(data=percent, description=text))
        self._bars[phase] = bar, text

    def _ask_whether_wanted(self) -> None:
        state = self._state_of(self.run.id)
        if state is None or state.is_cancelling() or state.is_cancelled():
            self._stop("The run was cancelled.", cancel=True)
        elif self.is_deployed and state.id != self.as_parent.state:
            self._stop(f"The server has moved the run on to {state.name}, so this attempt ends.", cancel=False)
        elif self._parent and getattr(self._state_of(self._parent.run), "id", None) != self._parent.state:
            self._stop("The job that this run helps is no longer running.", cancel=True)

    def _state_of(self, run_id: UUID) -> State[Any] | None:
        try:
            run: FlowRun = self.client.read_flow_run(run_id)
        except ObjectNotFound:
            return None
        return run.state

    def _stop(self, reason: str, *, cancel: bool) -> None:
        self._verdict, self._must_cancel = reason, cancel
        self.job.stop.set()

    def _give_way(self) -> None:
        """`Abort` keeps Prefect from marking the run as failed, which would hit the attempt that has taken over."""
        if not self._verdict:
            return
        if self._must_cancel:
            with suppress(httpx.HTTPError, ObjectNotFound):
                self.client.set_flow_run_state(self.run.id, Cancelled(message=self._verdict))
        raise Abort(self._verdict)
