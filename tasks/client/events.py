"""The events that say how a job ended for good. A crash that will be retried is not such an end."""

from typing import Any

from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.utilities.urls import url_for

from ...errors import printable
from ...pipeline.run.result import Result
from .runs import recipe_fields, shorten

COMPLETED = "ckptflow.job.completed"
FAILED = "ckptflow.job.failed"


def announce(run: FlowRun, state: State[Any], result: Result | None = None) -> None:
    """A dry run that passes has made nothing that an automation could use."""
    if result and result.dry_run:
        return
    recipe = recipe_fields(run)
    emit_event(
        COMPLETED if result else FAILED,
        resource={"prefect.resource.id": f"ckptflow.job.{run.id}", "prefect.resource.name": run.name},
        payload={
            "run": str(run.id),
            "name": run.name,
            "outcome": "completed" if result else "failed",
            "source": printable(str(recipe.get("source", ""))),
            "destination": printable(result.destination if result else str(recipe.get("destination", ""))),
            "cause": "" if result else printable(state.message or ""),
            "warnings": [shorten(printable(text)) for text in result.report.warnings] if result else [],
            "url": url_for(run) or "",
        },
    )
