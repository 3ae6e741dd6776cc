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
NEIGHBOURS = re.compile(r"(?<![^\s(])--(?P<name>[a-z][a-z-]*) (?P<word>[\w-]*\w)(?= --[a-z])")
SENTENCE_START = re.compile(r"(^|\. )$")
SENTENCE_WORDS = ("", "to", "or", "and", "is", "would", "carries", "matches")
HAZARD = "|".join(get_args(HazardName))
MORE_HAZARDS = re.compile(rf"(?:{HAZARD})( --allow (?:{HAZARD}))+")


def title(field: str) -> str:
    return TITLES.get(field, field.replace("_", " ").capitalize())


def in_form_words(text: str) -> str:
    """`Pass --overwrite` becomes `Switch on Overwrite`. Flags of a worker, or of another program, stay."""
    text = MORE_HAZARDS.sub(lambda listed: listed[0].replace(" --allow ", " and "), text)
    return FLAG.sub(_reworded, NEIGHBOURS.sub(_joined, text))


def _joined(found: re.Match[str]) -> str:
    field = found["name"].replace("-", "_")
    return f"{found[0]} and" if field in Recipe.model_fields and _is_value(field, found["word"]) else found[0]


def _reworded(found: re.Match[str]) -> str:
    field, verb, rest = found["name"].replace("-", "_"), found["verb"] or "", found["value"] or ""
    if field not in Recipe.model_fields:
        return f"{found[0].removesuffix(rest)}{_continued(rest)}"
    name, is_switch = title(field), Recipe.model_fields[field].annotation is bool
    has_value, rest = _is_value(field, found["word"] or ""), _continued(rest)
    if verb in ("with", "as"):
        return f"{verb} {name} set to{rest}" if has_value else f"{verb} {'' if is_switch else 'the field '}{name}{rest}"
    if not verb and (field == "set" or not has_value):
        article = "The" if SENTENCE_START.search(found.string, 0, found.start()) else "the"
        return f"{article} config change{rest}" if has_value else f"{article} field {name}{rest}"
    if verb.lower() == "leave out":
        action = "switch off" if is_switch else "clear"
    elif verb and (is_switch or has_value or not rest):
        action, rest = "switch on" if is_switch else "set", f" to{rest}" if has_value else rest
    else:
        action = verb
    return f"{action.capitalize() if verb[:1].isupper() else action} {name}{rest}".lstrip()


def _continued(rest: str) -> str:
    """The word after a flag may be another flag."""
    return FLAG.sub(_reworded, rest)


def _is_value(field: str, word: str) -> bool:
    """Whether the word after a flag belongs to it, and not to the sentence."""
    kinds: list[Any] = [Recipe.model_fields[field].annotation]
    for kind in kinds:
        kinds.extend(get_args(kind))
    is_free = field in ("include", "exclude", "model_type", "set") and word not in SENTENCE_WORDS
    return is_free or word in kinds or word[:1].isdigit() or "/" in word


def blamed(text: str, fields: Mapping[str, Any]) -> str:
    """A refusal of a location starts with the title of the field that holds it."""
    named = places_in(text, fields)
    return f"{title(named[0])}: {text}" if len(named) == 1 and title(named[0]) not in text else text


def places_in(text: str, fields: Mapping[str, Any]) -> list[str]:
    """The fields whose location the text names."""
    given = {name: place for name in FIELDS if isinstance(place := fields.get(name), str) and place.strip()}
    return [name for name, place in given.items() if re.search(rf"{re.escape(place.strip())}(?![\w/-])", text)]
