"""One attempt of a flow run: it tells the server how the job is going, and stops when the server no longer wants it."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from types import TracebackType
from typing import Any, Self, cast
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext, TagsContext
from prefect.exceptions import Abort, ObjectNotFound
from prefect.states import Cancelled, Crashed
from pydantic import BaseModel

from ..checks import Level
from ..errors import TransientError, printable
from ..pipeline.job import Job, Phase, Progress
from .client.artifacts import store_result
from .client.cards import Cards
from .client.connection import server_fault
from .client.runs import TAG, Notes, find_runs, shorten
from .heartbeat import heartbeat_seconds, repeating
from .support import in_users_words, run_log

# What follows the writing, at each level of validation.
PHASES: dict[Level, tuple[Phase, ...]] = {
    "none": (),
    "bytes": ("validate",),
    "logits": ("validate", "logits"),
    "native": ("validate", "logits", "native"),
}


class Parent(BaseModel):
    """The attempt that a helper works for: a run, for as long as it stays in one state."""

    run: UUID
    state: UUID


class Attempt(Progress):
    """Goes outside the `with` of its job. Its thread reads the server twice in a heartbeat, and writes to it once.

    Each reading also shows the runs in `followed` to their functions, a deleted one as None, and calls `watchers`.
    """

    def __init__(self, job: Job, parent: Parent | None = None) -> None:
        context = FlowRunContext.get()
        assert context
        assert context.flow_run
        assert context.flow_run.state
        self.job, self.run = job, context.flow_run
        self.client = cast(SyncPrefectClient, context.client)  # the flows are synchronous
        self.as_parent = Parent(run=self.run.id, state=context.flow_run.state.id)
        self.log = run_log()
        self.followed: dict[UUID, Callable[[FlowRun | None], None]] = {}
        self.watchers: list[Callable[[], None]] = []
        self.notes = Notes(
            host=socket.gethostname(), pid=os.getpid(), directory=os.getcwd(), heartbeat=heartbeat_seconds()
        )
        earlier = Notes.of(self.run)
        if self.is_retry:
            self.notes.directory = earlier.directory or self.notes.directory
            self.notes.asked, self.notes.pinned = earlier.asked, earlier.pinned
            self.notes.asked_lora, self.notes.pinned_lora = earlier.asked_lora, earlier.pinned_lora
        self._parent, self._terminal = parent, job.progress
        self._counts: dict[Phase, list[int]] = {}  # done and total
        self._expected: tuple[Phase, ...] = ()
        self._latest: Phase | None = None
        self._cards = Cards(self.client, self.run.id, is_retry=self.is_retry)
        self._verdict: str | None = None
        self._last_state: State[Any] | None = None
        self._is_beat_due = True
        self._counting, self._telling, self._entered = threading.Lock(), threading.Lock(), ExitStack()

    @property
    def is_deployed(self) -> bool:
        return self.run.deployment_id is not None

    @property
    def is_retry(self) -> bool:
        return self.run.run_count > 1

    def __enter__(self) -> Self:
        self.job.progress = self
        if self._parent:
            with suppress(httpx.HTTPError):
                self._listen()
            self._give_way()
        # Tasks would inherit the run's tag, and ask the server for a slot under it.
        self._entered.enter_context(TagsContext(current_tags=TagsContext.get().current_tags - {TAG}))
        self._thread = self._entered.enter_context(repeating(self._keep_in_touch, self.notes.heartbeat / 2))
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        self._entered.close()
        self.job.progress = self._terminal
        fault = server_fault(error, self.client, "") if error else None
        if error is None or isinstance(error, Exception):
            with suppress(httpx.HTTPError):
                self._listen()
            if isinstance(fault, TransientError) and self.is_deployed and not self._verdict:
                self._stop(str(fault), Crashed)
            self._give_way()
        if isinstance(error, Exception):
            self.notes.failed_with(fault or error)
        for phase in () if error else (*self._counts, *self._expected):
            self.finish(phase)
        if not self._verdict and not self._thread.is_alive():
            with suppress(httpx.HTTPError, ObjectNotFound):
                self._tell(is_last=True)
        if fault:
            raise fault from None

    def pin(self, asked: str, pinned: str, asked_lora: str = "", pinned_lora: str = "") -> None:
        """Stored at once, since the process may be killed before the next heartbeat."""
        self.notes.asked, self.notes.pinned = asked, pinned
        self.notes.asked_lora, self.notes.pinned_lora = asked_lora, pinned_lora
        with suppress(httpx.HTTPError):
            self._tell()

    def keep(self, result: BaseModel) -> None:
        """The caller of a run without a deployment has its result already."""
        with nullcontext() if self.is_deployed else suppress(httpx.HTTPError):
            store_result(self.client, self.run.id, result)

    def count_as_written(self, size: int) -> None:
        """What earlier attempts wrote is part of the job's progress, though not of this attempt's work."""
        with self._counting:
            self._counts["write"] = [count + size for count in self._counts.get("write", [0, 0])]
            self._latest = "write"

    def expect(self, *phases: Phase) -> None:
        """These are shown from now on, so that the run does not look finished between two of them."""
        self._expected = phases

    def begin(self, phase: Phase, total_bytes: int) -> None:
        with self._counting:
            self._counts[phase] = [0, total_bytes]
        self._terminal.begin(phase, total_bytes)

    def advance(self, phase: Phase, size: int) -> None:
        with self._counting:
            if size and phase in self._counts:
                self._counts[phase][0] += size
                self._latest = self._latest if phase == "download" else phase  # it overlaps the writing
        self._terminal.advance(phase, size)

    def finish(self, phase: Phase) -> None:
        with self._counting:
            total = self._counts.get(phase, [0, 0])[1] or int(phase in self._expected)
            self._counts[phase] = [total, total]
        self._terminal.finish(phase)

    def say(self, message: str) -> None:
        self.notes.message = shorten(printable(message))
        self.log.info("%s", in_users_words(message))
        self._terminal.say(message)

    def _keep_in_touch(self) -> None:
        self._listen()
        if self._verdict:
            return
        for watcher in [*self.watchers]:
            watcher()
        if self._is_beat_due:
            self._tell()
        self._is_beat_due = not self._is_beat_due

    def _tell(self, *, is_last: bool = False) -> None:
        with self._telling:
            with self._counting:
                counts = {phase: (min(done, total), total) for phase, (done, total) in self._counts.items() if total}
                counts |= {phase: (0, 0) for phase in self._expected if phase not in counts}
                if phase := self._current(counts):
                    self.notes.phase, (self.notes.done, self.notes.total) = phase, counts.get(phase, (0, 0))
                self.notes.downloaded = self.job.bytes_downloaded
                notes = self.notes.beat().model_copy()
            notes.store(self.client, self.run.id)
            self._cards.draw(counts, only_new=not (is_last or notes.beats % 2))

    def _current(self, counts: dict[Phase, tuple[int, int]]) -> Phase | None:
        """Writing while it lasts, since checks may overlap it. Else the latest phase or, if that is over, the next."""
        in_order: list[Phase | None] = ["write", self._latest, *self._expected]
        unfinished = {phase for phase, (done, total) in counts.items() if done < total or not total}
        return next((phase for phase in in_order if phase in unfinished), self._latest)

    def _listen(self) -> None:
        followed = dict(self.followed)
        wanted = [self.run.id, *followed, *([self._parent.run] if self._parent else [])]
        runs = {run.id: run for run in find_runs(self.client, id={"any_": wanted})}
        states = {run.id: run.state for run in runs.values()}
        if (state := states.get(self.run.id)) is None or state.is_cancelling() or state.is_cancelled():
            self._stop("The run was cancelled.", Cancelled)
        elif self.is_deployed and state.id != self.as_parent.state:
            self._stop(f"The server has moved the run on to {state.name}, so this attempt ends.")
        elif self._parent and getattr(states.get(self._parent.run), "id", None) != self._parent.state:
            self._stop("The job that this run helps is no longer running.", Cancelled)
        for run, hear in followed.items():
            hear(runs.get(run))

    def _stop(self, reason: str, state: Callable[..., State[Any]] | None = None) -> None:
        self._verdict, self._last_state = reason, state(message=reason) if state else None
        self.job.stop.set()

    def _give_way(self) -> None:
        """`Abort` keeps Prefect from marking the run as failed, which would hit the attempt that takes over."""
        if not self._verdict:
            return
        self.log.info("%s", self._verdict)
        if self._last_state:
            with suppress(httpx.HTTPError, ObjectNotFound):
                self.client.set_flow_run_state(self.run.id, self._last_state)
        raise Abort(self._verdict)
