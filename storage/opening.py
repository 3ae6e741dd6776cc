"""Turns a location, as a user gives it, into a pinned `Folder`. A file becomes a folder that lists only that file."""

import os
import re
from contextlib import suppress

from .. import pasted
from ..errors import BadInputError, TransientError, some
from .access import Storage
from .files import HUB_SCHEME, S3_SCHEME
from .folder import Folder
from .local.disk import BLOBS, SNAPSHOTS
from .spelling import COMMIT, REPOSITORY, hub_name, normalise, parse_hub_name

PATH_FIRST = re.compile(rf"(?P<repository>{REPOSITORY})/(?P<path>[^@]+)(?P<revision>@.+)?")
COMMIT_FIRST = re.compile(rf"(?P<repository>{REPOSITORY})(?P<revision>@{COMMIT})/(?P<path>.+)")
LONGEST_COMMIT = 64


def open_location(storage: Storage, location: str) -> Folder:
    """Pin a local path, an S3 key or prefix, or a place on the Hub."""
    location = normalise(location)
    if not location or "\0" in location:
        raise BadInputError(f"{location!r} is no location. Give a folder, s3://bucket/prefix or hf://org/name.")
    if location.startswith(S3_SCHEME):
        return _snapshot(_open_prefix(storage, location))
    if location.startswith(HUB_SCHEME):
        return _open_repository(storage, location.removeprefix(HUB_SCHEME))
    if "://" in location:
        raise BadInputError(
            f"Cannot read from that {location.partition('://')[0]}:// location. Give a folder, s3://bucket/prefix, "
            "hf://org/name or the address of a model on huggingface.co."
        )
    if not (name := hub_name(location)):
        return _snapshot(_open_path(storage, location))
    try:
        return _open_repository(storage, name)
    except (BadInputError, TransientError) as error:
        raise type(error)(f"There is no local folder {location}, so it was taken for a Hub name. {error}") from None


def _open_path(storage: Storage, location: str) -> Folder:
    path = os.path.expanduser(location)
    if os.path.isdir(path):
        return Folder(storage, os.path.realpath(path))
    if os.path.isfile(path):  # a link keeps its name, as in the Hub's cache
        parent, name = os.path.split(path)
        return Folder(storage, os.path.realpath(parent)).only(name)
    if os.path.exists(path):
        raise BadInputError(f"{location} is neither a file nor a folder.")
    if os.path.islink(path):
        raise BadInputError(f"{location} is a dangling link: {os.readlink(path)} does not exist.")
    raise BadInputError(f"{location} does not exist.{pasted.hint(location)}")


def _open_prefix(storage: Storage, location: str) -> Folder:
    from .s3.s3_client import Key

    key = Key.parse(location)
    folder = Folder(storage, str(key))
    if folder.listing.files or folder.listing.folders:
        return folder
    parent, _, name = folder.location.rpartition("/")
    if key.path:
        with suppress(BadInputError):  # the right to list may end at the prefix
            if name in (around := Folder(storage, parent)).listing.files:
                return around.only(name)
    raise BadInputError(f"{folder} does not exist.{pasted.hint(location)} Give the prefix that holds the checkpoint.")


def _snapshot(folder: Folder) -> Folder:
    """For a model's folder in huggingface_hub's cache, the snapshot that it would load. Any other folder stays."""
    parent, _, name = folder.location.rpartition("/")
    if name == SNAPSHOTS and parent.rpartition("/")[2].startswith("models--"):
        folder = Folder(folder.storage, parent)
    elif SNAPSHOTS not in folder.listing.folders or not (
        name.startswith("models--") or folder.listing.folders >= {BLOBS, "refs"}
    ):
        return folder
    commits = sorted((folder / SNAPSHOTS).listing.folders)
    if main := folder.find("refs/main"):
        commit = folder.storage.read(main, 0, min(main.size, LONGEST_COMMIT)).decode(errors="replace").strip()
        if commit not in commits:
            raise BadInputError(
                f"{folder} has no snapshot of main, which is at {commit}. Download the model again, "
                f"or give one of the folders in {SNAPSHOTS}/: {some(commits) or 'there are none'}."
            )
        commits = [commit]
    if len(commits) != 1:
        raise BadInputError(
            f"{folder} has {len(commits)} snapshots, and no refs/main to choose by. "
            f"Give one of the folders in {SNAPSHOTS}/: {some(commits) or 'there are none'}."
        )
    return folder / SNAPSHOTS / commits[0]


def _open_repository(storage: Storage, name: str) -> Folder:
    """A subfolder or file is `org/name/path[@revision]` or `org/name@revision/path`."""
    if hint := pasted.hint("/".join(name.split("/")[:2])):
        raise BadInputError(f"That is no name of a repository on the Hub.{hint}")
    if within := PATH_FIRST.fullmatch(name) or COMMIT_FIRST.fullmatch(name):
        name = within["repository"] + (within["revision"] or "")
    repository, revision = parse_hub_name(name)
    commit, path = _pin(storage, repository, revision, within["path"].split("/") if within else [])
    folder = Folder(storage, f"{HUB_SCHEME}{repository}@{commit}", commit)
    for part in filter(None, path):
        if part in folder.listing.folders:
            folder /= part
        elif part in folder.listing.files and folder.directory is folder:
            folder = folder.only(part)
        else:
            folders = some(sorted(folder.listing.folders), 8)
            raise BadInputError(f"{folder} has no folder or file named {part}. Its folders: {folders or 'none'}.")
    return folder


def _pin(storage: Storage, repository: str, revision: str | None, path: list[str]) -> tuple[str, list[str]]:
    """The commit and the path. A branch may have slashes in its name, so only the Hub can tell where that ends."""
    from .hub.hub_client import NoSuchRevisionError

    try:
        return storage.hub.pin(repository, revision), path
    except NoSuchRevisionError:
        parts = [*revision.split("/"), *path] if revision else []
        for end in range(1, len(parts) + 1):
            if (other := "/".join(parts[:end])) != revision:
                with suppress(NoSuchRevisionError):
                    return storage.hub.pin(repository, other), parts[end:]
        raise
