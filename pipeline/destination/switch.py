"""Changing a destination file by file, in an order that never shows a false model.

The old record goes first, and then the old files, led by those that loaders look for. The new files come in the
opposite order, and their record last. A journal lets the next run finish a switch that was cut off.
"""

from collections.abc import Collection
from fnmatch import fnmatch
from itertools import groupby
from typing import Literal

from pydantic import BaseModel, ValidationError

from ...formats import ONE_FILE_SUFFIXES
from ..record import RecordedFile

# By their base names, in the order in which they are written. No format loads without one of these.
ENTRY_FILES = (
    *(".metadata", "metadata.json", "*.index.json", "*.yaml", "io.json", "config.json", "params.json", "latest_*"),
    *(f"*{suffix}" for suffix in ONE_FILE_SUFFIXES),
)


class Journal(BaseModel):
    """A switch to the plan `fingerprint` has begun. It keeps the files `kept`, and may delete `replaced`."""

    format_version: Literal[1] = 1
    fingerprint: str
    kept: dict[str, RecordedFile]
    replaced: list[str]

    @classmethod
    def parse(cls, content: bytes | None) -> "Journal | None":
        try:
            return cls.model_validate_json(content or b"")
        except ValidationError:
            return None


def is_entry(name: str) -> bool:
    return bool(_turn(name))


def in_turns(names: Collection[str]) -> list[list[str]]:
    """In the order of writing. The files of one turn may be written at once."""
    return [list(group) for _, group in groupby(sorted(sorted(names), key=_turn), _turn)]


def _turn(name: str) -> tuple[int, ...]:
    """Entries in subfolders come before those that lead to them."""
    base = name.rpartition("/")[2]
    return next(((turn, -name.count("/")) for turn, entry in enumerate(ENTRY_FILES) if fnmatch(base, entry)), ())
