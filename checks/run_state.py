"""The optimizer's state and a run's counters, in the forms in which checks compare them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..errors import BadInputError, BadWeightsError, CheckFailedError, some
from ..families.common.hugging_face import labelled
from ..model import Checkpoint, Role
from ..model.checkpoint import MASTER
from ..storage import Storage
from ..tensors import Tensor, cast
from ..tensors.operations.shifted import shift_of
from .bytes.comparison import Comparer, Pair
from .report import Check

MASTERS_ROUND = Check(name="masters", detail="every master weight rounds to its weight, bit for bit")
SAMPLED = 1024  # values of one row


def labelled_with_state(checkpoint: Checkpoint[Any]) -> Checkpoint:
    """As `labelled`, with each tensor of the run as one more."""
    named, state = labelled(checkpoint), state_of(checkpoint)
    return replace(named, tensors=named.tensors | state.tensors, padding=named.padding + state.padding)


def state_of(checkpoint: Checkpoint[Any]) -> Checkpoint:
    tensors, padding = dict[str, Tensor](), []
    for kind in checkpoint.run.state if checkpoint.run else ():
        own = _as_stored(checkpoint.state(kind))
        tensors |= {f"{kind} of {name}": tensor for name, tensor in own.tensors.items()}
        padding += [
            replace(item, name=f"{kind} of {item.name}", where=f"{kind} of {item.where}") for item in own.padding
        ]
    tensors |= {name: value for name, value in _progress(checkpoint).items() if isinstance(value, Tensor)}
    return replace(checkpoint, tensors=tensors, padding=tuple(padding))


def progress_differences(first: Checkpoint[Any], second: Checkpoint[Any]) -> dict[str, tuple[Any, Any]]:
    ours, theirs = (
        {name: value for name, value in _progress(side).items() if not isinstance(value, Tensor)}
        for side in (first, second)
    )
    pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
    return {name: (one, other) for name, (one, other) in pairs.items() if one != other and repr(one) != repr(other)}


def read_back(actual: Checkpoint[Role], expected: Checkpoint[Any]) -> Checkpoint[Role]:
    """The output with its run, whose counters and settings must be those that were meant."""
    try:
        actual = actual.saved_run.read(actual) if actual.saved_run else actual
    except BadInputError as error:
        raise CheckFailedError(f"The output's optimizer state does not read back. {error}") from None
    for name, (wanted, found) in progress_differences(expected, actual).items():
        raise CheckFailedError(f"The output has {name} = {found!r:.80} in place of {wanted!r:.80}.")
    return actual


def masters_and_weights(checkpoint: Checkpoint[Role], *, sampled: bool = False) -> list[Pair]:
    """Each weight, and its master rounded. A sample is the start of each tensor and its end."""
    weights, masters = _as_stored(checkpoint), _as_stored(checkpoint.state(MASTER))
    both = [(name, weights.tensors[name], master) for name, master in masters.tensors.items()]
    rows = {item.name: item.rows for item in weights.padding}
    both += [(f"the padding of {item.name}", rows[item.name], item.rows) for item in masters.padding]
    if sampled:
        both = [(name, _corner(one, at), _corner(other, at)) for name, one, other in both for at in (0, -1)]
    return [Pair(name, weight, cast(master, weight.dtype, name)) for name, weight, master in both]


def require_rounding(pairs: list[Pair], storage: Storage, comparer: Comparer) -> None:
    """A flat buffer that is read in the wrong order has the right length, and only this shows it."""
    storage.fetch(comparer.reads_of(pairs))
    if wrong := [*dict.fromkeys(found.pair.label for found in comparer.differences(pairs))]:
        raise BadWeightsError(
            f"The optimizer's master weights do not round to the weights in {some(wrong)}. Either the layout of "
            "its flat buffers is not the one that the run's args state, and cannot be proved, or the checkpoint was "
            "changed after it was saved."
        )


def _as_stored(checkpoint: Checkpoint[Role]) -> Checkpoint:
    """A gain that Megatron stores less 1 has its state stored as it is."""
    named = labelled(checkpoint)
    return replace(
        named, tensors={name: shift.source if (shift := shift_of(t)) else t for name, t in named.tensors.items()}
    )


def _corner(tensor: Tensor, at: int) -> Tensor:
    for axis, length in enumerate(tensor.shape):
        size = min(length, SAMPLED if axis == len(tensor.shape) - 1 else 1)
        tensor = tensor.slice(axis, length - size, length) if at else tensor.slice(axis, 0, size)
    return tensor


def _progress(checkpoint: Checkpoint[Any]) -> dict[str, Any]:
    return dict(_leaves("run", checkpoint.run.progress)) if checkpoint.run else {}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}.{key}", member)
    else:
        yield path, value
