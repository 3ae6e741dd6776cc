"""How a tensor is cut over tensor-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ..tensors import Tensor, concatenate


@dataclass(frozen=True)
class Partition:
    """The axis is blocks in the proportions of `shares`, and each rank holds its slice of each. No axis is a copy.

    Where there are more ranks than `most`, neighbours hold the same shard.
    """

    axis: int | None
    shares: tuple[int, ...] = (1,)
    most: int | None = None

    def pieces(self, tensor: Tensor, rank: int, ranks: int) -> list[tuple[tuple[int, ...], Tensor]]:
        """What a rank holds, each piece with its offsets in the whole tensor."""
        origin = (0,) * len(tensor.shape)
        if (axis := self.axis) is None:
            return [(origin, tensor)]
        pieces = []
        for start, stop in self._blocks(tensor.shape[axis]):
            size, rest = divmod(stop - start, ranks)
            if rest:
                raise ValueError(f"axis {axis} of {tensor.shape} cannot be cut for {ranks} ranks")
            at = start + rank * size
            pieces.append(((*origin[:axis], at, *origin[axis + 1 :]), tensor.slice(axis, at, at + size)))
        return pieces

    def shard(self, tensor: Tensor, rank: int, ranks: int) -> Tensor:
        if self.axis is None:
            return tensor
        alike = self._alike(ranks)
        return concatenate([piece for _, piece in self.pieces(tensor, rank // alike, ranks // alike)], self.axis)

    def merge(self, shards: Sequence[Tensor]) -> Tensor:
        if (axis := self.axis) is None:
            return shards[0]
        blocks, shards = self._blocks(shards[0].shape[axis]), shards[:: self._alike(len(shards))]
        return concatenate([shard.slice(axis, start, stop) for start, stop in blocks for shard in shards], axis)

    def _alike(self, ranks: int) -> int:
        return max(ranks // (self.most or ranks), 1)

    def _blocks(self, length: int) -> list[tuple[int, int]]:
        total = sum(self.shares)
        return list(pairwise(length * bound // total for bound in accumulate(self.shares, initial=0)))


COPY = Partition(None)
ROWS = Partition(0)
COLUMNS = Partition(1)
GATED_ROWS = Partition(0, (1, 1))
