"""The recover flow, which Prefect runs whenever a deployed job has crashed. Prefect itself retries no crash."""

from datetime import UTC, datetime, timedelta
from itertools import takewhile

from prefect import flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.states import AwaitingRetry, Cancelled, Failed

from ..errors import TransientError
from ..tasks.client.events import announce
from ..tasks.client.policy import Policy
from ..tasks.client.runs import CONVERT, TAG, Notes, deployment, find_runs, in_state
from ..tasks.client.schedules import drop_overdue_runs
from ..tasks.support import run_log

BACKOFF = timedelta(seconds=30)  # for each crash but the first
UNANSWERED_CANCEL = timedelta(minutes=10)


@flow(name="recover", persist_result=False)
def recover() -> None:
    """Schedule crashed jobs again, and fail those that have crashed too often."""
    limit = Policy.load().crash_retries
    with get_client(sync_client=True) as client:
        drop_overdue_runs(client)
        jobs = {"any_": [deployment(client, CONVERT).id]}
        for run in list(find_runs(client, deployment_id=jobs, state=in_state("CRASHED"))):
            run_log().info("%s: %s", run.name, settle(client, run, limit))
        for run in list(find_runs(client, tags={"all_": [TAG]}, state=in_state("CANCELLING"))):
            if run.state and datetime.now(UTC) - run.state.timestamp > UNANSWERED_CANCEL:
                client.set_flow_run_state(run.id, Cancelled(message="Its worker never answered."))


def settle(client: SyncPrefectClient, run: FlowRun, limit: int) -> str:
    """`run_count` misses a run that dies before it starts, so states are counted: those since a person last retried."""
    states = sorted(client.read_flow_run_states(run.id), key=lambda state: state.timestamp, reverse=True)
    if not states[0].is_crashed():
        return "it has moved on."
    since_retry = takewhile(lambda state: state.is_crashed() or not state.is_final(), states)
    crashes = sum(state.is_crashed() for state in since_retry)
    if crashes <= limit:
        message = f"Retry {crashes} of {limit} after a crash."
        when = datetime.now(UTC) + BACKOFF * (crashes - 1)
        client.set_flow_run_state(run.id, AwaitingRetry(scheduled_time=when, message=message))
        return message
    message = f"Gave up after crash {crashes}. {states[0].message or ''}".strip()
    notes = Notes.of(run)
    failed: State[None] = Failed(message=message)
    notes.failed_with(TransientError(message))
    notes.store(client, run.id)
    client.set_flow_run_state(run.id, failed)
    announce(run, failed)
    return message
