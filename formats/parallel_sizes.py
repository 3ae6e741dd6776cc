"""How layers are cut over pipeline stages, and which parallel sizes a model allows."""

from itertools import accumulate, pairwise

from ..errors import BadInputError
from ..families.common.registry import family
from ..model import Layout, Model
from ..model.blocks.base import Block


def padded_vocab(vocab_size: int, layout: Layout) -> int:
    multiple = layout.vocab_multiple * layout.tp
    return -(-vocab_size // multiple) * multiple


def allowed_sizes(model: Model) -> dict[str, list[int]]:
    """The values of `tp`, `pp` and `ep` that the model can be written at. `pp` is for stages of equal length."""
    blocks = model.blocks()
    return {
        "tp": [size for size in _divisors(model.facts.num_attention_heads) if not _tp_obstacle(blocks, size)],
        "pp": _divisors(family(model.family).megatron.layer_count(model)),
        "ep": _divisors(model.facts.num_experts or 1),
    }


def check_layout(model: Model, layout: Layout) -> None:
    if obstacle := _tp_obstacle(model.blocks(), layout.tp):
        raise BadInputError(f"TP {layout.tp} {obstacle}. This model allows --tp {_listed(allowed_sizes(model)['tp'])}.")
    if ((experts := model.facts.num_experts) or 1) % layout.ep:
        obstacle = f"does not divide the {experts} experts" if experts else "needs a model with experts"
        raise BadInputError(f"EP {layout.ep} {obstacle}. This model allows --ep {_listed(allowed_sizes(model)['ep'])}.")


def _tp_obstacle(blocks: list[Block], tp: int) -> str | None:
    return next(filter(None, (block.tp_obstacle(tp) for block in blocks)), None)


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
