"""Finds the runs that have died, and has jobs retried, from the runs' own state. Prefect itself retries no crash.

Silence is counted in looks that reached the server. So neither a wrong clock nor an outage makes a live run seem dead.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound
from prefect.states import AwaitingRetry, Cancelled, Crashed, Failed

from ..errors import TransientError, printable
from .client.events import announce
from .client.policy import Policy
from .client.runs import TAG, Notes, find_runs, in_state
from .heartbeat import heartbeat_seconds

# In heartbeats.
SILENT = 5
UNSTARTED = 7
BACKOFF = 2  # for each crash but the first, unless a silence came before it
GRACE = 2  # after a fault of the server, which the runs have met too
LONGEST_DOUBT = 10

CONTAINER_START = timedelta(minutes=30)  # a cluster may have to add a node and pull the image


def back_in_line(run: FlowRun, message: str) -> State[Any]:
    """Runs are taken in the order of their times, so the run keeps its place before those that came later."""
    return AwaitingRetry(scheduled_time=run.expected_start_time, message=message)


class Recovery:
    """Call `look` every `seconds`. Any number of these may work on one server. `own` is the run that does so."""

    def __init__(self, client: SyncPrefectClient, say: Callable[[str], None], own: UUID | None = None) -> None:
        self.seconds = heartbeat_seconds()
        self._client, self._say, self._own = client, say, own
        self._pulses: dict[UUID, object] = {}
        self._silences: dict[UUID, float] = {}
        self._has_looked = False
        self._doubts: dict[UUID, float] = {}  # until when
        self._first_doubt_ends = self._end_of_doubt()

    @property
    def is_in_doubt(self) -> bool:
        """Whether a run may have died that is not yet back in line. At first any may have."""
        ends = [*self._doubts.values()] if self._has_looked else [self._first_doubt_ends]
        return time.monotonic() < max(ends, default=0)

    def doubt(self, run: UUID) -> None:
        self._doubts[run] = self._end_of_doubt()

    def _end_of_doubt(self) -> float:
        return time.monotonic() + LONGEST_DOUBT * self.seconds

    def look(self) -> None:
        try:
            for run in self._listen():
                with suppress(ObjectNotFound):
                    self._judge(run, self._silences[run.id])
        except Exception:
            most = (SILENT - GRACE - 1) * self.seconds
            self._silences = {run: min(silence, most) for run, silence in self._silences.items()}
            raise

    def _listen(self) -> list[FlowRun]:
        """Only runs with our tag: others on the same server send no heartbeats."""
        doubts, ours, deployed = [*self._doubts], {"all_": [TAG]}, {"is_null_": False}
        live = find_runs(self._client, tags=ours, state=in_state("PENDING", "RUNNING", "CANCELLING"))
        crashed = find_runs(self._client, "convert", tags=ours, deployment_id=deployed, state=in_state("CRASHED"))
        runs = {run.id: run for run in (*live, *crashed) if run.id != self._own}
        pulses: dict[UUID, object] = {run.id: (run.state_id, run.labels) for run in runs.values()}
        self._silences = {
            run: self._silences[run] + self.seconds if self._pulses.get(run) == pulse else 0
            for run, pulse in pulses.items()
        }
        for run in doubts:
            if run not in runs or (run in self._pulses and not self._silences[run] and _is_running(runs[run])):
                del self._doubts[run]
        if not self._has_looked:
            self._doubts.update(dict.fromkeys(runs, self._end_of_doubt()))
        self._pulses, self._has_looked = pulses, True
        return list(runs.values())

    def _judge(self, run: FlowRun, silence: float) -> None:
        assert run.state
        if run.state.is_crashed():
            self._settle(run, silence)
        elif (verdict := self._verdict(run, silence)) and self._client.read_flow_run(run.id).state_id == run.state_id:
            self._client.set_flow_run_state(run.id, verdict)
            self._say(printable(f"{run.name}: {verdict.message}"))
            if run.deployment_id and run.parameters.keys() == {"recipe"}:  # a job, which has waited long enough
                self._settle(run, silence)

    def _verdict(self, run: FlowRun, silence: float) -> State[Any] | None:
        assert run.state
        if run.state.is_pending():
            if silence < UNSTARTED * self.seconds or self._may_still_start(run):
                return None
            return Crashed(message=f"Its process had not started after {silence:.0f} s.")
        if silence < SILENT * (Notes.of(run).heartbeat or self.seconds):
            return None
        if run.state.is_cancelling():
            return Cancelled(message="Its worker never answered.")
        return Crashed(message=f"No heartbeat came for {silence:.0f} s: its process was killed or cut off.")

    def _may_still_start(self, run: FlowRun) -> bool:
        if not run.state or not run.work_pool_name or datetime.now(UTC) - run.state.timestamp > CONTAINER_START:
            return False
        return self._client.read_work_pool(run.work_pool_name).type != "process"

    def _settle(self, run: FlowRun, waited: float) -> None:
        """`run_count` misses a run that dies before it starts, so states are counted, since a person last retried."""
        limit = Policy.load().crash_retries
        states = sorted(self._client.read_flow_run_states(run.id), key=lambda state: state.timestamp, reverse=True)
        since_retry = takewhile(lambda state: state.is_crashed() or not state.is_final(), states)
        crashes = sum(state.is_crashed() for state in since_retry)
        if not states[0].is_crashed() or (1 < crashes <= limit and waited < BACKOFF * self.seconds):
            return
        if crashes <= limit:
            message = f"Retry {crashes} of {limit} after a crash."
            self._client.set_flow_run_state(run.id, back_in_line(run, message))
        else:
            message = f"Gave up after crash {crashes}. {states[0].message or ''}".strip()
            failed: State[None] = Failed(message=message)
            notes = Notes.of(run)
            notes.failed_with(TransientError(message))
            notes.store(self._client, run.id)
            self._client.set_flow_run_state(run.id, failed)
            announce(run, failed)
        self._say(printable(f"{run.name}: {message}"))


def _is_running(run: FlowRun) -> bool:
    return bool(run.state and run.state.is_running())
