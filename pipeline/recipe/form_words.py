"""Messages name options as flags. Someone who filled in the form knows them by their titles."""

import re
from collections.abc import Mapping
from typing import Any, get_args

from ...hazards import HazardName
from . import Recipe
from .locations import FIELDS

TITLES = {
    "to": "Format",
    "tp": "TP",
    "pp": "PP",
    "ep": "EP",
    "etp": "ETP",
    "pp_split_rank": "PP split rank",
    "dtype": "Data type",
    "set": "Config changes",
    "crc": "CRC",
    "lora": "LoRA adapter",
}
FLAG = re.compile(
    r"(?<![^\s(])(?:(?P<verb>[Pp]ass|[Gg]ive|[Uu]se|[Tt]ry|[Ll]eave out|with|as) )?--(?P<name>[a-z][a-z-]*)(?![\w/=-])"
    r"(?P<value> (?P<word>'[^']*'|\S+?)(?=[.,:;)]?(?:\s|$)))?"
)
HAZARD = "|".join(get_args(HazardName))
MORE_HAZARDS = re.compile(rf"(?:{HAZARD})( --allow (?:{HAZARD}))+")


def title(field: str) -> str:
    return TITLES.get(field, field.replace("_", " ").capitalize())


def in_form_words(text: str) -> str:
    """`Pass --overwrite` becomes `Switch on Overwrite`. Flags of a worker, or of another program, stay."""
    text = MORE_HAZARDS.sub(lambda listed: listed[0].replace(" --allow ", " and "), text)
    return FLAG.sub(_reworded, text)


def _reworded(found: re.Match[str]) -> str:
    field, verb, rest = found["name"].replace("-", "_"), found["verb"] or "", found["value"] or ""
    if field not in Recipe.model_fields:
        return f"{found[0].removesuffix(rest)}{in_form_words(rest)}"
    name, is_switch = title(field), Recipe.model_fields[field].annotation is bool
    has_value, rest = _is_value(field, found["word"] or ""), in_form_words(rest)
    if verb in ("with", "as"):
        return f"{verb} {name} set to{rest}" if has_value else f"{verb} {'' if is_switch else 'the field '}{name}{rest}"
    if verb.lower() == "leave out":
        action = "switch off" if is_switch else "clear"
    elif verb and (is_switch or has_value or not rest):
        action, rest = "switch on" if is_switch else "set", f" to{rest}" if has_value else rest
    else:
        action = verb
    return f"{action.capitalize() if verb[:1].isupper() else action} {name}{rest}".lstrip()


def _is_value(field: str, word: str) -> bool:
    """Whether the word after a flag belongs to it, and not to the sentence."""
    kinds: list[Any] = [Recipe.model_fields[field].annotation]
    for kind in kinds:
        kinds.extend(get_args(kind))
    is_free = field in ("include", "exclude", "model_type") and word not in ("", "to", "or", "and")
    return is_free or word in kinds or word[:1].isdigit()


def blamed(text: str, fields: Mapping[str, Any]) -> str:
    """A refusal of a location starts with the title of the field that holds it."""
    given = {name: place for name in FIELDS if isinstance(place := fields.get(name), str) and place.strip()}
    named = [name for name, place in given.items() if re.search(rf"{re.escape(place.strip())}(?![\w/-])", text)]
    return f"{title(named[0])}: {text}" if len(named) == 1 and title(named[0]) not in text else text
