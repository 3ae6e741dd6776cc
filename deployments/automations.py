"""The automations that notice lost runs, have them retried, and send notifications."""

from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import BlockDocument, StateType
from prefect.events.actions import ChangeFlowRunState, RunDeployment, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound

from ..errors import BadInputError
from ..tasks.client import events
from ..tasks.client.runs import HEARTBEAT_SECONDS, TAG

NOTIFY = "ckptflow-notify"
SILENCE = timedelta(seconds=3 * HEARTBEAT_SECONDS)
PROCESS_START = timedelta(minutes=3)
CONTAINER_START = timedelta(minutes=30)  # a cluster may have to add a node and pull the image
RUN_EVENT = "prefect.flow-run."


def recover_crashes(client: SyncPrefectClient, job: UUID, recovery: UUID, *, starts_quickly: bool) -> None:
    lost = f"No heartbeat came for {SILENCE.seconds} s: its worker was killed or cut off."
    _crash_silent_runs(client, "ckptflow-lost-runs", ["Running", "heartbeat"], SILENCE, lost)
    start = PROCESS_START if starts_quickly else CONTAINER_START
    unstarted = f"A worker took the run, but had not started it after {start.seconds} s."
    _crash_silent_runs(client, "ckptflow-unstarted-runs", ["Pending", "Submitting"], start, unstarted)
    trigger = {
        "expect": [f"{RUN_EVENT}Crashed"],
        "match_related": {"prefect.resource.id": f"prefect.deployment.{job}"},
        "for_each": ["prefect.resource.id"],
    }
    _put(
        client,
        "ckptflow-retry-crashes",
        trigger,
        RunDeployment(source="selected", deployment_id=recovery, parameters=None, job_variables=None),
    )


def _crash_silent_runs(client: SyncPrefectClient, name: str, after: list[str], within: timedelta, why: str) -> None:
    """Only runs with our tag: others on the same server may send no heartbeats."""
    trigger = {
        "match": {"prefect.resource.id": f"{RUN_EVENT}*"},
        "match_related": {"prefect.resource.id": f"prefect.tag.{TAG}"},
        "for_each": ["prefect.resource.id"],
        "after": [RUN_EVENT + event for event in after],
        "expect": [f"{RUN_EVENT}*"],
        "posture": "Proactive",
        "within": within,
    }
    _put(client, name, trigger, ChangeFlowRunState(name=None, state=StateType.CRASHED, message=why, force=False))


def notify_through(client: SyncPrefectClient, block: str | None) -> None:
    if block is None:
        for automation in client.read_automations_by_name(NOTIFY):
            client.delete_automation(automation.id)
        return
    document = find_block(client, block)
    if not document.block_schema or "notify" not in document.block_schema.capabilities:
        raise BadInputError(f"The block {block} cannot send notifications.")
    action = SendNotification(
        block_document_id=document.id,
        subject="ckptflow: {{ event.payload.name }} {{ event.payload.outcome }}",
        body="{{ event.payload.source }} to {{ event.payload.destination }} {{ event.payload.outcome }}. "
        "{{ event.payload.cause }} {{ event.payload.url }}",
    )
    _put(client, NOTIFY, {"expect": [events.COMPLETED, events.FAILED], "for_each": ["prefect.resource.id"]}, action)


def find_block(client: SyncPrefectClient, slug: str) -> BlockDocument:
    kind, _, name = slug.partition("/")
    if not kind or not name:
        raise BadInputError(f"Name the block {slug} with its type, as in slack-webhook/alerts.")
    try:
        return client.read_block_document_by_name(name, kind, include_secrets=False)
    except ObjectNotFound:
        raise BadInputError(f"The Prefect server has no block {slug}. Create it in the UI, under Blocks.") from None


def _put(client: SyncPrefectClient, name: str, trigger: dict[str, Any], action: Any) -> None:
    """Names need not be unique in Prefect, so creating twice would act twice."""
    automation = AutomationCore(
        name=name,
        description="Written by ckptflow deploy.",
        trigger=EventTrigger.model_validate(trigger),
        actions=[action],
    )
    if existing := client.read_automations_by_name(name):
        whole = automation.model_dump(exclude={"owner_resource"})  # an update leaves out the fields that are unset
        client.update_automation(
            existing[0].id, AutomationCore.model_validate(whole | {"enabled": existing[0].enabled})
        )
    else:
        client.create_automation(automation)
