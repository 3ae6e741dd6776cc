"""Under HF_HUB_OFFLINE, a snapshot in huggingface_hub's cache stands for the Hub's listing."""

import hashlib
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree

from ...errors import BadInputError, some
from ..files import is_inside
from ..local.disk import SNAPSHOTS, disk_errors, lies_within
from ..spelling import COMMIT
from .hub_cache import folder_of
from .hub_client import NoSuchRevisionError


def cached_snapshot(repository: str, revision: str | None) -> tuple[str, list[tuple[str, int, str]]]:
    """The commit, and each file's path, size and identity."""
    folder, commit = folder_of(repository), revision or "main"
    with disk_errors("read", folder):
        if is_inside(commit) and (ref := folder / "refs" / commit).is_file():
            commit = ref.read_text(errors="replace").strip()
        if not (re.fullmatch(COMMIT, commit) and (snapshot := folder / SNAPSHOTS / commit).is_dir()):
            raise NoSuchRevisionError(
                f"HF_HUB_OFFLINE is set, and {folder.parent} has no snapshot of {repository}@{revision or 'main'}. "
                "Unset it, or get the model with `hf download`."
            )
        paths = sorted(path for path in snapshot.rglob("*") if path.is_file())
        if stray := next((path for path in paths if not lies_within(str(path), str(snapshot))), None):
            raise BadInputError(f"{stray} is a link that leads out of the cache. Download the model again.")
        return commit, [
            (str(path.relative_to(snapshot)), path.stat().st_size, _identity(path, commit)) for path in paths
        ]


def describe_snapshot(repository: str, commit: str, paths: Collection[str]) -> str:
    """`hf download` keeps the Hub's listing too, which shows what it left out."""
    text = f"HF_HUB_OFFLINE is set, so {repository} is the cached snapshot of {commit}"
    with suppress(errors.CachedRepoTreeNotFoundError):
        if absent := {file.path for file in get_cached_repo_tree(repository, revision=commit)} - set(paths):
            return f"{text}, which lacks {some(sorted(absent), 8)}."
    return f"{text}."


def _identity(path: Path, commit: str) -> str:
    """A link's blob is named by the Hub's checksum. Where the name does not tell which kind, the file is hashed."""
    name = Path(os.readlink(path)).name if path.is_symlink() else ""
    is_checksum = bool(re.fullmatch(COMMIT, name))
    if is_checksum and len(commit) == 40:
        return f"{'git' if len(name) == 40 else 'sha256'}:{name}"
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return f"git:{name}" if is_checksum and name != digest else f"sha256:{digest}"
