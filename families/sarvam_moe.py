"""Sarvam 30B: GLM-4.5's layers under other names, with a whole rope."""

from functools import partial

from ..model.rules import fused, modules, plain
from ..model.structure import TEXT
from ..model.typed import Count, Number, Size
from . import glm4_moe
from .common.decoder import in_layers, write_experts
from .common.family import SILU, Family
from .common.frameworks import GPT_CONFIG, Megatron
from .common.settings import key

NAMES = [
    fused("attention", "attention.query_key_value", "query", "key", "value"),
    *modules("attention", "attention.", output="dense", query_norm="query_layernorm", key_norm="key_layernorm"),
    *plain("experts", router_bias="mlp.gate.expert_bias"),
]


class SarvamMoEConfig(glm4_moe.Glm4MoeConfig):
    num_hidden_layers: Size = 19
    intermediate_size: Size = 8192
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 64
    vocab_size: Size = 262144
    rms_norm_eps: Number = 1e-6
    rope_theta: Number = 8e6
    partial_rotary_factor: Number = 1.0
    qkv_bias: bool = key(False, "use_qkv_bias", "attention_bias")
    qk_norm: bool = key(True, "use_qk_norm")
    num_experts: Size = key(128, "num_experts", "n_routed_experts", "num_local_experts")
    num_experts_per_tok: Size = 6
    n_shared_experts: Count = key(1, "num_shared_experts", "n_shared_experts")
    moe_intermediate_size: Size = 1024
    routed_scaling_factor: Number = 2.5
    num_nextn_predict_layers: Count = 0


FAMILY = Family(
    "sarvam_moe",
    "Sarvam 30B",
    ("SarvamMoEForCausalLM", "Glm4MoeForCausalLM"),
    SarvamMoEConfig,
    lambda config: glm4_moe.describe(config).predicting(0),
    {TEXT: [*modules("embedding", tokens="model.word_embeddings"), *in_layers(*NAMES)[TEXT]]},
    fixed=SILU | {"score_function": ("sigmoid",), "moe_router_enable_expert_bias": (True,), "use_bias": (False,)},
    write_rest=partial(write_experts, shared="num_shared_experts"),
    megatron=Megatron(
        GPT_CONFIG._replace(model="sarvam.sarvam_config.SarvamMoEModelConfig"), own_classes="SarvamMoEModel"
    ),
    plainness=glm4_moe.FAMILY.plainness,
    is_usual=lambda facts: facts.partial_rotary_factor == 1 and not facts.num_nextn_predict_layers,
    ships_code=True,
    loads_as_llama=True,
)
