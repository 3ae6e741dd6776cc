"""What the layouts with a file for each rank have in common."""

import math
import re
from collections.abc import Iterable
from typing import Any

from ...containers import limits
from ...containers.torch import torch_save
from ...errors import BadInputError, some
from ...storage import File, Folder
from ...tensors import DType, Stored


def found(folder: Folder, pattern: re.Pattern[str]) -> dict[int, File]:
    """By the pattern's group `rank`."""
    matches = filter(None, map(pattern.fullmatch, folder.listing.files))
    return {int(match["rank"] or 0): folder.listing.files[match[0]] for match in matches}


def require_all(folder: Folder, files: dict[int, File], count: int, name: str) -> list[File]:
    """In their order. `name` is that of a file, with `{}` for the rank."""
    limits.RANKS.require(count, folder)
    if missing := [rank for rank in range(count) if rank not in files]:
        more = f" So are the files of the ranks {some(missing[1:])}." if missing[1:] else ""
        raise BadInputError(
            f"{folder}/{name.format(missing[0])} is missing, but the run had {count} ranks.{more} "
            "If the run is still saving, wait for it. Else gather the files of every node here, or give another step."
        )
    if spare := sorted(rank for rank in files if rank >= count):
        raise BadInputError(
            f"{files[spare[0]].location} is of another save, since this one had {count} ranks. Remove such files."
        )
    return [files[rank] for rank in range(count)]


def require_one_step(steps: Iterable[tuple[File, object]]) -> None:
    """A step of None is unknown."""
    first = {step: file for file, step in reversed([*steps]) if step is not None}
    if len(first) > 1:
        listed = some(f"{file.location} is of step {step}" for step, file in reversed(first.items()))
        raise BadInputError(f"The ranks are of different steps: {listed}. Download or copy the checkpoint again.")


def counted(folder: Folder, step: Any) -> int | None:
    """An optimizer's step counter, which is a number or a tensor."""
    if isinstance(step, Stored) and step.count == 1 and step.dtype == DType.F32:
        step = memoryview(folder.storage.read(step.file, step.offset, step.nbytes)).cast("f")[0]
    return int(step) if type(step) in (int, float) and math.isfinite(step) else None


def mismatch(file: File, first: File, what: str) -> BadInputError:
    return BadInputError(
        f"{file.location} and {first.location} differ in {what}, so they are not of one save. "
        "Download or copy the checkpoint again."
    )


def dictionary(folder: Folder, file: File) -> dict[Any, Any]:
    if not isinstance(saved := torch_save.read(folder.storage, file), dict):
        raise BadInputError(f"{file.location} is damaged: it holds no dictionary.")
    return saved
