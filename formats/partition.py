"""How tensors are cut over tensor-parallel ranks, and layers over pipeline stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ..errors import BadInputError
from ..models import Layout
from ..tensors import Tensor, concatenate, interleave


@dataclass(frozen=True)
class Partition:
    """The axis is `blocks` equal blocks, and each rank holds its slice of every block. No axis means a copy."""

    axis: int | None
    blocks: int = 1

    def pieces(self, tensor: Tensor, rank: int, ranks: int) -> list[tuple[tuple[int, ...], Tensor]]:
        """What a rank holds, each piece with its offsets in the whole tensor."""
        origin = (0,) * len(tensor.shape)
        if self.axis is None:
            return [(origin, tensor)]
        axis = self.axis
        size, rest = divmod(tensor.shape[axis], self.blocks * ranks)
        if rest:
            raise ValueError(f"axis {axis} of {tensor.shape} is not {self.blocks} blocks for {ranks} ranks")
        starts = [(block * ranks + rank) * size for block in range(self.blocks)]
        return [((*origin[:axis], at, *origin[axis + 1 :]), tensor.slice(axis, at, at + size)) for at in starts]

    def shard(self, tensor: Tensor, rank: int, ranks: int) -> Tensor:
        return concatenate([piece for _, piece in self.pieces(tensor, rank, ranks)], self.axis or 0)

    def merge(self, shards: Sequence[Tensor]) -> Tensor:
        return shards[0] if self.axis is None else interleave(shards, self.axis, self.blocks)


COPY = Partition(None)
ROWS = Partition(0)
COLUMNS = Partition(1)
GATED_ROWS = Partition(0, blocks=2)


def padded_vocab(vocab_size: int, layout: Layout) -> int:
    multiple = layout.vocab_multiple * layout.tp
    return -(-vocab_size // multiple) * multiple


def stage_layers(layers: int, layout: Layout) -> list[range]:
    """The layers of each pipeline stage. Stages without a count of their own share the rest equally."""
    first, last = ([count] if count else [] for count in (layout.first_stage_layers, layout.last_stage_layers))
    if (first or last) and layout.pp == 1:
        raise BadInputError("--first-stage-layers and --last-stage-layers need --pp 2 or more.")
    others, rest = layout.pp - len(first + last), layers - sum(first + last)
    fits = rest >= others and rest % others == 0 if others else rest == 0
    if not fits and (first or last):
        raise BadInputError(
            f"--first-stage-layers and --last-stage-layers leave {rest} of the {layers} layers "
            f"for the {others} other stages of --pp {layout.pp}, which must have equal shares of one or more."
        )
    if not fits:
        raise BadInputError(
            f"PP {layout.pp} does not divide the {layers} layers. Choose another --pp, "
            "or make the stages uneven with --first-stage-layers or --last-stage-layers."
        )
    counts = first + [rest // others for _ in range(others)] + last
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
