"""The bytes check: every tensor and side file of the output equals the source's, bit for bit, after any cast."""

from ..errors import CheckFailedError, human_size, some
from ..models import Checkpoint
from ..tensors import Zeros, whole_file
from .comparison import Comparer, Pair
from .report import Check


def pairs_of(expected: Checkpoint, actual: Checkpoint) -> list[Pair]:
    """All that must be equal, for two checkpoints that have passed the structure check."""
    pairs = [Pair(name, tensor, actual.tensors[name]) for name, tensor in expected.tensors.items()]
    pairs += [Pair(f"{copy.name} against {copy.where}", copy.kept, copy.other) for copy in actual.copies]
    pairs += [
        Pair(f"the padding of {name}", Zeros(rows.dtype, rows.shape), rows) for name, rows in actual.padding.items()
    ]
    for name, file in expected.side_files.items():
        pairs.append(Pair(name, whole_file(file), whole_file(actual.side_files[name])))
    return pairs


def check(pairs: list[Pair], comparer: Comparer) -> Check:
    if differences := comparer.differences(pairs):
        first, *others = differences
        more = f" Also wrong: {some(other.pair.label for other in others)}." if others else ""
        raise CheckFailedError(f"The output is wrong in {first.pair.label}: {first}.{more} Nothing was published.")
    size = human_size(sum(pair.expected.nbytes for pair in pairs))
    return Check(
        name="bytes", detail=f"{size} of tensors and side files equal the source's, bit for bit after any cast"
    )
