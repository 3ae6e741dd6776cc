"""Recipes as people write them in files: with misspelt keys, and a destination such as `s3://m/{name}/tp{tp}`."""

import difflib
import re
from collections.abc import Collection, Mapping
from string import Formatter
from typing import Any

from pydantic import ValidationError

from ...errors import BadInputError
from . import Recipe
from .locations import FIELDS, require_no_password, short_name

SOURCE_FACTS = ("name", "org", "revision")
PARALLEL_SIZES = ("tp", "pp", "ep", "etp")
STATED_IN_NAMES = (*PARALLEL_SIZES, "layers", "experts", "to", "dtype", "quantize")
SYNONYMS = {"src": "source", "model": "source", "dst": "destination", "output": "destination", "format": "to"}
LISTS = ("include", "exclude", "allow", "set")
MACHINE_SETTINGS = ("cache_dir", "native_python", "trust_remote_code")


def checked_keys(mapping: Any, known: Collection[str], where: str) -> dict[str, Any]:
    """The mapping, with keys such as `max-shard-size` spelt as fields. An empty section counts as an empty mapping."""
    if not isinstance(mapping, Mapping | None):
        raise BadInputError(f"{where} must be a mapping of `key: value` lines, not {mapping!r:.60}.")
    found: dict[str, Any] = {}
    for written, value in (mapping or {}).items():
        key = str(written).replace("-", "_")
        if key not in known:
            raise BadInputError(f"{where} has the unknown key {written}. {_suggestion(key, known)}")
        if key in found:
            raise BadInputError(f"{where} has {key} twice.")
        found[key] = value
    return found


def _suggestion(key: str, known: Collection[str]) -> str:
    if key in MACHINE_SETTINGS:
        return f"That is a setting of the machine: pass --{key.replace('_', '-')} to the command or the worker."
    if key in Recipe.model_fields and "defaults" in known:
        return "Put it under defaults, or in a job."
    spellings = {name: name for name in known} | {word: name for word, name in SYNONYMS.items() if name in known}
    if close := difflib.get_close_matches(key.lower().removesuffix("s"), spellings, n=1):
        return f"Did you mean {spellings[close[0]]}?"
    return f"Choose from {', '.join(known)}."


def placeholders(template: str) -> set[str]:
    try:
        parts = [(name, spec, flag) for _, name, spec, flag in Formatter().parse(template) if name is not None]
    except ValueError:
        raise BadInputError(f"The braces in {template} do not match. Write {{{{ and }}}} for real ones.") from None
    known = [*SOURCE_FACTS, "lora", *(name for name in Recipe.model_fields if name not in (*FIELDS, *LISTS))]
    for name, spec, flag in parts:
        if name not in known or spec or flag:
            raise BadInputError(f"{template} has the unknown placeholder {{{name}}}. {_suggestion(name, known)}")
    return {name for name, _, _ in parts}


def with_options(fields: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Options from a command line replace a job's own, and lengthen its lists."""
    changed = {**fields, **options}
    for name in options.keys() & fields.keys() & set(LISTS):
        own = getattr(_validated({"source": ".", "destination": ".", name: fields[name]}), name)
        changed[name] = [
            *{item.partition("=")[0] if name == "set" else item: item for item in (*own, *options[name])}.values()
        ]
    return changed


def require_true_name(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """A destination such as `out/tp4` may have been filled from the very option that has now changed."""
    for name in STATED_IN_NAMES:
        if (old := before.get(name)) is None or old == after.get(name):
            continue
        label = f"{name}[-_=]?" if str(old)[0].isdigit() else ""
        pattern = rf"(?<![a-z]){label}{re.escape(str(old))}(?!\d)" + ("" if label else "(?![a-z])")
        if found := re.search(pattern, (place := str(before["destination"])).split("://")[-1], re.IGNORECASE):
            raise BadInputError(
                f"{place} says {found[0]}, which the new --{name} would make untrue. "
                "Give --destination too, even if it stays the same."
            )


def make_recipe(fields: Mapping[str, Any], facts: Mapping[str, str | None]) -> Recipe:
    """Fill the placeholders of `destination` and `staging` from the options and from `facts` about the source."""
    require_no_password(fields.get(name) for name in FIELDS)
    recipe = _validated(fields)
    templates = {name: text for name in ("destination", "staging") if (text := getattr(recipe, name))}
    used = {name for text in templates.values() for name in placeholders(text)}
    # A size that the name states must be true, so it does not fall back on the source's.
    sizes = {name: 1 for name in PARALLEL_SIZES if name in used and getattr(recipe, name) is None}
    values = recipe.model_dump() | sizes | {"lora": recipe.lora and short_name(recipe.lora)} | dict(facts)
    if unset := sorted(name for name in used if values.get(name) is None):
        raise BadInputError(f"{recipe.destination} needs {{{unset[0]}}}, which has no value for {recipe.source}.")
    return recipe.model_copy(update=sizes | {name: text.format_map(values) for name, text in templates.items()})


def _validated(fields: Mapping[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        faults = {fault["loc"][0]: fault for fault in error.errors()}
        raise BadInputError(" ".join(_explain(str(name), fault) for name, fault in faults.items())) from None


def _explain(name: str, fault: Mapping[str, Any]) -> str:
    if fault["type"] == "missing":
        return f"{name} is missing."
    message = f"{name} {fault['input']!r:.60}: {fault['msg'].removeprefix('Value error, ')}."
    if isinstance(fault["input"], list) and name not in LISTS:
        return f"{message} To run a job for each value, put the list under matrix."
    return message + (" Put a value that starts with { in quotes." if isinstance(fault["input"], dict) else "")
