"""GLM-4.7-Flash: DeepSeek-V3's layers, of which any may be dense."""

from dataclasses import replace
from functools import partial

from ..model.typed import Count, Number, Size
from . import deepseek_v3
from .common.settings import key


class Glm4MoeLiteConfig(deepseek_v3.DeepseekV3Config):
    num_hidden_layers: Size = 47
    hidden_size: Size = 2048
    intermediate_size: Size = 10240
    num_attention_heads: Size = 20
    vocab_size: Size = 154880
    max_position_embeddings: Size = 202752
    rms_norm_eps: Number = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    mlp_layer_types: list[str] | None = None
    first_k_dense_replace: Count = 1
    num_experts: Size = key(64, "n_routed_experts", "num_local_experts")
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1536
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Number = 1.8


FAMILY = replace(
    deepseek_v3.FAMILY,
    model_type="glm4_moe_lite",
    title="GLM-4.7-Flash",
    classes=("Glm4MoeLiteForCausalLM",),
    settings=Glm4MoeLiteConfig,
    write_rest=partial(deepseek_v3.write_rest, is_listed=True),
    megatron=replace(deepseek_v3.FAMILY.megatron, own_classes="", specs=(), nemo2=None),
    float32=None,
    is_usual=lambda facts: facts.n_group == 1,
    ships_code=False,
)
