"""Turns a location, as a user gives it, into a pinned `Folder`."""

import os
import re
from typing import TYPE_CHECKING

from ..errors import BadInputError, TransientError
from .folder import FILE_SUFFIXES, HUB_SCHEME, S3_SCHEME, Folder

if TYPE_CHECKING:
    from .access import Storage

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
PATH_FIRST = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)/(?P<path>[^@]+)(?P<revision>@.+)?")
COMMIT_FIRST = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?P<revision>@[0-9a-f]{40})/(?P<path>.+)")


def parse_hub_name(name: str) -> tuple[str, str | None]:
    """The repository and the revision of `org/name[@revision]`."""
    if not HUB_NAME.fullmatch(name := name.rstrip("/")):
        shown = "That location" if ":" in name else HUB_SCHEME + name  # user:secret@ is not echoed
        raise BadInputError(f"{shown} is not of the form hf://org/name or hf://org/name@revision.")
    repository, _, revision = name.partition("@")
    return repository, revision or None


def open_location(storage: "Storage", location: str) -> Folder:
    """Pin a local folder, an S3 prefix, `hf://org/name[@revision]`, or an `org/name` that is no local path."""
    if location.startswith(S3_SCHEME):
        return _open_prefix(storage, location)
    if location.startswith(HUB_SCHEME):
        return _open_repository(storage, location.removeprefix(HUB_SCHEME))
    if "://" in location:
        scheme = location.partition("://")[0]
        raise BadInputError(
            f"Cannot read from {scheme}:// locations. Give a folder, s3://bucket/prefix or hf://org/name."
        )
    path = os.path.expanduser(location)
    if os.path.isdir(path):
        return Folder(storage, os.path.realpath(path))
    if os.path.isfile(path) and path.endswith(FILE_SUFFIXES):  # a link keeps its name, as in the Hub's cache
        parent, name = os.path.split(path)
        return Folder(storage, os.path.realpath(parent)).only(name)
    if os.path.exists(path):
        raise BadInputError(f"{location} is a file. Give the folder that holds the checkpoint.")
    if not HUB_NAME.fullmatch(location):
        raise BadInputError(f"The source {location} does not exist.")
    try:
        return _open_repository(storage, location)
    except (BadInputError, TransientError) as error:
        raise type(error)(f"There is no local folder {location}, so it was taken for a Hub name. {error}") from None


def _open_prefix(storage: "Storage", location: str) -> Folder:
    from .s3_client import Key

    folder = Folder(storage, str(Key.parse(location)))
    if not (folder.listing.files or folder.listing.folders):
        parent, _, name = folder.location.rpartition("/")
        if name.endswith(FILE_SUFFIXES) and name in (around := Folder(storage, parent)).listing.files:
            return around.only(name)
        raise BadInputError(f"The source {folder} does not exist. Give the prefix that holds the checkpoint.")
    return folder


def _open_repository(storage: "Storage", name: str) -> Folder:
    """`org/name/path[@revision]` names a subfolder or file, and so does `org/name@commit/path`, its pinned form."""
    if within := PATH_FIRST.fullmatch(name) or COMMIT_FIRST.fullmatch(name):
        name = within["repository"] + (within["revision"] or "")
    repository, revision = parse_hub_name(name)
    commit = storage.hub.pin(repository, revision)
    folder = Folder(storage, f"{HUB_SCHEME}{repository}@{commit}", commit)
    for part in within["path"].rstrip("/").split("/") if within else ():
        if part in folder.listing.folders:
            folder /= part
        elif part in folder.listing.files and part.endswith(FILE_SUFFIXES):
            folder = folder.only(part)
        else:
            raise BadInputError(f"{folder} has no folder or checkpoint named {part}.")
    return folder
