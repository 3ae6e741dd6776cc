"""Hands lazy tensors to torch, as `Deferred` ones."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field

import torch

from ...tensors import DType, Tensor, evaluate
from ..bytes.comparison import Comparer
from .deferred import Deferred, Supply

JITTER = 2.0**-23  # one step of float32


@dataclass
class Weights:
    """Without a `comparer` to read through, every weight is zero, and every integer one: a model may divide by those.

    torch, and not our own cast, rounds the tensors named in `rounded`. `jitter` moves each value by about one step of
    float32. NaN and infinity are taken as zero: they would spread to every state, and leave nothing to compare.
    """

    comparer: Comparer | None
    rounded: Mapping[str, DType] = field(default_factory=dict)
    jitter: bool = False
    used: set[str] = field(default_factory=set)

    def defer(self, name: str, tensor: Tensor) -> Deferred:
        dtype = torch.float32 if tensor.dtype.is_plain_float else _torch_dtype(tensor.dtype)
        is_integer = not dtype.is_floating_point

        def read(part: Tensor) -> torch.Tensor:
            self.used.add(name)
            if not self.comparer or not part.count:
                return torch.full(part.shape, int(is_integer), dtype=dtype)
            values = _read(part, self.comparer)
            return self._adjusted(name, values) if part.dtype.is_plain_float else values

        is_zero = not (self.comparer or is_integer)
        supply = Supply(lambda: read(tensor), lambda start, stop: read(tensor.slice(0, start, stop)), is_zero)
        return Deferred(torch.empty(tensor.shape, dtype=dtype, device="meta"), torch.device("cpu"), supply)

    def _adjusted(self, name: str, values: torch.Tensor) -> torch.Tensor:
        values = values.to(_torch_dtype(self.rounded[name]) if name in self.rounded else values.dtype).float()
        if values.dim() and not values.sum().isfinite():  # a lone infinity is a bound, and means no bound
            values.nan_to_num_(0.0, 0.0, 0.0)
        if self.jitter:
            values *= 1 + JITTER * torch.randn(values.shape, generator=torch.Generator().manual_seed(len(self.used)))
        return values


def _torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def _read(tensor: Tensor, comparer: Comparer) -> torch.Tensor:
    content, done = torch.empty(tensor.nbytes, dtype=torch.uint8), 0
    buffer = content.numpy().data
    comparer.announce(tensor.ranges())
    with closing(evaluate([[(None, tensor)]], comparer.read, comparer.memory)) as blocks:
        for (block,) in blocks:
            buffer[done : done + block.bits.nbytes] = block.data
            done += block.bits.nbytes
    comparer.advance(done)
    return content.view(_torch_dtype(tensor.dtype)).reshape(tensor.shape)
