"""A watch: where releases appear, and what to make of each."""

import os
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from ..errors import BadInputError
from ..pipeline.recipe import Recipe, Size, trimmed
from ..pipeline.recipe.locations import FIELDS, absolute_location, comparable, require_no_password
from ..pipeline.recipe.templates import SOURCE_FACTS, make_recipe, placeholders
from ..storage.files import HUB_SCHEME
from ..storage.spelling import normalise

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
HUB_SOURCE = re.compile(r"(?P<org>\w[\w.-]*)(/(?P<name>[\w.*?\[\]!-]+)(@(?P<branch>.+))?)?")


def is_pattern(name: str) -> bool:
    return bool(set(name) & set("*?["))


class Watch(BaseModel):
    """The parameter of a watch's deployment. `recipes` lack their source, and their destinations are templates."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1] = 1
    name: str = Field(description="The name of its deployment.")
    sources: list[str] = Field(description="hf://org/name, hf://org/pattern*, s3://bucket/prefix or a folder.")
    recipes: list[dict[str, Any]] = Field(description="What to make of each release.")
    max_size: Size | None = Field(default=None, description="A size such as 20GB: larger releases are skipped.")
    backfill: bool = Field(default=False, description="Also convert what was there before the watch.")
    settle: float = Field(default=5, ge=0, description="Seconds for which a new release must stay unchanged.")

    @field_validator("name", "sources", "max_size", mode="before")
    @classmethod
    def _trimmed(cls, value: Any) -> Any:
        return trimmed(value)

    def recipes_for(self, source: str, facts: dict[str, str | None]) -> list[Recipe]:
        return [make_recipe(fields | {"source": source}, facts) for fields in self.recipes]


def spell_source(source: str) -> str:
    """As a watch stores it: `hf://org` becomes a pattern, and a folder gets its whole path."""
    source = normalise(trimmed(source))
    is_bare_name = "://" not in source and "/" in source and not os.path.exists(source.partition("/")[0] or "/")
    match = HUB_SOURCE.fullmatch(source.removeprefix(HUB_SCHEME))
    if source.startswith(HUB_SCHEME) or (is_bare_name and match):
        if not match or (match["branch"] and is_pattern(match["name"])):
            raise BadInputError(f"{source} is not of the form hf://org/name[@branch], hf://org/pattern* or hf://org.")
        return HUB_SCHEME + match[0] + ("" if match["name"] else "/*")
    if is_pattern(source) and not os.path.isdir(source):
        raise BadInputError(
            f"{source} has a pattern, which only the Hub takes. Give the folder that holds the releases."
        )
    return comparable(source)


def make_watch(name: str, sources: list[str], recipes: list[dict[str, Any]], **options: Any) -> Watch:
    """Refuses now what would otherwise fail at each release, at night."""
    if not NAME.fullmatch(name):
        raise BadInputError(f"A watch's name has lower-case letters, digits, - and _, unlike {name}.")
    if not sources or not all(sources):
        raise BadInputError("Say what to watch: hf://org/name, 'hf://org/pattern*', s3://bucket/prefix or a folder.")
    if any("source" in fields for fields in recipes):
        raise BadInputError("The recipes of a watch have no source: each new release is the source.")
    require_no_password(sources)
    here = os.getcwd()
    recipes = [
        {
            key: absolute_location(key, value, here) if key in FIELDS and isinstance(value, str) else value
            for key, value in fields.items()
        }
        for fields in recipes
    ]
    watch = Watch(name=name, sources=list(dict.fromkeys(map(spell_source, sources))), recipes=recipes, **options)
    samples = watch.recipes_for("org/name", {fact: f"<{fact}>" for fact in SOURCE_FACTS})
    if len({comparable(recipe.destination) for recipe in samples}) < len(samples):
        raise BadInputError("Two recipes have the same destination. Tell them apart with {to}, {tp} or the like.")
    for fields, recipe in zip(recipes, samples, strict=True):
        _check_destination(watch, fields["destination"], recipe)
    return watch


def _check_destination(watch: Watch, template: str, recipe: Recipe) -> None:
    used = placeholders(template)
    if "revision" not in used and not recipe.overwrite:
        raise BadInputError(f"Every revision would go to {template}. Add {{revision}} to it, or pass --overwrite.")
    if "name" not in used and (len(watch.sources) > 1 or is_pattern(watch.sources[0])):
        raise BadInputError(f"Every model would go to {template}. Add {{name}} to it.")
    if "org" in used and not all(source.startswith(HUB_SCHEME) for source in watch.sources):
        raise BadInputError(f"{template} needs {{org}}, which only a source on the Hub has.")
