"""The bytes check: every tensor and side file of the output equals the source's, bit for bit, after any cast."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...errors import CheckFailedError, human_size, some
from ...hazards import Hazard
from ...model import Checkpoint
from ...model.masks import may_be_infinite
from ...tensors import Tensor, whole_file
from ...tensors.computed import Computed
from ...tensors.operations.shifted import shift_of, shifted
from ..report import Check, Evidence
from .comparison import Comparer, Difference, Pair
from .mistakes import Diagnosis

MOST_NAMED = 20


def pairs_of(expected: Checkpoint, actual: Checkpoint) -> list[Pair]:
    """All that must be equal, for two checkpoints that have passed the structure check.

    A tensor's copies and padding follow it, since they lie near it in the files.
    """
    by_tensor = {name: [_as_stored(name, tensor, actual.tensors[name])] for name, tensor in expected.tensors.items()}
    for copy in actual.copies:
        by_tensor.setdefault(copy.name, []).append(Pair(f"{copy.name} against {copy.where}", copy.kept, copy.other))
    for item in actual.padding:
        rows = expected.padding_for(item.name, item.rows, item.rows.shape[0])
        by_tensor.setdefault(item.name, []).append(Pair(f"the padding of {item.where}", rows, item.rows))
    pairs = [pair for own in by_tensor.values() for pair in own]
    for name, file in expected.side_files.items():
        if actual.side_files[name] is not file:  # else the format has none
            pairs.append(Pair(name, whole_file(file), whole_file(actual.side_files[name])))
    return pairs


def _as_stored(name: str, expected: Tensor, actual: Tensor) -> Pair:
    """Shifting a gain there and back would round it twice."""
    shift = shift_of(actual)
    return Pair(name, shifted(expected, -shift.by), shift.source) if shift else Pair(name, expected, actual)


def require_equal(expected: Checkpoint, pairs: list[Pair], comparer: Comparer) -> list[str]:
    """Returns the names of the tensors that hold NaN or infinity."""
    non_finite: list[str] = []
    if differences := comparer.differences(pairs, non_finite=non_finite):
        first, *others = differences
        more = f" Also wrong: {some(other.pair.label for other in others)}." if others else ""
        cause = _cause(expected, first, comparer)
        raise CheckFailedError(f"The output is wrong in {first.pair.label}: {first}.{cause}{more}")
    return [name for name in non_finite if name in expected.tensors]


def evidence(
    expected: Checkpoint, pairs: list[Pair], non_finite: list[str], comparer: Comparer, *, is_filled: bool
) -> Evidence:
    """For pairs that were found equal."""
    size = human_size(sum(pair.expected.nbytes for pair in pairs))
    whose = "the planned values" if is_filled else "the source's"
    is_worked_out = not is_filled and any(map(_is_worked_out, expected.tensors.values()))
    after = "the job's own arithmetic" if is_worked_out else "any cast"
    detail = f"{size} of tensors and side files equal {whose}, bit for bit after {after}"
    hazards = non_finite_hazards(expected.tensors, non_finite, replace(comparer, advance=lambda _: comparer.advance(0)))
    return Evidence(checks=[Check(name="bytes", detail=detail)], hazards=hazards)


def non_finite_hazards(tensors: Mapping[str, Tensor], names: list[str], comparer: Comparer) -> list[Hazard]:
    """`names` hold NaN or infinity. A mask or a bound may be infinite."""
    masks = {name: tensors[name] for name in names if may_be_infinite(name, tensors[name])}
    with_nan = {
        block.tag for block in comparer.blocks(masks) if np.isnan(block.bits.view(block.piece.dtype.numpy)).any()
    }
    if not (spoiled := [name for name in names if name not in masks or name in with_nan]):
        return []
    cause = f"The output would hold NaN or infinity in {some(spoiled, MOST_NAMED)}, as its input does."
    return [Hazard("non-finite", f"{cause} Take an earlier checkpoint if training diverged, or else a fresh copy.")]


def _is_worked_out(tensor: Tensor) -> bool:
    """As by dequantising or merging."""
    return isinstance(tensor, Computed) or any(map(_is_worked_out, tensor.children()))


def _cause(expected: Checkpoint, difference: Difference, comparer: Comparer) -> str:
    name, _, actual = difference.pair
    if name not in expected.tensors:
        return ""
    diagnosis = Diagnosis(expected.tensors, expected.config, replace(comparer, advance=lambda _: comparer.advance(0)))
    mistake = diagnosis.explain(name, actual, difference)
    return f" Recognised: {mistake}." if mistake else ""
