"""How layers are cut over pipeline stages, and which parallel sizes a model allows."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain, pairwise

from ..errors import BadInputError
from ..families.common.registry import family
from ..model import Layout, Model
from ..model.blocks.base import Block, Part
from ..model.blocks.loose import Loose

NO_EXPERTS = "needs a model with experts"
CUT_WITH_OTHERS = ("tokens", "key", "value")  # with their padding, or with the queries


def padded_vocab(vocab_size: int, layout: Layout) -> int:
    multiple = layout.vocab_multiple * layout.tp
    return -(-vocab_size // multiple) * multiple


def allowed_sizes(model: Model) -> dict[str, list[int]]:
    """The parallel sizes that the model can be written at. `pp` is for stages of equal length."""
    return {
        "tp": [size for size in _divisors(model.facts.num_attention_heads) if not _tp_obstacle(model, size)],
        "pp": _equal_stages(len(model.text.layers), in_first_stage(model)),
        "ep": _divisors(model.facts.num_experts or 1),
        **({"etp": sizes} if (sizes := _expert_tps(model)) else {}),
    }


def with_expert_tp(model: Model, layout: Layout) -> Layout:
    """By default the experts are cut like the rest, as far as they allow it."""
    if not (sizes := _expert_tps(model)):
        return replace(layout, etp=None) if layout.etp == 1 else layout
    return replace(layout, etp=layout.etp or max(size for size in sizes if layout.tp % size == 0))


def check_layout(model: Model, layout: Layout) -> None:
    experts, sizes = model.facts.num_experts, _expert_tps(model)
    obstacles = {"tp": _tp_obstacle(model, layout.tp)}
    if (experts or 1) % layout.ep:
        obstacles["ep"] = f"does not divide the {experts} experts" if experts else NO_EXPERTS
    if layout.etp and layout.etp not in sizes:
        uneven = f"does not divide an expert's intermediate size, {model.facts.moe_intermediate_size}"
        kind = "with biases" if model.facts.mlp_bias else "of this family"
        is_barred = model.facts.mlp_bias or (sizes and model.facts.moe_intermediate_size % layout.etp == 0)
        barred = f"would cut experts {kind}, which Megatron cannot"
        obstacles["etp"] = NO_EXPERTS if not sizes else barred if is_barred else uneven
    for name, obstacle in obstacles.items():
        if obstacle:
            allowed = _listed(allowed_sizes(model).get(name, [1]))
            raise BadInputError(
                f"{name.upper()} {getattr(layout, name)} {obstacle}. This model allows --{name} {allowed}."
            )


@lru_cache(8)
def _cut_parts(model: Model) -> list[tuple[Block, Part, int]]:
    """Each with the length of the axis that is cut."""
    blocks = dict.fromkeys((place.block, model.components[place.component].stream) for place in model.places())
    parts = ((block, part) for block, stream in blocks for part in block.parts(stream))
    return [(block, part, part.shape[axis]) for block, part in parts if (axis := part.partition.axis) is not None]


def _expert_tps(model: Model) -> list[int]:
    if not model.facts.num_experts:
        return []
    width = math.gcd(model.facts.moe_intermediate_size, *(size for _, part, size in _cut_parts(model) if part.experts))
    return [1] if model.facts.mlp_bias or family(model.family).megatron.has_whole_experts else _divisors(width)


def _tp_obstacle(model: Model, tp: int) -> str | None:
    stated = (block.tp_obstacle(tp) for block in model.blocks())
    uneven = (
        f"does not divide the {length} rows or columns of the {block.slot}'s {part.name}"
        for block, part, length in _cut_parts(model)
        if length % tp and not part.experts and part.name not in CUT_WITH_OTHERS and not isinstance(block, Loose)
    )
    return next(filter(None, chain(stated, uneven)), None)


def in_first_stage(model: Model) -> int:
    return min(family(model.family).megatron.in_first_stage(model) or 1, len(model.text.layers))


def stage_layers(layers: int, layout: Layout, fewest_first: int = 1) -> list[range]:
    """The layers of each pipeline stage. Stages without a count of their own share the rest equally."""

    def refusal(cause: str) -> BadInputError:
        allowed = _listed(_equal_stages(layers, fewest_first))
        return BadInputError(f"{cause} This model allows --pp {allowed}{_uneven(layers, layout.pp, fewest_first)}.")

    if layout.pp > 1 and 1 < fewest_first == layers:
        raise refusal(f"Megatron-Bridge needs all {layers} layers in one pipeline stage.")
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
        raise refusal(cause)
    counts = first + [rest // others for _ in range(others)] + last
    if counts[0] < fewest_first:
        raise refusal(
            f"Megatron-Bridge needs {fewest_first} layers in the first pipeline stage, which would have {counts[0]}."
        )
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]


def _equal_stages(layers: int, fewest_first: int) -> list[int]:
    return [pp for pp in _divisors(layers) if layers // pp >= fewest_first]


def _uneven(layers: int, pp: int, fewest_first: int) -> str:
    """The split whose longest stage is shortest, as advice."""
    if pp - 1 + fewest_first > layers or pp in _equal_stages(layers, fewest_first):
        return ""
    ends = [(share, layers - share * (pp - 2)) for share in range(1, layers)]
    firsts = [(share, both, max(both - both // 2, fewest_first)) for share, both in ends]
    _, both, first = min((max(share, first), both, first) for share, both, first in firsts if first < both)
    return f", or --pp {pp} --first-stage-layers {first} --last-stage-layers {both - first}"


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
