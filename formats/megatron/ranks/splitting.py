"""What each rank of a pipeline stage holds. Its files differ only in their tensors, so one layout serves them."""

import math
import re
import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ....containers import Segment
from ....containers.lazy_files import Sharded, Share
from ....containers.torch import torch_layout
from ....model import HEAD
from ....model.blocks.loose import Opaque
from ....model.partition import COPY, Partition
from ....tensors import DType, Tensor, Zeros
from ....tensors.expressions import SHAPES_REMEMBERED, Shape
from .. import names
from ..resume import buffers
from ..target import Placed, Target

LINEAR = re.compile(r"(.*\.(?:linear_\w+|(?:in|out|eh)_proj)\.)weight\d*")

Saved = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Cut:
    partition: Partition
    ranks: int

    def __call__(self, tensor: Tensor, process: int) -> Tensor:
        return self.partition.shard(tensor, process % self.ranks, self.ranks)


_cut = cache(_Cut)
NO_STATE = Share(Zeros(DType.U8, (0,)), _cut(COPY, 1))


class _Named(NamedTuple):
    name: str
    share: Share
    placed: Placed


class StageFiles:
    """`process` counts within the stage, and `ep` numbers the run of experts that it holds."""

    def __init__(self, target: Target, number: int, saved_args: Saved, common: Saved) -> None:
        self._target, self._stage, self._args, self._common = target, target.stages[number], saved_args, common
        self._is_grouped = buffers.is_grouped(saved_args)
        shared = [*map(self._named, self._stage.shared)]
        self._shares = [self._model([*shared, *map(self._named, own)]) for own in self._stage.experts]
        self._patterns: dict[object, list[Segment]] = {}
        self._files: dict[int, tuple[list[Segment], list[Share]]] = {}

    def state(self, process: int, ep: int) -> Saved:
        return {name: share and share.cut(share.whole, process) for name, share in self._shares[ep].items()}

    def file(self, process: int, ep: int) -> Sharded:
        if ep not in self._files:
            self._files[ep] = self._lay_out(self._shares[ep])
        return Sharded(*self._files[ep], process % math.lcm(self._target.layout.tp, self._target.etp))

    def _lay_out(self, held: dict[str, Share | None]) -> tuple[list[Segment], list[Share]]:
        model = {name: own and _stand_in(own.cut, own.whole.dtype, own.whole.shape) for name, own in held.items()}
        if (alike := (*model, *model.values())) not in self._patterns:
            self._patterns[alike] = torch_layout.layout(self._common | {"model": model})
        pattern, shares = self._patterns[alike], [own for own in held.values() if own and own.whole.count]
        tensors = [segment for segment in pattern if isinstance(segment, Tensor)]
        common = [NO_STATE._replace(whole=tensor) for tensor in tensors[: len(tensors) - len(shares)]]
        return pattern, common + shares

    def _model(self, held: list[_Named]) -> dict[str, Share | None]:
        if not self._args["no_save_optim"]:  # their order is then that of the flat buffers
            held.sort(key=lambda own: buffers.position(own.placed.bound.name, self._args))
        model: dict[str, Share | None] = {name: share for name, share, _ in held}
        for name, _, placed in held:
            if not isinstance(placed.bound.place.block, Opaque) and (match := LINEAR.fullmatch(name)):
                model[match[1] + names.EXTRA_STATE] = NO_STATE
        if self._stage is self._target.stages[-1]:
            model[names.IN_MEMORY.name_of(HEAD, self._target.model).removesuffix("weight") + names.EXTRA_STATE] = None
        return model

    def _named(self, placed: Placed) -> _Named:
        (bound, site, tensor), target = placed, self._target
        is_renumbered = site.layer is not None and site.number is not None
        prefix = (site._replace(number=(site.layer or 0) - self._stage.layers.start) if is_renumbered else site).prefix
        local = "" if bound.expert is None else str(bound.expert % target.local_experts)
        name = prefix + (placed.within("") + local if self._is_grouped else placed.within(f"local_experts.{local}."))
        cut = _cut(bound.partition, target.layout.tp if bound.expert is None else target.etp)
        return _Named(sys.intern(buffers.spelled(name, self._args)), Share(tensor, cut), placed)


@lru_cache(SHAPES_REMEMBERED)
def _stand_in(cut: _Cut, dtype: DType, shape: Shape) -> Tensor:
    return Zeros(dtype, cut(Zeros(dtype, shape), 0).shape)
