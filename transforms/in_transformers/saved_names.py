"""From the tensors that a model has in memory to those that `save_pretrained` writes. This imports torch.

transformers renames, splits and joins them itself. It is handed empty tensors, and each step is repeated on lazy ones.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import BadInputError
from ...tensors import Tensor, Zeros, concatenate
from ...tensors.operations.reshaped import reshaped
from ...tensors.operations.stacked import entries, stack
from . import internals
from .loaded_names import Loaded


def as_saved(loaded: Loaded, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors have names and shapes that the model has."""
    follower = _Follower()
    empty = {name: follower.stand_in(tensor) for name, tensor in tensors.items()}
    try:
        with follower:
            saved = internals.reverted(loaded.model, empty)
        return {name: follower.lazy(tensor) for name, tensor in saved.items()}
    except Exception as error:  # a model's own steps can do anything
        raise BadInputError(
            f"ckptflow cannot follow how transformers saves a {type(loaded.model).__name__} "
            f"({type(error).__name__}: {error!s:.200}). Load the checkpoint in its trainer, and save it from there."
        ) from None


class _Follower(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known: dict[int, tuple[torch.Tensor, Tensor]] = {}  # keeps each alive, so that its id stays its own

    def stand_in(self, tensor: Tensor) -> torch.Tensor:
        empty = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.torch_name), device="meta")
        self._known[id(empty)] = empty, tensor
        return empty

    def lazy(self, empty: torch.Tensor) -> Tensor:
        return self._known[id(empty)][1]

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        results = [result] if isinstance(result, torch.Tensor) else result
        given = [*map(self.lazy, args[0])] if isinstance(args[0], list | tuple) else self.lazy(args[0])
        made = STEPS[function.overloadpacket.__name__](given, [tuple(each.shape) for each in results], *args[1:])
        for empty, tensor in zip(results, made if isinstance(made, list) else [made], strict=True):
            assert tensor.shape == tuple(empty.shape)
            self._known[id(empty)] = empty, tensor
        return result


def _split(tensor: Tensor, shapes: list[Any], _sizes: Any, axis: int = 0) -> list[Tensor]:
    axis %= len(tensor.shape)
    if not axis and all(shape[0] == 1 for shape in shapes):  # experts, for which slicing would walk all ranks each time
        return [reshaped(entry, shapes[0]) for entry in entries(tensor)]
    return [tensor.slice(axis, *ends) for ends in pairwise([0, *accumulate(shape[axis] for shape in shapes)])]


def _moved(tensor: Tensor, old: int, new: int) -> Tensor:
    axes = list(range(len(tensor.shape)))
    axes.insert(new % len(axes), axes.pop(old))
    return tensor.permute(tuple(axes))


def _transposed(tensor: Tensor, _shapes: Any, first: int = 0, second: int = -1) -> Tensor:
    axes = list(range(len(tensor.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return tensor.permute(tuple(axes))


def _sliced(tensor: Tensor, _shapes: Any, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Tensor:
    return tensor.slice(axis % len(tensor.shape), *slice(start, stop, step).indices(tensor.shape[axis]))


# By torch's operators. Each takes the lazy input, the shapes of the results, and the operator's other arguments.
STEPS: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    **dict.fromkeys(
        ("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "detach", "alias"),
        lambda tensor, shapes, *_: reshaped(tensor, shapes[0]),
    ),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("transpose", "t"), _transposed),
    "slice": _sliced,
    "new_zeros": lambda tensor, shapes, *_: Zeros(tensor.dtype, shapes[0]),
    "permute": lambda tensor, _, axes: tensor.permute(tuple(axis % len(axes) for axis in axes)),
    "select": lambda tensor, _, axis, at: _moved(tensor, axis, 0).index(at % tensor.shape[axis]),
    "unbind": lambda tensor, _, axis=0: entries(_moved(tensor, axis, 0)),
    "cat": lambda tensors, shapes, axis=0: concatenate(tensors, axis % len(shapes[0])),
    "stack": lambda tensors, _, axis=0: _moved(stack(tensors), 0, axis),
}
