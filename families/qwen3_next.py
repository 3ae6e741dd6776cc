"""Qwen3-Next: Qwen3.5's layers, with the projections of gated delta interleaved by key head."""

from ..model import Model
from ..model.blocks.experts import Experts
from ..model.blocks.mlp import MLP
from ..model.rules import fused
from ..model.structure import TEXT
from ..model.typed import Count, Size
from . import qwen3_5_moe_text as qwen35
from . import qwen3_moe
from .common.decoder import decoder, in_layers, layer_types
from .common.family import Family
from .common.frameworks import GPT_CONFIG, Megatron
from .common.predictors import predicting, under_mtp
from .common.settings import key

NAMES = [
    fused("delta", "linear_attn.in_proj_qkvz", "query", "key", "value", "z", by="linear_num_key_heads"),
    fused("delta", "linear_attn.in_proj_ba", "beta", "alpha", by="linear_num_key_heads"),
    *qwen35.MIXERS,
    *qwen35.SHARED_EXPERT,
]


class Qwen3NextConfig(qwen35.Qwen35MoeTextConfig):
    num_hidden_layers: Size = 48
    intermediate_size: Size = 5632
    vocab_size: Size = 151936
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    # The releases have one, and do not say so.
    num_nextn_predict_layers: Count = key(1, "num_nextn_predict_layers", "mtp_num_hidden_layers")


def describe(config: Qwen3NextConfig) -> Model:
    (each, attention, delta), mlp, experts = qwen35.mixers(config), MLP.of(config), Experts.of(config)
    sparse = qwen3_moe.moe_layers(config)
    layers = [(mixer, experts if at in sparse else mlp) for at, mixer in enumerate(each)]
    model = Model({TEXT: decoder(config, layers, spare=(attention, delta, mlp, experts))})
    return predicting(model, config.num_nextn_predict_layers, attention, experts, most=1)


FAMILY = Family(
    "qwen3_next",
    "Qwen3-Next",
    ("Qwen3NextForCausalLM",),
    Qwen3NextConfig,
    describe,
    in_layers(*NAMES) | under_mtp(*NAMES),
    write_rest=lambda facts: layer_types(facts) | qwen3_moe.write_layers(facts),
    megatron=Megatron(
        GPT_CONFIG,
        own_classes="Qwen3NextModel",
        specs=("get_transformer_block_with_experimental_attention_variant_spec",),
    ),
    plainness=19,
)
