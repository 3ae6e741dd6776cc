"""Hunyuan 3: Qwen3's attention, DeepSeek-V3's experts without groups, and a prediction layer."""

from functools import partial
from typing import ClassVar

from ..model.rules import modules, plain
from ..model.typed import Count, Number, Size
from . import glm4_moe
from .common.decoder import in_layers, write_experts
from .common.family import SILU, Family
from .common.frameworks import GPT_CONFIG, Megatron
from .common.predictors import after_the_layers
from .common.settings import GroupedSettings, key

NAMES = [
    *modules("experts", router="mlp.router.gate"),
    *plain("experts", router_bias="mlp.expert_bias"),
    *plain("experts", router_bias="mlp.e_score_correction_bias"),
    *modules("experts", "mlp.shared_mlp.", shared_gate="gate_proj", shared_up="up_proj", shared_down="down_proj"),
]
ALWAYS = ("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias")


class HYV3Config(GroupedSettings):
    num_hidden_layers: Size = 80
    intermediate_size: Size = 13312
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    vocab_size: Size = 120832
    max_position_embeddings: Size = 131072
    rms_norm_eps: Number = 1e-5
    rope_theta: Number = 11158840.0
    mlp_layer_types: list[str] | None = None
    first_k_dense_replace: Count = 1
    num_experts: Size = key(192, "num_experts", "num_local_experts")
    num_experts_per_tok: Size = 8
    num_shared_experts: Count = 1
    moe_intermediate_size: Size = 1536
    routed_scaling_factor: Number = key(2.826, "router_scaling_factor")
    num_nextn_predict_layers: Count = 0
    qk_norm: ClassVar = True
    scoring_func: ClassVar = "sigmoid"
    router_bias: ClassVar = True

    @property
    def shared_intermediate_size(self) -> int:
        return self.num_shared_experts * self.moe_intermediate_size


FAMILY = Family(
    "hy_v3",
    "Hunyuan 3",
    ("HYV3ForCausalLM",),
    HYV3Config,
    glm4_moe.describe,
    in_layers(*NAMES) | after_the_layers(*NAMES, norm="final_layernorm"),
    fixed=SILU | dict.fromkeys(ALWAYS, (True,)) | dict.fromkeys(("attention_bias", "mlp_bias"), (False,)),
    write_rest=partial(write_experts, shared="num_shared_experts", is_listed=True),
    megatron=Megatron(GPT_CONFIG),
    plainness=glm4_moe.FAMILY.plainness,
    loads_as_llama=True,
)
