"""The automation that sends notifications."""

from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import BlockDocument
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound

from ..errors import BadInputError
from ..tasks.client import events

NOTIFY = "ckptflow-notify"
# Release 0.1.0 wrote these. They would take runs for lost that send their heartbeats as labels.
RETIRED = ("ckptflow-lost-runs", "ckptflow-unstarted-runs", "ckptflow-retry-crashes")


def remove(client: SyncPrefectClient, *names: str) -> None:
    for name in names:
        for automation in client.read_automations_by_name(name):
            client.delete_automation(automation.id)


def notify_through(client: SyncPrefectClient, block: str | None) -> None:
    if block is None:
        remove(client, NOTIFY)
        return
    document = find_block(client, block)
    if not document.block_schema or "notify" not in document.block_schema.capabilities:
        raise BadInputError(f"The block {block} cannot send notifications.")
    action = SendNotification(
        block_document_id=document.id,
        subject="ckptflow: {{ event.payload.name }} {{ event.payload.outcome }}",
        body="{{ event.payload.source }} to {{ event.payload.destination }} {{ event.payload.outcome }}. "
        "{{ event.payload.cause }}{% for text in event.payload.warnings %}Warning: {{ text }} {% endfor %} "
        "{{ event.payload.url }}",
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
