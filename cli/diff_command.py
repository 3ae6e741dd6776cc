"""`ckptflow diff`."""

import math
from pathlib import Path

from ..errors import CheckFailedError, some
from ..pipeline.inspecting import api
from ..pipeline.inspecting.difference import Diff, TensorDifference
from ..pipeline.report.presentation import Rows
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
    json
        Print the differences as one JSON object.
    cache_dir
        Where downloads are kept. Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    """
    with ProgressBars() as progress:
        found = api.diff(a, b, atol=atol, optimizer=optimizer, cache_dir=cache_dir, progress=progress, **vars(flags))
    if json:
        print_json(found)
    else:
        print_rows(_headline(found, atol), _rows(found))
    return 0 if found.equal else CheckFailedError.exit_code


def _headline(found: Diff, atol: float | None) -> str:
    if found.equal:
        return f"The checkpoints are equal{f' within {atol:g}' if atol else ''}: {found.compared} tensors match."
    return f"The checkpoints differ: {found.compared - len(found.tensors)} of {found.compared} shared tensors match."


def _rows(found: Diff) -> Rows:
    rows = [("A", found.a), ("B", found.b)]
    rows += [("Tensor", f"{name}: {_describe(tensor)}") for name, tensor in found.tensors.items()]
    rows += [("Config", f"{name}: {pair.a!r:.80} in A, {pair.b!r:.80} in B") for name, pair in found.config.items()]
    rows += [("Missing", f"B lacks {some(found.missing, limit=20)}")] if found.missing else []
    rows += [("Spare", f"only B has {some(found.spare, limit=20)}")] if found.spare else []
    return rows + [("Note", text) for text in found.notes] + [("Found", text) for text in found.findings]


def _describe(tensor: TensorDifference) -> str:
    parts = [f"{a} in A, {b} in B" for a, b in (tensor.dtypes, tensor.shapes) if a != b]
    if tensor.count:
        share = f"{tensor.count} of {math.prod(tensor.shapes[0])} values differ"
        parts.append(f"{share}, most at {tensor.at}, by {tensor.largest_error:.3g}")
    return "; ".join([*parts, tensor.mistake] if tensor.mistake else parts)
