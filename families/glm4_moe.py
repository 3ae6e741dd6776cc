"""GLM-4.5 to 4.7: grouped queries with a partial rope, and DeepSeek-V3's experts and prediction layer."""

from typing import Any

from ..model import Model
from ..model.blocks.attention import Attention
from ..model.blocks.experts import Experts
from ..model.typed import Count, Number, Size
from .common.decoder import expert_layers, in_layers, sparse, write_experts
from .common.family import Family
from .common.frameworks import GPT_CONFIG, Megatron
from .common.predictors import after_the_layers, predicting, repeated_ends
from .common.settings import BiasedRouting, GroupedSettings, key


class Glm4MoeConfig(GroupedSettings, BiasedRouting):
    num_hidden_layers: Size = 46
    intermediate_size: Size = 10944
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    vocab_size: Size = 151552
    max_position_embeddings: Size = 131072
    rms_norm_eps: Number = 1e-5
    partial_rotary_factor: Number = 0.5
    qkv_bias: bool = key(False, "attention_bias")
    qk_norm: bool = key(False, "use_qk_norm")
    num_experts: Size = key(128, "n_routed_experts", "num_local_experts")
    moe_intermediate_size: Size = 1408
    routed_scaling_factor: Number = 1.0
    num_nextn_predict_layers: Count = key(1, "num_nextn_predict_layers", "num_mtp_layers")


def describe(config: Any, **rope: Any) -> Model:
    attention, experts = Attention.of(config, **rope), Experts.of(config)
    model = sparse(config, [attention] * config.num_hidden_layers, experts, expert_layers(config))
    return predicting(model, config.num_nextn_predict_layers, attention, experts)


FAMILY = Family(
    "glm4_moe",
    "GLM-4.5, 4.6, 4.7",
    ("Glm4MoeForCausalLM",),
    Glm4MoeConfig,
    describe,
    in_layers() | after_the_layers(),
    write_rest=write_experts,
    repeats=repeated_ends,
    megatron=Megatron(GPT_CONFIG, own_classes="GLM45(Air)?Model|GLMMoEModel"),
    plainness=18,
)
