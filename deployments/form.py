"""The schema from which Prefect's UI draws the run form, and by which the server checks a recipe."""

from copy import deepcopy
from typing import Any

from ..flows.convert import convert
from ..storage.spelling import HUB_HOST, REPOSITORY

# The server checks these at once. The recipe's own validators, which are stricter, run only on the worker.
WHOLE_LOCATION = rf"^(/|~|s3://|hf://|https://{HUB_HOST}/)"
READABLE = rf"{WHOLE_LOCATION}|^{REPOSITORY}([/@].*)?$"
SIZE = r"^[0-9]+(\.[0-9]+)? ?([KMGTkmgt]([Ii]?[Bb])?|[Bb])?$"
PATTERNS = {
    "source": READABLE,
    "tokenizer": READABLE,
    "lora": READABLE,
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
    "pp_split_rank": "PP split rank",
    "dtype": "Data type",
    "crc": "CRC",
    "lora": "LoRA adapter",
}


def schema() -> dict[str, Any]:
    whole = deepcopy(convert.parameters.model_dump_for_openapi())
    fields = whole["definitions"]["Recipe"]["properties"]
    for position, name in enumerate(fields):
        title = TITLES.get(name, name.replace("_", " ").capitalize())
        fields[name] = _input(fields[name], PATTERNS.get(name)) | {"title": title, "position": position}
    return whole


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
