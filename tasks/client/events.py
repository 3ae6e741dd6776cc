"""The events that say how a job ended for good. A crash that will be retried is not such an end."""

from typing import Any

from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.utilities.urls import url_for

from ...errors import printable
from .runs import recipe_fields

COMPLETED = "ckptflow.job.completed"
FAILED = "ckptflow.job.failed"
PREFECT_PREAMBLE = "Flow run encountered an exception: "


def announce(run: FlowRun, state: State[Any]) -> None:
    recipe = recipe_fields(run)
    emit_event(
        COMPLETED if state.is_completed() else FAILED,
        resource={"prefect.resource.id": f"ckptflow.job.{run.id}", "prefect.resource.name": run.name},
        payload={
            "run": str(run.id),
            "name": run.name,
            "outcome": "completed" if state.is_completed() else "failed",
            "source": printable(str(recipe.get("source", ""))),
            "destination": printable(str(recipe.get("destination", ""))),
            "cause": "" if state.is_completed() else printable(state.message or "").removeprefix(PREFECT_PREAMBLE),
            "url": url_for(run) or "",
        },
    )
