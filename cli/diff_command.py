"""`ckptflow diff`."""

from pathlib import Path

from ..errors import CheckFailedError
from ..pipeline.inspecting import api
from . import diff_rows
from .source_flags import NO_FLAGS, SourceFlags
from .terminal import ProgressBars, print_json, print_rows


def diff(
    a: str,
    b: str,
    /,
    *,
    flags: SourceFlags = NO_FLAGS,
    atol: float | None = None,
    optimizer: bool = False,
    tensors: bool = False,
    json: bool = False,
    cache_dir: Path | None = None,
) -> int:
    """Compare two checkpoints of any formats and layouts, and exit with 1 if they differ.

    Parameters
    ----------
    a
        The checkpoint that you trust: a local folder, s3://bucket/prefix, hf://org/name@revision or org/name.
    b
        The one to compare with it.
    atol
        Take values that are at most this far apart as equal, whatever their dtypes.
    optimizer
        Compare the optimizer state and the counters of two Megatron-LM runs too.
    tensors
        List each tensor that differs, and not groups of like ones.
    json
        Print the differences as one JSON object.
    cache_dir
        Where downloads are kept. Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    """
    with ProgressBars("compare") as progress:
        found = api.diff(a, b, atol=atol, optimizer=optimizer, cache_dir=cache_dir, progress=progress, **vars(flags))
    if json:
        print_json(found)
    else:
        print_rows(diff_rows.headline(found, atol), diff_rows.rows(found, each_tensor=tensors))
    return 0 if found.equal else CheckFailedError.exit_code
