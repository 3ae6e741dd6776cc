"""Parts from which families describe their models, and the names that most of them share."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...errors import BadInputError
from ...model import Component, Config, Facts, Model, Rule
from ...model.blocks.attention import Attention
from ...model.blocks.base import Block, Stream
from ...model.blocks.ends import Embedding, Head
from ...model.blocks.mlp import MLP
from ...model.rope import FULL, SLIDING
from ...model.rules import fused, modules, plain, under
from ...model.structure import TEXT, Layer

LAYER = "model.layers.{layer}."
ENDS = [*modules("embedding", tokens="model.embed_tokens"), *modules("head", norm="model.norm", tokens="lm_head")]
ATTENTION = [
    *modules("attention", norm="input_layernorm"),
    *modules("attention", "self_attn.", query="q_proj", key="k_proj", value="v_proj", output="o_proj"),
    *modules("attention", "self_attn.", query_norm="q_norm", key_norm="k_norm"),
]
DENSE = modules("mlp", norm="post_attention_layernorm", gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj")
# As transformers 5 holds them in memory.
STACKED_EXPERTS = [
    Rule("experts", "experts.gate_up_proj", ("gate", "up"), stacked=True),
    Rule("experts", "experts.down_proj", ("down",), stacked=True),
]
EXPERTS = [
    *modules("experts", norm="post_attention_layernorm", router="mlp.gate"),
    *plain("experts", router_bias="mlp.gate.e_score_correction_bias"),
    *modules("experts", "mlp.experts.{expert}.", gate="gate_proj", up="up_proj", down="down_proj"),
    *under("mlp.", STACKED_EXPERTS),
    *modules("experts", "mlp.shared_experts.", shared_gate="gate_proj", shared_up="up_proj", shared_down="down_proj"),
]
FUSED_MLP = fused("mlp", "mlp.gate_up_proj", "gate", "up")


def in_layers(*rules: Rule) -> dict[str, list[Rule]]:
    """Llama's names for a whole model, but for these within each layer."""
    return {TEXT: [*ENDS, *under(LAYER, (*rules, *ATTENTION, *DENSE, *EXPERTS))]}


def decoder(config: Any, layers: Iterable[Layer], spare: Layer = ()) -> Component:
    return Component(Stream.of(config), (Embedding.of(config),), tuple(layers), (Head.of(config),), spare)


def attentions(config: Any, sliding: Collection[int] | None = None, **given: Any) -> list[Attention]:
    """One for each layer. Any window is in the layers `sliding`, or else in all."""
    windowed = Attention.of(config, **given)
    full = replace(windowed, sliding_window=None)
    return [windowed if sliding is None or layer in sliding else full for layer in range(config.num_hidden_layers)]


def dense(config: Any, sliding: Collection[int] | None = None) -> Model:
    mlp = MLP.of(config)
    return Model({TEXT: decoder(config, [(attention, mlp) for attention in attentions(config, sliding)])})


def sparse(config: Any, mixers: Sequence[Block], experts: Block, moe_layers: Collection[int] | None = None) -> Model:
    """With experts in `moe_layers`, or else in all, and an MLP in the others."""
    mlp = MLP.of(config)
    layers = [(mixer, experts if moe_layers is None or at in moe_layers else mlp) for at, mixer in enumerate(mixers)]
    return Model({TEXT: decoder(config, layers, spare=(mlp, experts))})


def layers_of_kind(kinds: Sequence[str] | None, kind: str, otherwise: Iterable[int]) -> tuple[int, ...]:
    """Those that `layer_types` lists, where the config has that."""
    return tuple(layer for layer, own in enumerate(kinds) if own == kind) if kinds else tuple(otherwise)


def expert_layers(config: Any) -> tuple[int, ...]:
    """By `mlp_layer_types`, where the family has that, or else from `first_k_dense_replace` on."""
    kinds, count = getattr(config, "mlp_layer_types", None), config.num_hidden_layers
    if kinds and (len(kinds) < count or set(kinds) - {"dense", "sparse"}):
        raise BadInputError(f"The config's mlp_layer_types must be dense or sparse for each of the {count} layers.")
    return layers_of_kind(kinds and kinds[:count], "sparse", range(config.first_k_dense_replace, count))


def write_experts(facts: Facts, shared: str = "n_shared_experts", is_listed: bool = False) -> Config:
    """For DeepSeek's kind, in which the shared expert is a multiple of the others."""
    layers = range(facts.num_hidden_layers)
    config = {"first_k_dense_replace": min(facts.moe_layers, default=len(layers))}
    config |= {shared: facts.shared_intermediate_size // facts.moe_intermediate_size} if shared else {}
    kinds = ["sparse" if layer in facts.moe_layers else "dense" for layer in layers]
    return config | ({"mlp_layer_types": kinds} if is_listed else {})


def all_but_every(period: int, count: int) -> list[int]:
    return [layer for layer in range(count) if (layer + 1) % period]


def layer_types(facts: Facts) -> Config:
    kinds = dict.fromkeys(facts.sliding_layers, SLIDING) | dict.fromkeys(
        facts.get("linear_layers", ()), "linear_attention"
    )
    return {"layer_types": [kinds.get(layer, FULL) for layer in range(facts.num_hidden_layers)]}
