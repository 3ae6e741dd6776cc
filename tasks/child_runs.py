"""The runs that help a deployed job on other workers: starting them, hearing from them, and sending them home."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import TaskRunContext
from prefect.states import Cancelled, Cancelling

from ..errors import CkptflowError, StoppedError, TransientError
from ..pipeline.run import sharing
from ..pipeline.run.workload import Workload
from .attempt import Attempt
from .client.policy import Policy
from .client.remote import stand_in
from .client.runs import WORKER_LABEL, Notes, deployment, failure_of, find_runs, in_state
from .support import Handle

LOOK_SECONDS = 0.2
ASK_SECONDS = 1
LEAVING_SECONDS = 15  # a cancelled parent has 30 s in all


@dataclass
class Helper:
    """`run` is as the server last described it."""

    name: str
    run: FlowRun
    waiting_since: float = field(default_factory=time.monotonic)

    @property
    def state(self) -> State[Any]:
        assert self.run.state
        return self.run.state

    @property
    def worker(self) -> str:
        return str(self.run.labels.get(WORKER_LABEL, "no worker"))

    @property
    def seconds_waiting(self) -> float:
        return time.monotonic() - self.waiting_since if self.state.is_scheduled() else 0.0

    @property
    def refusal(self) -> CkptflowError | None:
        """A failure that another worker would meet too, or that a person must put right."""
        failure = failure_of(self.run)
        if failure is None or isinstance(failure, TransientError | StoppedError):
            return None
        return type(failure)(f"{self.name} on {self.worker}: {failure}")


class Crew:
    """Leaves with the job, and before the job gives up its lock. A helper's refusal stops the job at once."""

    def __init__(self, attempt: Attempt, work: Handle[Workload]) -> None:
        self.attempt, self.policy = attempt, Policy.load()
        self._work, self._client = work, attempt.client
        self._helpers: list[Helper] = []
        self._refusal: CkptflowError | None = None
        attempt.job.push(self._leave)

    def start(self, deployment_name: str, name: str, **parameters: Any) -> Helper:
        """As `run_deployment` does, but with a task of its own per attempt, which the graph joins to those before."""
        job, parent = self.attempt.job, self.attempt.run
        within = TaskRunContext.get()
        after = within.task_run.id if within else self._work.maker
        task_run = stand_in(self._client, parent.id, name, after)
        common = {
            "recipe": job.recipe.model_dump(mode="json", exclude_defaults=True),
            "ticket": sharing.ticket_for(job, self._work.value).model_dump(mode="json"),
            "parent": self.attempt.as_parent.model_dump(mode="json"),
        }
        run = self._client.create_flow_run_from_deployment(
            deployment(self._client, deployment_name).id,
            parameters=common | parameters,
            name=f"{name} of {parent.name}",
            parent_task_run_id=task_run,
            idempotency_key=str(task_run),
        )
        self._helpers.append(helper := Helper(name, run))
        self.attempt.followed[run.id] = partial(self._hear, helper)
        return helper

    @property
    def bytes_downloaded(self) -> int:
        return sum(Notes.of(helper.run).downloaded for helper in self._helpers)

    def wait(self, until: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            if self.attempt.job.stop.wait(LOOK_SECONDS):
                raise StoppedError("The job was stopped.")

    def dismiss(self, helper: Helper) -> None:
        dismiss(self._client, [helper.run])
        helper.run = self._client.read_flow_run(helper.run.id)

    def _hear(self, helper: Helper, run: FlowRun | None) -> None:
        if helper.state.is_final():
            return
        if not helper.state.is_scheduled():
            helper.waiting_since = time.monotonic()  # a worker that stops hands its runs back
        helper.run = run or helper.run.model_copy(update={"state": Cancelled()})
        if refusal := helper.refusal:
            self._refusal = self._refusal or refusal
            self.attempt.job.stop.set()

    def _leave(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        with suppress(httpx.HTTPError):  # they also stop by themselves, once the job has ended
            dismiss(self._client, [helper.run for helper in self._helpers if not helper.state.is_final()])
        if self._refusal and isinstance(error, StoppedError):
            raise self._refusal


def dismiss_earlier_helpers(attempt: Attempt) -> None:
    unfinished = in_state("SCHEDULED", "PENDING", "RUNNING", "CANCELLING")
    helpers = find_runs(attempt.client, parent_flow_run_id={"any_": [attempt.run.id]}, state=unfinished)
    dismiss(attempt.client, list(helpers))


def dismiss(client: SyncPrefectClient, runs: list[FlowRun]) -> None:
    """Cancel runs, and give them time to stop writing. One whose worker is dead would never answer."""
    message, deadline = "The job no longer needs this run.", time.monotonic() + LEAVING_SECONDS
    asked = set()
    while runs := _unfinished(client, runs):
        late = time.monotonic() > deadline
        for run in runs:
            if late or (run.state and run.state.is_scheduled()):
                client.set_flow_run_state(run.id, Cancelled(message=message))
            elif run.id not in asked:
                client.set_flow_run_state(run.id, Cancelling(message=message))
                asked.add(run.id)
        if late:
            return
        time.sleep(ASK_SECONDS)


def _unfinished(client: SyncPrefectClient, runs: list[FlowRun]) -> list[FlowRun]:
    fresh = find_runs(client, id={"any_": [run.id for run in runs]}) if runs else ()
    return [run for run in fresh if run.state and not run.state.is_final()]
