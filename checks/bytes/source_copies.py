"""Where a source stores a tensor more than once and the job keeps one copy, the others must agree with it."""

from collections.abc import Sequence

from ...errors import BadWeightsError
from ...model import Copy
from ...tensors import DType, Tensor, cast
from ..report import Check
from .comparison import Comparer, Pair

ROUNDING = 2.0**-7  # one step of bfloat16, as a share of the tensor's largest value


def check(copies: Sequence[Copy], comparer: Comparer) -> tuple[Check, list[str]]:
    """Copies that drifted apart by rounding give warnings. Any larger difference is an error."""
    warnings = []
    pairs = [_pair(copy) for copy in copies]
    spare = {pair.label for pair, copy in zip(pairs, copies, strict=True) if copy.may_differ}
    for difference in comparer.differences(pairs):
        message = f"The source's {difference.pair.label}: {difference}."
        if difference.pair.label in spare:
            warnings.append(f"{message} The output has room for one, so the prediction layer uses the first.")
            continue
        if difference.largest > ROUNDING * comparer.largest_magnitude(difference.pair.expected):
            raise BadWeightsError(
                f"{message} Keeping either one would change the model. "
                "If a head is not really tied, set tie_word_embeddings to false in the config."
            )
        warnings.append(f"{message} That is within rounding, and the first is kept.")
    detail = f"{len(copies)} tensors that the source stores again agree with the copy that is kept"
    return Check(name="copies", detail=detail), warnings


def _pair(copy: Copy) -> Pair:
    label = f"{copy.name} is not equal to {copy.where}"
    both: list[Tensor] = [copy.kept, copy.other]
    if copy.kept.dtype != copy.other.dtype and all(tensor.dtype.is_plain_float for tensor in both):
        both = [cast(tensor, DType.F64, copy.name) for tensor in both]
    if len({(tensor.dtype, tensor.shape) for tensor in both}) > 1:
        raise BadWeightsError(f"The source's {label}: they differ in dtype or shape.")
    return Pair(label, *both)
