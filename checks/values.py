"""The bytes check: every tensor and side file of the output equals the source's, bit for bit, after any cast."""

from ..errors import CheckFailedError, human_size, some
from ..models import Checkpoint
from ..tensors import whole_file
from .comparison import Comparer, Pair
from .report import Check


def pairs_of(expected: Checkpoint, actual: Checkpoint) -> list[Pair]:
    """All that must be equal, for two checkpoints that have passed the structure check."""
    pairs = [Pair(name, tensor, actual.tensors[name]) for name, tensor in expected.tensors.items()]
    pairs += [Pair(f"{copy.name} against {copy.where}", copy.kept, copy.other) for copy in actual.copies]
    for item in actual.padding:
        rows = expected.padding_for(item.name, item.rows, item.rows.shape[0])
        pairs.append(Pair(f"the padding of {item.where}", rows, item.rows))
    for name, file in expected.side_files.items():
        pairs.append(Pair(name, whole_file(file), whole_file(actual.side_files[name])))
    return pairs


def check(pairs: list[Pair], comparer: Comparer) -> Check:
    if differences := comparer.differences(pairs):
        first, *others = differences
        more = f" Also wrong: {some(other.pair.label for other in others)}." if others else ""
        raise CheckFailedError(f"The output is wrong in {first.pair.label}: {first}.{more}")
    size = human_size(sum(pair.expected.nbytes for pair in pairs))
    return Check(
        name="bytes", detail=f"{size} of tensors and side files equal the source's, bit for bit after any cast"
    )
