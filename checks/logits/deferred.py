"""Torch tensors that hold no values, but read them whenever an operation needs them.

transformers loads these as it would a state dict, with all its renaming, stacking and tying, and then runs any
architecture on them. Each weight is in memory only for the operation that uses it. Of an embedding or a stack of
experts only the rows in use are read, and a large matrix is applied in blocks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

BLOCK_BYTES = 64 << 20  # glibc maps blocks of this size and gives them back, but lets smaller ones fragment its heap
KEEP_ROWS = (aten._to_copy.default, aten.clone.default, aten.alias.default)
MOVE_VALUES = (*KEEP_ROWS, aten.cat.default, aten.stack.default, aten._unsafe_view.default)

Rows = Callable[[int, int], torch.Tensor]


@dataclass
class Supply:
    """`rows` gives a range of the first axis, if that is cheaper than the whole. A blank supply gives only zeros."""

    whole: Callable[[], torch.Tensor]
    rows: Rows | None = None
    is_blank: bool = False


class Deferred(torch.Tensor):
    supply: Supply

    @staticmethod
    def __new__(cls: Any, like: torch.Tensor, device: torch.device, supply: Supply) -> "Deferred":
        tensor: Deferred = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
        )
        tensor.supply = supply
        return tensor

    def __init__(self, like: torch.Tensor, device: torch.device, supply: Supply) -> None:
        """`like` lies on the meta device."""

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({[*self.shape]}, {self.dtype})"

    def tolist(self) -> Any:
        return self.supply.whole().tolist()

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear and len(args) > 1 and _rows_of(args[1]):
                return _linear(*args, **kwargs or {})
            if func is functional.embedding and (rows := _rows_of(args[1])):
                ids, positions = args[0].unique(return_inverse=True)
                if len(ids) and ids[0] >= 0 and ids[-1] < len(args[1]):
                    return torch.cat([rows(row, row + 1) for row in ids.tolist()])[positions]
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func is aten.detach.default:
            return Deferred(_meta(first), first.device, first.supply)
        if func is aten.equal.default and all(map(_rows_of, args)) and first.shape == args[1].shape:
            return all(torch.equal(*(side.supply.rows(*block) for side in args)) for block in _blocks(first))
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if (func.is_view or func in MOVE_VALUES) and all(isinstance(tensor, Deferred) for tensor in tensors):
            return _defer(func, args, kwargs, tensors)
        outcome = func(*_values(args), **_values(kwargs))
        if func._schema.is_mutable and isinstance(first, Deferred):  # a model that rescales its weights keeps them
            first.supply.whole, first.supply.rows = lambda: outcome, None
            return first
        return outcome


def _values(tree: Any) -> Any:
    return tree_map_only(Deferred, lambda tensor: tensor.supply.whole(), tree)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _rows_of(tensor: object) -> Rows | None:
    return tensor.supply.rows if isinstance(tensor, Deferred) and tensor.dim() else None


def _blocks(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    count = len(tensor)
    step = max(1, BLOCK_BYTES * count // max(1, tensor.numel() * tensor.element_size()))
    return ((start, min(start + step, count)) for start in range(0, max(1, count), step))


def _linear(inputs: torch.Tensor, weight: Deferred, bias: torch.Tensor | None = None) -> torch.Tensor:
    assert weight.supply.rows
    product = torch.zeros(*inputs.shape[:-1], len(weight), dtype=inputs.dtype, device=inputs.device)
    if weight.supply.is_blank and inputs.shape[-1] == weight.shape[-1]:
        return product
    for start, stop in _blocks(weight):
        product[..., start:stop] = functional.linear(inputs, weight.supply.rows(start, stop))
    return product if bias is None else product + bias


def _defer(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    device = kwargs.get("device") or inputs[0].device
    on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
    like = func(*tree_map_only(Deferred, _meta, args), **on_meta)
    is_blank = all(tensor.supply.is_blank for tensor in inputs)

    def whole() -> Any:
        return func(*_values(args), **kwargs)

    if not isinstance(like, torch.Tensor):
        supplies = [Supply(lambda at=at: whole()[at], is_blank=is_blank) for at in range(len(like))]  # type: ignore[misc]
        return [Deferred(part, device, supply) for part, supply in zip(like, supplies, strict=True)]
    if func is aten.select.int and args[1] == 0 and (rows := _rows_of(args[0])):
        at = args[2] % len(args[0])
        return Deferred(like, device, Supply(lambda: rows(at, at + 1)[0], is_blank=is_blank))
    return Deferred(like, device, Supply(whole, _rows_through(func, args, kwargs, inputs), is_blank))


def _rows_through(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Rows | None:
    """The rows of the outcome from rows of the inputs, for operations that leave the first axis alone."""
    if func is aten.stack.default and not any(args[1:]):
        return lambda start, stop: torch.stack(_values(inputs[start:stop]))
    axes = args[1:] or [0]
    on_other_axes = func in (aten.cat.default, aten.transpose.int) and all(a % max(1, inputs[0].dim()) for a in axes)
    if not (on_other_axes or func in KEEP_ROWS) or not all(map(_rows_of, inputs)):
        return None
    return lambda start, stop: func(*tree_map_only(Deferred, lambda t: t.supply.rows(start, stop), args), **kwargs)
