"""The schemas from which Prefect's UI draws a run's form, and by which the server checks its parameters."""

from copy import deepcopy
from typing import Any

from prefect import Flow

from ..flows.convert import convert
from ..pipeline.recipe.locations import FIELDS
from ..storage.spelling import HUB_HOST, REPOSITORY, SECRET

# The server checks these at once. The recipe's own validators, which are stricter, run only on the worker.
WHOLE_LOCATION = rf"^(/|~|s3://|hf://|https://{HUB_HOST}/)"
READABLE = rf"{WHOLE_LOCATION}|^{REPOSITORY}([/@].*)?$"
SIZE = r"^[0-9]+(\.[0-9]+)? ?([KMGTkmgt]([Ii]?[Bb])?|[Bb])?$"
PATTERNS = {
    "source": READABLE,
    "tokenizer": READABLE,
    "lora": READABLE,
    "base": READABLE,
    "destination": WHOLE_LOCATION,
    "config": WHOLE_LOCATION,
    "staging": WHOLE_LOCATION,
    "memory": SIZE,
    "max_shard_size": SIZE,
    "layers": r"^ *[0-9]+( *[,-] *[0-9]+)* *$",
}
TITLES = {
    "to": "Format",
    "tp": "TP",
    "pp": "PP",
    "ep": "EP",
    "etp": "ETP",
    "pp_split_rank": "PP split rank",
    "dtype": "Data type",
    "crc": "CRC",
    "lora": "LoRA adapter",
}


NO_SECRET = {"not": {"type": "string", "pattern": SECRET}}
CLEAN_RECIPE = {"properties": dict.fromkeys(FIELDS, NO_SECRET)}
CLEAN_WATCH = {"properties": {"sources": {"items": NO_SECRET}, "recipes": {"items": CLEAN_RECIPE}}}
CLEAN = {"Recipe": CLEAN_RECIPE, "Watch": CLEAN_WATCH}
# The server quotes a value that fails a pattern. Of a `const` it says only that this was expected.
REFUSAL = {"const": "A location without a password, token or signed query"}


def schema(flow: Flow[..., Any]) -> dict[str, Any]:
    whole = deepcopy(flow.parameters.model_dump_for_openapi())
    for name, model in whole.get("definitions", {}).items():
        if name in CLEAN:
            model |= {"if": CLEAN[name], "else": REFUSAL}
    if flow is convert:
        _lay_out(whole["definitions"]["Recipe"]["properties"])
    return whole


def _lay_out(fields: dict[str, Any]) -> None:
    for position, name in enumerate(fields):
        title = TITLES.get(name, name.replace("_", " ").capitalize())
        fields[name] = _input(fields[name], PATTERNS.get(name)) | {"title": title, "position": position}


def _input(field: dict[str, Any], pattern: str | None) -> dict[str, Any]:
    """For `X | None = None` the UI shows no input until a tab is clicked. For a plain X the server accepts null too."""
    text = {"pattern": pattern} if pattern else {}
    if "anyOf" not in field:
        return field | text
    kinds: list[dict[str, Any]] = [kind for kind in field["anyOf"] if kind["type"] != "null"]
    described = {"description": field["description"], **text}
    if len(kinds) > 1:
        count, selection = kinds
        tabs = [count | {"title": "Count", "minimum": 1}, selection | {"title": "List"}]
    elif "enum" in kinds[0]:  # null must stay allowed, and among the choices it would turn them into a text box
        tabs = [kinds[0] | {"title": "Choose"}]
    else:
        return described | kinds[0]
    return described | {"anyOf": [*tabs, {"type": "null", "title": "Default"}]}
