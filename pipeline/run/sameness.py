"""Whether an output that differs from the plan is still this job's, as when another release has made it.

It is if its record names the same source and the same recipe, and the source has not changed since.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from ...formats.files.side_files import RECORD
from ...storage import File
from ...storage.files import S3_SCHEME
from ...storage.local.disk import disk_errors, pin
from ...storage.opening import open_location
from ...storage.spelling import COMMIT
from ...storage.threads import map_in_threads
from ..destination.privacy import hashed
from ..job import Job
from ..plan.fingerprints import digest
from ..plan.transforms import Draft
from ..recipe import Recipe
from ..recipe.locations import absolute_location
from ..record import Record, RecordedSource

# What these say is compared in its pinned form, or does not change the output.
NOT_COMPARED = (
    *("source", "destination", "lora", "to", "public"),
    *("validate", "memory", "stream", "staging", "workers", "overwrite", "allow", "dry_run"),
)
PLACES = ("config", "tokenizer", "base")
SETTINGS = re.compile(r"\.(json|ya?ml)$|/(latest_[^/]*|common\.pt|\.metadata)$")
ASKERS = 8


def inputs_of(job: Job, destination: str) -> dict[str, str]:
    """A hash of each folder that planning looked into. Another release may look into other folders as well."""
    inputs = {option: digest(os.path.realpath(place)) for option, place in _places(job) if "://" not in place}
    if config := _config_file(job):
        inputs["config"] = digest(config.identity)
    for location, listing in job.storage.listings.items():
        entries = {name: file.identity for name, file in listing.files.items()} | dict.fromkeys(listing.folders, "")
        kept = [entry for entry in entries.items() if not _is_noise(f"{location}/{entry[0]}", destination)]
        inputs[digest(re.sub(f"@{COMMIT}", "", location))] = digest(sorted(kept))
    return inputs


def is_same_job(
    job: Job,
    draft: Draft,
    record: Record,
    inputs: dict[str, str],
    destination: str,
    made_at: Callable[[], float | None],
) -> bool:
    adapter = draft.adapter.location if draft.adapter else None
    if not (_names(record.source, draft.source.folder.location) and _names(record.adapter, adapter)):
        return False
    if record.format != draft.target.name or not _has_same_options(job.recipe, record.recipe):
        return False
    if record.inputs is not None:
        return all(inputs.get(key, value) == value for key, value in record.inputs.items())
    # The first release recorded no inputs, so only the clocks can tell.
    changes = map_in_threads(
        lambda file: _changed_by(job, file), _files_read(job, draft, destination), ASKERS, job.stop
    )
    return not changes or max(changes) <= (made_at() or 0)


def _names(recorded: RecordedSource | None, location: str | None) -> bool:
    return recorded.location in (location, hashed(location)) if recorded and location else not (recorded or location)


def _has_same_options(recipe: Recipe, recorded: dict[str, Any]) -> bool:
    asked = recipe.model_dump(mode="json")
    defaults = Recipe(source=recipe.source, destination=recipe.destination).model_dump(mode="json")

    def is_same(option: str) -> bool:
        now, then = asked.get(option), recorded.get(option, defaults.get(option))
        if option in PLACES and now and isinstance(then, str):
            now = _absolute(option, now)
            return now == _absolute(option, then) or then == hashed(now)
        return then in (now, hashed(now))

    return all(is_same(option) for option in {*asked, *recorded} if option not in NOT_COMPARED)


def _absolute(option: str, location: str) -> str:
    return absolute_location(option, location, os.getcwd())


def _places(job: Job) -> Iterator[tuple[str, str]]:
    return ((option, _absolute(option, given)) for option in PLACES if (given := getattr(job.recipe, option)))


def _config_file(job: Job) -> File | None:
    """--config is read apart from the job's storage. A folder or a remote file is listed here."""
    if not (place := dict(_places(job)).get("config")):
        return None
    if "://" in place or os.path.isdir(place):
        open_location(job.storage, place).listing  # noqa: B018
        return None
    with disk_errors("read the config", place):
        return pin(os.path.realpath(place), os.stat(place))


def _is_noise(path: str, destination: str) -> bool:
    """The destination and its staging may lie beside a source that is one file."""
    name = path.rpartition("/")[2]
    is_hidden = name.startswith(".") and not SETTINGS.search(path)
    return is_hidden or name.endswith(RECORD) or destination.startswith(f"{path}/") or _is_output(path, destination)


def _is_output(path: str, destination: str) -> bool:
    return path == destination or path.startswith(f"{destination}.")


def _files_read(job: Job, draft: Draft, destination: str) -> list[File]:
    """Without those on the Hub, whose commit is pinned."""
    files = {config} if (config := _config_file(job)) else set()
    for checkpoint in (draft.source.checkpoint, draft.converted):
        files |= {*checkpoint.weight_files(), *checkpoint.side_files.values()}
    left = {f"{draft.source.folder.directory}/{item.name}" for item in draft.converted.dropped}
    listed = (file for listing in job.storage.listings.values() for file in listing.files.values())
    unpacked = {file.location.partition("gunzip/")[2] for file in files}
    for file in listed:
        is_setting = SETTINGS.search(file.location) and file.location not in left
        if file.location in unpacked or (is_setting and not _is_noise(file.location, destination)):
            files.add(file)
    return [file for file in files if file.location.startswith(("/", S3_SCHEME))]


def _changed_by(job: Job, file: File) -> float:
    """The latest moment at which the file may have changed. S3 rounds down to seconds."""
    if file.location.startswith(S3_SCHEME):
        from ...storage.s3.s3_client import Key  # slow to import

        return job.storage.s3.written_at(Key.parse(file.location)) + 1
    with disk_errors("read", file.location):
        return max(os.stat(file.location).st_ctime, os.lstat(file.location).st_ctime)
