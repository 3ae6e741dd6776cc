"""What scheduled flows share."""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice

from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound

from .runs import find_runs, in_state

KEPT_RUNS = 100
MOST_DELETED = 50  # of those that have ended, so that a long history does not hold up one run


def tidy_runs(client: SyncPrefectClient) -> None:
    """Delete the deployment's old runs, with their logs, and those that piled up while no worker was free.

    The one that is starting does the work of them all.
    """
    context = FlowRunContext.get()
    if not context or not context.flow_run or not context.flow_run.deployment_id:
        return
    same = {"any_": [context.flow_run.deployment_id]}
    overdue = find_runs(
        client,
        deployment_id=same,
        state=in_state("SCHEDULED"),
        next_scheduled_start_time={"before_": datetime.now(UTC)},
    )
    ended = find_runs(client, deployment_id=same, state=in_state("COMPLETED", "FAILED", "CRASHED", "CANCELLED"))
    for run in [*overdue, *islice(ended, KEPT_RUNS, KEPT_RUNS + MOST_DELETED)]:
        with suppress(ObjectNotFound):
            client.delete_flow_run(run.id)
