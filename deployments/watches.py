"""Each watch is a deployment of the watch flow, with a cron schedule."""

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from pydantic import ValidationError

from ..errors import BadInputError
from ..flows.watch import TAG_PREFIX, watch_releases
from ..pipeline.job import find_cache_dir
from ..tasks.client.ledger import Ledger
from ..tasks.client.policy import Policy
from ..tasks.client.runs import CONVERT, deployment, find_runs, in_state
from ..watch.definition import Watch
from ..watch.tick import Finding, Tick
from .register import apply, watch_deployments


def add(client: SyncPrefectClient, watch: Watch, cron: str, timezone: str) -> list[Finding]:
    """A watch of that name is replaced, and what it has converted is remembered unless the new one backfills."""
    try:
        schedule = {"slug": "tick", "active": True, "schedule": CronSchedule(cron=cron, timezone=timezone)}
    except ValidationError as error:
        raise BadInputError(
            f"--cron '{cron}' --timezone {timezone}: {error.errors()[0]['msg'].removeprefix('Value error, '):.100}"
        ) from None
    deployment(client, CONVERT)
    ledger = Ledger(client, watch.name)
    if watch.backfill or watch.name not in {item.name for item in watch_deployments(client)}:
        ledger.clear()
    look = Tick(watch, ledger.read(), find_cache_dir())
    look.begin()
    ledger.add(look.marks)
    apply(
        client,
        watch_releases,
        watch.name,
        "cpu",
        Policy.load(),
        schedule=schedule,
        parameters={"watch": watch.model_dump(exclude_none=True)},
    )
    return look.findings


def find(client: SyncPrefectClient, name: str) -> DeploymentResponse:
    known = {item.name: item for item in watch_deployments(client)}
    if name not in known:
        raise BadInputError(f"There is no watch {name}. ckptflow watch list shows them.")
    return known[name]


def watch_of(stored: DeploymentResponse) -> Watch:
    try:
        return Watch.model_validate(stored.parameters.get("watch"))
    except ValidationError:
        raise BadInputError(f"The watch {stored.name} was edited, or added by a newer release. Add it again.") from None


def name_on(run: FlowRun) -> str | None:
    """The watch that started a job."""
    return next((tag.removeprefix(TAG_PREFIX) for tag in run.tags if tag.startswith(TAG_PREFIX)), None)


def last_tick(client: SyncPrefectClient, stored: DeploymentResponse) -> FlowRun | None:
    """The last scheduled one that has ended. Its state's message is its outcome, in one line."""
    ended = in_state("COMPLETED", "FAILED", "CRASHED")
    return next(find_runs(client, deployment_id={"any_": [stored.id]}, state=ended), None)


def remove(client: SyncPrefectClient, name: str) -> None:
    client.delete_deployment(find(client, name).id)
    Ledger(client, name).clear()
