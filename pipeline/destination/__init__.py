"""Where an output goes: a folder, an S3 prefix or a Hub repository. Nothing loads there until it is published."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import xxhash

from ...errors import BadInputError
from ...formats import Output
from ...storage.files import HUB_SCHEME, S3_SCHEME
from ...storage.spelling import hub_name
from ..job import Job
from ..recipe import Recipe
from ..staging import Staging, open_staging
from ..staging.base import SUFFIX
from .base import Destination
from .disk import DiskDestination, resolve
from .one_file import file_name_in

__all__ = ["CACHED_STAGING", "Destination", "open_destination"]

CACHED_STAGING = "staging"


def open_destination(job: Job, output: Output, inputs: Collection[str]) -> tuple[Destination, Staging]:
    """Reads and writes nothing. `inputs` are the folders and files that the job reads."""
    location, chosen = job.recipe.destination, job.recipe.staging
    if location.startswith(HUB_SCHEME):
        from .hub import HubDestination, canonical  # the clients are slow to import

        location = canonical(location)
        staging = _staging_in(job, chosen or str(job.storage.cache_dir / CACHED_STAGING), location, inputs)
        return HubDestination(job, location, staging), staging
    if job.recipe.public:
        raise BadInputError("--public applies only to a destination on the Hub, hf://org/name.")
    location = _normal(location)
    file_name = file_name_in(location, output)
    destination: Destination
    if location.startswith(S3_SCHEME):
        from .bucket import BucketDestination

        destination = BucketDestination(job, location, file_name)
    else:
        destination = DiskDestination(job, resolve(location, job.storage.cache_dir), file_name)
    _require_apart("destination", destination.location, "source", inputs)
    _require_apart_as_spelled(job.recipe, destination.location)
    return destination, _staging_in(job, chosen, destination.location, inputs) if chosen else destination.home


def _staging_in(job: Job, place: str, destination: str, inputs: Collection[str]) -> Staging:
    """A folder of its own, so that many jobs can be given one place, and nothing else in it is ever removed."""
    name = re.sub(r"[^\w.-]", "-", destination.rpartition("/")[2], flags=re.ASCII)[:60]
    root = f"{_normal(place).rstrip('/')}/{name}-{xxhash.xxh3_64_hexdigest(os.fsencode(destination))}{SUFFIX}"
    _require_apart("staging", root, "source", inputs)
    _require_apart("staging", root, "destination", [destination])
    return open_staging(job.storage, root, destination)


def _normal(location: str) -> str:
    if location.startswith(S3_SCHEME):
        from ...storage.s3.s3_client import Key

        return str(Key.parse(location))
    if "://" in location:
        raise BadInputError(
            f"Cannot write to {location.partition('://')[0]}:// locations here. "
            "Give a local folder, s3://bucket/prefix or, as the destination, hf://org/name."
        )
    return os.path.realpath(os.path.expanduser(location))


def _require_apart(what: str, location: str, other: str, places: Collection[str]) -> None:
    for place in sorted(place if "://" in place else os.path.realpath(place) for place in places):
        if Path(place).is_relative_to(location) or Path(location).is_relative_to(place):
            why = ", which is never written to" if other == "source" else ""
            raise BadInputError(f"The {what} {location} overlaps the {other} {place}{why}. Choose a place beside it.")


def _require_apart_as_spelled(recipe: Recipe, destination: str) -> None:
    """One may be reached through a link that lies in the other. What only an option reads must not be replaced."""
    for option in ("source", "tokenizer", "lora", "config", "base"):
        given = getattr(recipe, option)
        if given and not hub_name(given) and any(Path(place).is_relative_to(destination) for place in _route(given)):
            raise BadInputError(
                f"The destination {destination} overlaps the {option} {given}, which is never written to. "
                "Choose a place beside it."
            )
    source = os.path.expanduser(recipe.source)
    if os.path.isdir(source) and os.path.realpath(source) in _route(recipe.destination):
        raise BadInputError(
            f"The destination {recipe.destination} overlaps the source {recipe.source}, which is never written to. "
            "Choose a place beside it."
        )


def _route(location: str) -> list[str]:
    """The real folders that a path leads through, and its end."""
    if "://" in location:
        return [location]
    path = os.path.expanduser(location)
    plain, real = Path(os.path.abspath(path)), os.path.realpath(path)
    if os.path.realpath(plain) != real:  # a .. that follows a link
        plain = Path(real)
    return [os.path.realpath(place) for place in (plain, *plain.parents)]
