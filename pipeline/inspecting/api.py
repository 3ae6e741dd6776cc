"""`ckptflow.inspect` and `ckptflow.diff`, which the commands of those names call too."""

import math
import os
from typing import Any, Literal, TypedDict, Unpack

from ...errors import BadInputError, CheckFailedError, some
from ...formats import open_checkpoint
from ...storage import Storage
from ...storage.access import STREAM_MEMORY
from ..job import Progress, find_cache_dir
from ..plan.source import open_source, source_options
from . import difference, inspection
from .difference import Diff
from .inspection import Inspection

Place = str | os.PathLike[str]


class Hints(TypedDict, total=False):
    """What a checkpoint does not say about itself, as in a `Recipe`."""

    config: Place | None
    base: Place | None
    model_type: str | None
    checkpoint_name: str | None
    megatron_legacy: bool
    old_rotary_layout: bool
    fused_order: Literal["interleaved", "stacked"] | None


def inspect(
    source: Place,
    *,
    tensors: bool = False,
    verify: bool = False,
    cache_dir: Place | None = None,
    progress: Progress | None = None,
    **hints: Unpack[Hints],
) -> Inspection:
    """Describe a checkpoint from its headers. `tensors` lists each one.

    `verify` hashes the files again, and `verification.passed()` says whether they are those of `ckptflow.json`.
    """
    location, options, verification = os.fspath(source), _checked(hints), None
    # A verification is about the files where they lie, and not about copies in the cache.
    storage = Storage(find_cache_dir(cache_dir), stream=STREAM_MEMORY if verify else None)
    if verify:
        folder = open_checkpoint(storage, location)
        location, verification = folder.location, inspection.verify(folder, progress or Progress())
    try:
        opened = open_source(storage, location, **options)
    except BadInputError as error:
        if verification and not verification.passed():
            wrong = {"changed": verification.changed, "missing": verification.missing}
            faults = "; ".join(f"{label}: {some(names, limit=12)}" for label, names in wrong.items() if names)
            raise CheckFailedError(f"The files are not those of ckptflow.json ({faults}). {error}") from None
        raise
    return inspection.inspect(opened, list_tensors=tensors, verification=verification)


def diff(
    a: Place,
    b: Place,
    *,
    atol: float | None = None,
    optimizer: bool = False,
    cache_dir: Place | None = None,
    progress: Progress | None = None,
    **hints: Unpack[Hints],
) -> Diff:
    """Compare `b` with the trusted `a`, in any formats and layouts. `equal` is the verdict.

    Values at most `atol` apart count as equal. `optimizer` compares the state of two Megatron-LM runs too.
    """
    if atol is not None and not 0 <= atol < math.inf:
        raise BadInputError(f"--atol {atol}: give a number, zero or more.")
    storage, options = Storage(find_cache_dir(cache_dir), stream=STREAM_MEMORY), source_options(**_checked(hints))
    locations = os.fspath(a), os.fspath(b)
    return difference.diff(storage, locations, options, atol, progress or Progress(), optimizer=optimizer)


def _checked(hints: Hints) -> dict[str, Any]:
    """A hint that is misspelt would be passed over, and the checkpoint read in another way than was meant."""
    if unknown := hints.keys() - Hints.__annotations__.keys():
        raise TypeError(f"Unknown argument {some(sorted(unknown))}. Choose from {', '.join(Hints.__annotations__)}.")
    if (order := hints.get("fused_order")) not in (None, "interleaved", "stacked"):
        raise BadInputError(f"fused_order is {order!r}: give interleaved or stacked.")
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in hints.items()}
    return {"config": None, "model_type": None} | given
