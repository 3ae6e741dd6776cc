"""MiniMax-M2: norms over all heads, a partial rope, and Mixtral's experts with a routing bias."""

from typing import ClassVar

from ..model import Config, Facts, Model
from ..model.blocks.experts import Experts
from ..model.rules import plain
from ..model.typed import Number, Size
from . import mixtral
from .common.decoder import attentions, in_layers, sparse
from .common.family import SILU, Family
from .common.frameworks import GPT_CONFIG, Megatron, with_spec
from .common.settings import GroupedSettings, key


class MiniMaxM2Config(GroupedSettings):
    num_hidden_layers: Size = 62
    hidden_size: Size = 3072
    intermediate_size: Size = 1536
    num_attention_heads: Size = 48
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    vocab_size: Size = 200064
    max_position_embeddings: Size = 196608
    rope_theta: Number = 5e6
    partial_rotary_factor: Number | None = None
    rotary_dim: Size | None = None
    num_experts: Size = key(256, "num_local_experts", "num_experts")
    num_experts_per_tok: Size = 8
    qk_norm: ClassVar = True
    qk_norm_span: ClassVar = "cut"
    scoring_func: ClassVar = "sigmoid"
    router_bias: ClassVar = True


def describe(config: MiniMaxM2Config) -> Model:
    size = config.head_dim or config.hidden_size // config.num_attention_heads
    mixers = attentions(
        config, partial_rotary_factor=config.partial_rotary_factor or (config.rotary_dim or size) / size
    )
    return sparse(config, mixers, Experts.of(config, moe_intermediate_size=config.intermediate_size))


def _write_rest(facts: Facts) -> Config:
    rotated = int(facts.head_dim * facts.partial_rotary_factor)
    return {"intermediate_size": facts.moe_intermediate_size, "rotary_dim": rotated}


FAMILY = Family(
    "minimax_m2",
    "MiniMax-M2",
    ("MiniMaxM2ForCausalLM",),
    MiniMaxM2Config,
    describe,
    in_layers(*mixtral.NAMES, *plain("experts", router_bias="block_sparse_moe.e_score_correction_bias")),
    fixed=SILU
    | dict.fromkeys(("use_qk_norm", "use_routing_bias"), (True,))
    | {"qk_norm_type": ("per_layer",), "scoring_func": ("sigmoid",), "shared_intermediate_size": (0,)},
    write_rest=_write_rest,
    megatron=Megatron(
        GPT_CONFIG,
        specs=("minimax_m2_layer_spec",),
        beyond_flags="its norms over all heads",
        write=with_spec("minimax_m2.minimax_m2_provider.minimax_m2_layer_spec"),
    ),
    ships_code=True,
)
