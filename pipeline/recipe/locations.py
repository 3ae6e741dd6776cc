"""The locations in a recipe: what kind each is, and how to say them so that they mean the same on a worker."""

import os
import posixpath
import re
from collections.abc import Iterable
from itertools import takewhile

from ...errors import BadInputError, printable
from ...storage.files import HUB_SCHEME
from ...storage.spelling import hub_name, normalise, respell
from . import Recipe, trimmed

FIELDS = ("source", "destination", "config", "staging", "tokenizer", "lora", "base")
MAY_BE_HUB_NAMES = ("source", "tokenizer", "lora", "base")
CACHED_MODEL = re.compile(r"/models--[^/]*--([^/]+)$")
FILE_OF_FOLDER = re.compile(
    r"(model|pytorch_model|consolidated|adapter_(model|config))\b.*\.(safetensors|bin|pth|json)|(config|params)\.json"
)


def absolute_location(field: str, location: str, base: str) -> str:
    location = normalise(trimmed(location))
    if field in MAY_BE_HUB_NAMES and (name := hub_name(location, base)):
        return HUB_SCHEME + name
    return location if "://" in location else os.path.join(base, os.path.expanduser(location).removeprefix("./"))


def absolute(recipe: Recipe, base: str) -> Recipe:
    """The same job, whatever the working directory. Its paths were meant relative to `base`."""
    given = {name: value for name in FIELDS if (value := getattr(recipe, name))}
    return recipe.model_copy(update={name: absolute_location(name, value, base) for name, value in given.items()})


def require_absolute(recipe: Recipe) -> None:
    """A worker runs each job in a temporary folder, which it then deletes with all that the job wrote there."""
    for name in FIELDS:
        value = getattr(recipe, name)
        if not value or "://" in value or os.path.isabs(os.path.expanduser(value)):
            continue
        if name not in MAY_BE_HUB_NAMES or not hub_name(value):
            raise BadInputError(
                f"The {name} {value} is a relative path, which means nothing on a worker. Start it with /."
            )


def require_no_password(locations: Iterable[object]) -> None:
    """For values that no `Recipe` has checked yet, before Prefect or a message gets them."""
    for location in locations:
        normalise(str(location))


def comparable(location: str) -> str:
    """One spelling for each place, as far as the text shows."""
    scheme, separator, rest = respell(location).rpartition("://")
    return scheme + separator + posixpath.normpath(rest) if separator else os.path.abspath(os.path.expanduser(rest))


def short_name(location: str) -> str:
    """The last part of a location that names the model, without its revision."""
    place = name.partition("@")[0] if (name := hub_name(location)) else location
    *_, folder, name = comparable(place).split("/")
    if cached := CACHED_MODEL.search(comparable(place)):
        return cached[1]
    return folder if FILE_OF_FOLDER.fullmatch(name) else name


def run_name(recipe: Recipe, release: str | None = None) -> str:
    """Such as `SmolLM2-135M to smol-tp3 (megatron)`. A watch gives the `release`, such as `my-run step-200`."""
    source, destination = release or short_name(recipe.source), short_name(recipe.destination)
    if source == destination and not release:
        source = "/".join(comparable(recipe.source).split("/")[-2:]).partition("@")[0]
    parts, said = comparable(recipe.destination).split("/"), re.split("[ /]", source)
    if repeated := len([*takewhile(said.__contains__, reversed(parts))]):
        destination = "/".join(parts[-repeated - 1 :])  # up to the folder that tells it from the source
    name = printable(f"{source} to {destination}") + (f" ({recipe.to})" if recipe.to else "")
    return f"Dry run: {name}" if recipe.dry_run else name
