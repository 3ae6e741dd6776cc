"""Multi-token prediction layers, as families describe and name them."""

from collections.abc import Iterable
from dataclasses import replace

from ...containers import limits
from ...errors import BadInputError
from ...model import EMBEDDING, HEAD, Component, Model, Rule, prediction
from ...model.blocks.base import Block
from ...model.blocks.ends import Predictor
from ...model.naming import Repeat
from ...model.rules import modules, under
from ...model.structure import PREDICTOR
from .decoder import ATTENTION, DENSE, EXPERTS

AFTER = "model.layers.{after}."
JOINING = modules("predictor", embedding_norm="enorm", hidden_norm="hnorm", projection="eh_proj")


def predicting(model: Model, count: int, *blocks: Block, most: int | None = None) -> Model:
    """With so many prediction layers of these blocks. Some namings have room for no more than `most`."""
    limits.LAYERS.require(count, "The config, by its count of prediction layers,")
    if most and count > most:
        raise BadInputError(f"The config counts {count} prediction layers, and Megatron has names for only {most}.")
    own = Component(model.text.stream, layers=((Predictor(), *blocks),) * count)
    return replace(model, components={**model.components, PREDICTOR: own}) if count else model


def after_the_layers(*rules: Rule, norm: str = "shared_head.norm") -> dict[str, list[Rule]]:
    """DeepSeek's names: it is one more layer. `rules` are as for `in_layers`."""
    own = (*JOINING, *modules("predictor", norm=norm), *rules, *ATTENTION, *DENSE, *EXPERTS)
    return {PREDICTOR: under(AFTER, own)}


def under_mtp(*rules: Rule) -> dict[str, list[Rule]]:
    """Qwen's names, which have room for one."""
    norms = modules("predictor", "mtp.pre_fc_norm_", embedding_norm="embedding", hidden_norm="hidden")
    layer = under("mtp.layers.{layer}.", (*rules, *ATTENTION, *DENSE, *EXPERTS))
    return {PREDICTOR: [*norms, *modules("predictor", "mtp.", projection="fc", norm="norm"), *layer]}


def repeated_ends(model: Model, after: str = AFTER) -> Iterable[Repeat]:
    """Releases store the embedding and the head again in each, and servers load them from there."""
    ends = {"embed_tokens": EMBEDDING, "shared_head.head": EMBEDDING if model.facts.tie_word_embeddings else HEAD}
    layers = (after.format(after=len(model.text.layers) + at) for at in range(len(model.predictors)))
    return [
        Repeat(f"{layer}{name}.weight", role, prediction.COPY_RULE, is_written=True)
        for layer in layers
        for name, role in ends.items()
    ]
