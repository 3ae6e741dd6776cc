"""Hands lazy tensors to torch, as `Deferred` ones."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

import torch

from ...storage import merge_ranges
from ...storage.cache.recent_reads import RecentReads
from ...tensors import DType, Tensor, evaluate, reading_order
from ..bytes.comparison import Comparer
from . import lockstep
from .deferred import BLOCK_BYTES, Deferred, Supply

JITTER = 2.0**-23  # one step of float32
LAYER = re.compile(r".*?\.\d+\.")
EXPERT = re.compile(r"\.experts\.(\d+)\.")
SMALL_LAYER = 16 << 20
SMALL_TABLE = 1 << 20  # of a larger embedding or stack of experts, only the rows in use are downloaded


class Downloads:
    """Reads for all passes of a check. It remembers a block of the source and one of the output, and a little more."""

    def __init__(self, comparer: Comparer) -> None:
        self._comparer, self.advance = comparer, comparer.advance
        self._recent = RecentReads(comparer.read, 2 * (BLOCK_BYTES + SMALL_LAYER))

    def values(self, tensor: Tensor, neighbours: list[Tensor], expert: int) -> torch.Tensor:
        """Its `neighbours` will be needed soon, and may share its request."""
        comparer, recent = self._comparer, self._recent
        if recent.missing(tensor.ranges()):
            lockstep.give_way(expert)
        if recent.missing(tensor.ranges()):
            spans = recent.missing(merge_ranges(span for own in neighbours for span in own.ranges()))
            if sum(span.size for span in spans) <= SMALL_LAYER:
                comparer.announce(spans)
                for file, start, stop in spans:
                    recent.read_into(file, start, memoryview(bytearray(stop - start)))
            comparer.announce(recent.missing(reading_order([[tensor]], comparer.memory)))
        content, done = torch.empty(tensor.nbytes, dtype=torch.uint8), 0
        buffer = content.numpy().data
        with closing(evaluate([[(None, tensor)]], recent.read_into, comparer.memory)) as blocks:
            for (block,) in blocks:
                buffer[done : done + block.bits.nbytes] = block.data
                done += block.bits.nbytes
        return content.view(_torch_dtype(tensor.dtype)).reshape(tensor.shape)


@dataclass
class Weights:
    """Without `downloads` to read through, every weight is zero, and every integer one: a model may divide by those.

    torch, and not our own cast, rounds the tensors named in `rounded`. `jitter` moves each value by about one step of
    float32. NaN and infinity are taken as zero: they would spread to every state, and leave nothing to compare.
    """

    downloads: Downloads | None
    rounded: Mapping[str, DType] = field(default_factory=dict)
    jitter: bool = False
    used: set[str] = field(default_factory=set)
    bytes_read: int = 0
    _layers: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def count(self, names: Iterable[str], size: int) -> None:
        self.used.update(names)
        self.bytes_read += size
        if self.downloads:
            self.downloads.advance(size)

    def defer(self, name: str, tensor: Tensor) -> Deferred:
        dtype = torch.float32 if tensor.dtype.is_plain_float else _torch_dtype(tensor.dtype)
        is_integer = not dtype.is_floating_point
        layer, expert = LAYER.match(name), EXPERT.search(name)
        is_stack = "expert" in name and len(tensor.shape) > 2
        neighbours = self._layers[layer[0]] if layer and not (expert or is_stack) else []
        neighbours += [tensor] if (layer and not is_stack) or tensor.nbytes <= SMALL_TABLE else []

        def read(part: Tensor, row: int = -1) -> torch.Tensor:
            if not self.downloads or not part.count:
                self.used.add(name)
                return torch.full(part.shape, int(is_integer), dtype=dtype)
            values = self.downloads.values(part, neighbours, int(expert[1]) if expert else row if is_stack else -1)
            self.count([name], part.nbytes)
            return self._adjusted(name, values) if part.dtype.is_plain_float else values

        is_zero = not (self.downloads or is_integer)
        supply = Supply(lambda: read(tensor), lambda start, stop: read(tensor.slice(0, start, stop), start), is_zero)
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
