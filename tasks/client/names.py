"""Tells a run's name that Prefect made up from one that somebody chose. Prefect does not record which it is."""

import re
from collections.abc import Callable
from typing import Any, cast

from coolname.data import config
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext

# The first messages of a quick run and of a scheduled one, which the server names.
WITHOUT_THE_FORM = ("Run from the Prefect UI", "Flow run scheduled")
# The form suggests one of these, and an animal.
SUGGESTED = re.compile(
    r"(Awesome|Rustic|Small|Gorgeous|Fantastic|Sleek|Intelligent|Unbranded|Refined|Licensed|Generic|Practical"
    r"|Ergonomic|Handcrafted|Tasty|Handmade|Incredible)-[A-Z][a-zñ]{1,5}"
)


def has_made_up_name() -> bool:
    """Of the current run."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    client, run = cast(SyncPrefectClient, context.client), context.flow_run
    return is_made_up(run.name, lambda: client.read_flow_run_states(run.id)[0].message)


def is_made_up(name: str, first_message: Callable[[], str | None]) -> bool:
    """The server may draw `tiny-llama`, but never for a run from the form, which its first message shows."""
    adjective, _, animal = name.partition("-")
    if _is_listed(adjective, "adj_any") and _is_listed(animal, "subj"):
        message = first_message()
        return message is None or message.startswith(WITHOUT_THE_FORM)
    return bool(SUGGESTED.fullmatch(name))


def _is_listed(word: str, group: str) -> bool:
    """In the lists from which the server draws its names."""
    listed = cast(dict[str, Any], config[group])
    return word in listed.get("words", ()) or any(_is_listed(word, own) for own in listed.get("lists", ()))
