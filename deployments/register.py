"""Registers the work pools and deployments. What is not named again stays as it is."""

from dataclasses import dataclass, field
from datetime import timedelta
from importlib.metadata import version
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter
from prefect.client.schemas.objects import WorkPool
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import IntervalSchedule
from prefect.client.schemas.sorting import DeploymentSort
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker

from ..flows.convert import convert
from ..flows.helpers import check_share, gpu_preflight, gpu_validate, write_share
from ..flows.recover import recover
from ..flows.watch import FLOW_NAME
from ..tasks.client.policy import Policy
from ..tasks.client.runs import LOG_BATCH_SECONDS, POOLS, TAG, Kind
from . import automations, form

# Prefect's default command starts a supervisor first, which doubles the time until a run begins.
COMMAND = "python -m prefect.engine"
PRIORITY_QUEUE = "priority"  # short runs, and those that a running job waits for, go before new jobs
NO_BLOCK = "none"


@dataclass(frozen=True)
class Changes:
    """`limits` of 0 lift a pool's concurrency limit. `policy` holds fields of `Policy`."""

    limits: dict[Kind, int] = field(default_factory=dict)
    policy: dict[str, Any] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    notify: str | None = None


def register(client: SyncPrefectClient, changes: Changes) -> list[WorkPool]:
    policy = Policy.load()
    for block in set(changes.secrets.values()) - {NO_BLOCK}:
        automations.find_block(client, f"secret/{block}")
    secrets = {name: block for name, block in (policy.secrets | changes.secrets).items() if block != NO_BLOCK}
    policy = policy.model_copy(update=changes.policy | {"secrets": secrets})
    if changes.notify:
        automations.notify_through(client, None if changes.notify == NO_BLOCK else changes.notify)
    policy.store()

    pools = [_register_pool(client, kind, changes.limits.get(kind)) for kind in POOLS]
    apply(client, convert, "default", "cpu", policy, queue="default")
    apply(client, write_share, "default", "cpu", policy)
    apply(client, check_share, "default", "cpu", policy)
    apply(client, gpu_preflight, "default", "gpu", policy)
    apply(client, gpu_validate, "default", "gpu", policy, queue="default")
    # A process pool's own workers recover its jobs. The flow is for Prefect's workers, which do not.
    every = timedelta(hours=1) if pools[0].type == "process" else timedelta(minutes=1)
    apply(
        client,
        recover,
        "default",
        "cpu",
        policy,
        schedule={"slug": "sweep", "schedule": IntervalSchedule(interval=every)},
    )
    automations.remove(client, *automations.RETIRED)
    for watch in watch_deployments(client):
        client.update_deployment(watch.id, DeploymentUpdate(job_variables=_job_variables(policy)))
    return pools


def apply(
    client: SyncPrefectClient,
    flow: Flow[..., Any],
    name: str,
    kind: Kind,
    policy: Policy,
    *,
    queue: str = PRIORITY_QUEUE,
    schedule: dict[str, Any] | None = None,
    parameters: dict[str, Any] | None = None,
) -> UUID:
    """The entry point is a module path, so a worker needs the installed package and no checkout."""
    fields: dict[str, Any] = {
        "entrypoint": f"{flow.fn.__module__}.{flow.fn.__name__}",
        "description": flow.description,
        "work_pool_name": POOLS[kind],
        "work_queue_name": queue,
        "job_variables": _job_variables(policy),
        "tags": [TAG],
        "version": version("ckptflow"),
        "parameters": parameters or {},
        "parameter_openapi_schema": form.schema(flow),
        "enforce_parameter_schema": True,
    }
    try:
        known = client.read_deployment_by_name(f"{flow.name}/{name}").id
    except ObjectNotFound:
        schedules = [DeploymentScheduleCreate(**schedule)] if schedule else []
        return client.create_deployment(client.create_flow_from_name(flow.name), name, schedules=schedules, **fields)
    if schedule:
        fields["schedules"] = [schedule]
    client.update_deployment(known, DeploymentUpdate(**fields))
    return known


def _job_variables(policy: Policy) -> dict[str, Any]:
    """The worker fills in each block as it starts a run, so no secret is stored with a deployment or a run."""
    secrets = {name: f"{{{{ prefect.blocks.secret.{block} }}}}" for name, block in policy.secrets.items()}
    return {"env": {"PREFECT_LOGGING_TO_API_BATCH_INTERVAL": str(LOG_BATCH_SECONDS), **secrets}}


def _register_pool(client: SyncPrefectClient, kind: Kind, limit: int | None) -> WorkPool:
    """A pool that exists keeps its type and template, so that it can be a Kubernetes pool."""
    name = POOLS[kind]
    try:
        client.read_work_pool(name)
    except ObjectNotFound:
        template = ProcessWorker.get_default_base_job_template()
        template["variables"]["properties"]["command"]["default"] = COMMAND
        description = f"Join it with `ckptflow worker {kind}`."
        client.create_work_pool(
            WorkPoolCreate(name=name, type="process", base_job_template=template, description=description)
        )
    if limit is not None:
        client.update_work_pool(name, WorkPoolUpdate(concurrency_limit=limit or None))
    if PRIORITY_QUEUE not in {queue.name for queue in client.read_work_queues(work_pool_name=name)}:
        client.create_work_queue(PRIORITY_QUEUE, priority=1, work_pool_name=name)
    return client.read_work_pool(name)


def watch_deployments(client: SyncPrefectClient) -> list[DeploymentResponse]:
    of_flow = FlowFilter.model_validate({"name": {"any_": [FLOW_NAME]}})
    ours = DeploymentFilter.model_validate({"tags": {"all_": [TAG]}})
    found: list[DeploymentResponse] = []
    while page := client.read_deployments(
        flow_filter=of_flow, deployment_filter=ours, sort=DeploymentSort.NAME_ASC, offset=len(found)
    ):
        found += page
    return found
