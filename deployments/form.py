"""The schemas from which Prefect's UI draws a run's form, and by which the server checks its parameters."""

from copy import deepcopy
from typing import Any, NamedTuple

from prefect import Flow

from ..pipeline.recipe.form_words import title
from ..pipeline.recipe.locations import FIELDS, MAY_BE_HUB_NAMES
from ..storage.spelling import HUB_HOST, REPOSITORY, SECRET


class Shape(NamedTuple):
    """What a text field takes. The server checks it at once, and the stricter validators run only on the worker."""

    pattern: str
    expected: str
    help: str = ""


WHOLE = rf"(/|~|s3://|hf://|https://{HUB_HOST}/).*"
PATH_HELP = "A path starts with /, since a worker opens it."
PLACE = Shape(WHOLE, "A path that starts with /, or an s3:// or hf:// address", PATH_HELP)
READABLE = Shape(
    rf"{WHOLE}|{REPOSITORY}([/@].*)?", "A path that starts with /, an s3:// address, or org/name on the Hub", PATH_HELP
)
SIZE = Shape(r"[0-9]+(\.[0-9]+)? ?([KMGTkmgt]([Ii]?[Bb])?|[Bb])?", "A size such as 512MB or 2GiB")
SHAPES = {
    **{name: READABLE if name in MAY_BE_HUB_NAMES else PLACE for name in FIELDS},
    **dict.fromkeys(("memory", "max_shard_size", "max_size"), SIZE),
    "layers": Shape(r"[0-9]+( *[,-] *[0-9]+)*", "A count such as 4, or a list such as 0-2,31"),
}

FORMS = {"convert": "Recipe", "watch": "Watch"}  # those that people fill in

NO_SECRET = {"not": {"type": "string", "pattern": SECRET}}
CLEAN_RECIPE = {"properties": dict.fromkeys(FIELDS, NO_SECRET)}
CLEAN_WATCH = {"properties": {"sources": {"items": NO_SECRET}, "recipes": {"items": CLEAN_RECIPE}}}
CLEAN = {"Recipe": CLEAN_RECIPE, "Watch": CLEAN_WATCH}
# Of a failed pattern the server quotes the pattern and the value. Of a `const` it says only that this was expected.
REFUSAL = {"const": "A location without a password, token or signed query"}


def schema(flow: Flow[..., Any]) -> dict[str, Any]:
    whole = deepcopy(flow.parameters.model_dump_for_openapi())
    for name, model in whole.get("definitions", {}).items():
        if name in CLEAN:
            model |= {"if": CLEAN[name], "else": REFUSAL}
        if name == FORMS.get(flow.name):
            _lay_out(model["properties"], model["required"])
    return whole


def _lay_out(fields: dict[str, Any], required: list[str]) -> None:
    for position, name in enumerate(fields):
        field = fields[name] = _input(fields[name]) | {"title": title(name), "position": position}
        if shape := SHAPES.get(name):
            pattern = rf"^\s*({shape.pattern}){'' if name in required else '?'}\s*$"
            field |= {"if": {"pattern": pattern}, "else": {"const": shape.expected}}
            field["description"] = f"{shape.help} {field['description']}".strip()


def _input(field: dict[str, Any]) -> dict[str, Any]:
    """For `X | None = None` the UI shows no input until a tab is clicked. For a plain X the server accepts null too."""
    if "anyOf" not in field:
        return field
    kinds: list[dict[str, Any]] = [kind for kind in field["anyOf"] if kind["type"] != "null"]
    described = {"description": field["description"]}
    if len(kinds) > 1:
        count, selection = kinds
        tabs = [count | {"title": "Count", "minimum": 1}, selection | {"title": "List"}]
    elif "enum" in kinds[0]:  # null must stay allowed, and among the choices it would turn them into a text box
        tabs = [kinds[0] | {"title": "Choose"}]
    else:
        return described | kinds[0]
    return described | {"anyOf": [*tabs, {"type": "null", "title": "Default"}]}
