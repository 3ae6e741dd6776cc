"""What scheduled flows share."""

from contextlib import suppress
from datetime import UTC, datetime

from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound

from .runs import find_runs, in_state


def drop_overdue_runs(client: SyncPrefectClient) -> None:
    """Ticks pile up while no worker is free. The one that is starting does the work of them all."""
    context = FlowRunContext.get()
    if not context or not context.flow_run or not context.flow_run.deployment_id:
        return
    overdue = find_runs(
        client,
        deployment_id={"any_": [context.flow_run.deployment_id]},
        state=in_state("SCHEDULED"),
        next_scheduled_start_time={"before_": datetime.now(UTC)},
    )
    for run in list(overdue):
        with suppress(ObjectNotFound):
            client.delete_flow_run(run.id)
