"""How tensors are cut over tensor-parallel ranks and layers over pipeline stages, and which sizes a model allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ..errors import BadInputError
from ..model import Architecture, Layout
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


def allowed_sizes(architecture: Architecture) -> dict[str, list[int]]:
    """The values of `tp`, `pp` and `ep` that the model can be written at. `pp` is for stages of equal length."""
    return {
        "tp": [size for size in _divisors(architecture.num_attention_heads) if not tp_obstacle(architecture, size)],
        "pp": _divisors(architecture.num_hidden_layers),
        "ep": _divisors(architecture.num_experts or 1),
    }


def check_layout(architecture: Architecture, layout: Layout) -> None:
    allowed = {axis: _listed(sizes) for axis, sizes in allowed_sizes(architecture).items()}
    if obstacle := tp_obstacle(architecture, layout.tp):
        raise BadInputError(f"TP {layout.tp} {obstacle}. This model allows --tp {allowed['tp']}.")
    if (architecture.num_experts or 1) % layout.ep:
        experts = architecture.num_experts
        obstacle = f"does not divide the {experts} experts" if experts else "needs a model with experts"
        raise BadInputError(f"EP {layout.ep} {obstacle}. This model allows --ep {allowed['ep']}.")
    stage_layers(architecture.num_hidden_layers, layout)


def tp_obstacle(architecture: Architecture, tp: int) -> str | None:
    """What keeps Megatron from running the model on this many tensor-parallel ranks."""
    heads, groups = architecture.num_attention_heads, architecture.num_key_value_heads
    if heads % tp:
        return f"does not divide the {heads} attention heads"
    if groups % tp and tp % groups:
        return f"neither divides the {groups} key/value heads nor is a multiple of them"
    if (rows := (heads + 2 * groups) * architecture.head_dim) % tp:
        return f"does not divide the {rows} rows of the fused QKV matrix"
    widths = {
        "the MLP's intermediate_size": architecture.intermediate_size if architecture.has_dense_layers else 0,
        "an expert's intermediate size": architecture.moe_intermediate_size if architecture.moe_layers else 0,
    }
    return next((f"does not divide {name}, {width}" for name, width in widths.items() if width % tp), None)


def stage_layers(layers: int, layout: Layout) -> list[range]:
    """The layers of each pipeline stage. Stages without a count of their own share the rest equally."""
    first, last = ([count] if count else [] for count in (layout.first_stage_layers, layout.last_stage_layers))
    if (first or last) and layout.pp == 1:
        raise BadInputError("--first-stage-layers and --last-stage-layers need --pp 2 or more.")
    others, rest = layout.pp - len(first + last), layers - sum(first + last)
    if not (rest >= others and rest % others == 0 if others else rest == 0):
        cause = f"PP {layout.pp} does not divide the {layers} layers."
        if first or last:
            cause = (
                f"--first-stage-layers and --last-stage-layers leave {rest} of the {layers} layers "
                f"for the {others} other stages of --pp {layout.pp}, which must have equal shares of one or more."
            )
        raise BadInputError(f"{cause} This model allows --pp {_listed(_divisors(layers))}{_uneven(layers, layout.pp)}.")
    counts = first + [rest // others for _ in range(others)] + last
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]


def _uneven(layers: int, pp: int) -> str:
    """The split whose longest stage is shortest, as advice."""
    if pp > layers or layers % pp == 0:
        return ""
    ends = [(share, layers - share * (pp - 2)) for share in range(1, layers)]
    _, both = min((max(share, -(-both // 2)), both) for share, both in ends if both >= 2)
    return f", or --pp {pp} --first-stage-layers {both - both // 2} --last-stage-layers {both // 2}"


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
