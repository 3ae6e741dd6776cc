"""Locations in a job file that are patterns, such as `run/checkpoint-*`."""

import os
import re
from fnmatch import fnmatchcase
from typing import Any

from ...errors import BadInputError
from ...storage import Storage
from ...storage.opening import open_location
from ...storage.spelling import hub_name, normalise

WILDCARD = re.compile(r"[*?\[]")


def is_pattern(location: Any) -> bool:
    """A path that exists means itself."""
    return isinstance(location, str) and bool(WILDCARD.search(normalise(location))) and not _is_there(location)


def expanded(storage: Storage, location: Any) -> list[Any]:
    """The folders and files that match, with numbers in their order. As in a shell, `*` skips hidden ones."""
    if not is_pattern(location):
        return [location]
    parts = normalise(location).split("/")
    first = next(at for at, part in enumerate(parts) if WILDCARD.search(part))
    root, revision = "/".join([*parts[:first], ""]), ""
    if root.startswith(("s3://", "hf://")) and first < 3 + root.startswith("hf://"):
        raise BadInputError(
            f"{location} has a pattern for a bucket or a repository. Only paths within one are matched."
        )
    if hub_name(root or ".") and "@" not in root:
        parts[-1], *rest = parts[-1].partition("@")
        revision = "".join(rest)
    found = {root: open_location(storage, (root.rstrip("/") or root or ".") + revision)}
    for part in parts[first:]:
        found = {
            f"{path}{name}/": folder / name
            for path, folder in found.items()
            for name in _matching([*folder.listing.folders, *folder.listing.files], part)
        }
    if not found:
        raise BadInputError(f"The pattern {location} matches nothing.")
    paths = sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))
    return [path.rstrip("/") + revision for path in paths]


def _matching(names: list[str], pattern: str) -> list[str]:
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatchcase(name, pattern) and name.startswith(".") <= pattern.startswith(".")]


def _is_there(path: str) -> bool:
    return os.path.lexists(os.path.expanduser(path))
