"""Sarvam 105B: DeepSeek-V3's layers, whose queries have no latent state."""

from dataclasses import replace
from functools import partial

from pydantic import model_validator

from ..model import Config
from ..model.typed import Count, Size
from . import deepseek_v3
from .common.settings import key


class SarvamMLAConfig(deepseek_v3.DeepseekV3Config):
    num_hidden_layers: Size = 32
    hidden_size: Size = 4096
    intermediate_size: Size = 16384
    num_attention_heads: Size = 64
    vocab_size: Size = 262144
    q_lora_rank: Size | None = None
    first_k_dense_replace: Count = 1
    num_experts: Size = key(128, "num_experts", "n_routed_experts", "num_local_experts")
    n_shared_experts: Count = key(1, "num_shared_experts", "n_shared_experts")
    n_group: Size = 1
    topk_group: Size = 1
    num_nextn_predict_layers: Count = key(0, "num_nextn_predict_layers", "num_mtp_layers")

    @model_validator(mode="before")
    @classmethod
    def _with_yarns_usual_name(cls, config: Config) -> Config:
        rope = config.get("rope_scaling")
        if isinstance(rope, dict) and "deepseek_yarn" in (rope.get("type"), rope.get("rope_type")):
            return config | {"rope_scaling": rope | {"rope_type": "yarn"}}
        return config


FAMILY = replace(
    deepseek_v3.FAMILY,
    model_type="sarvam_mla",
    title="Sarvam 105B",
    classes=("SarvamMLAForCausalLM", "DeepseekV3ForCausalLM"),
    settings=SarvamMLAConfig,
    write_rest=partial(deepseek_v3.write_rest, shared="num_shared_experts"),
    megatron=replace(deepseek_v3.FAMILY.megatron, own_classes="SarvamMLAModel", nemo2=None),
    float32=None,
    is_usual=lambda facts: facts.n_group == 1 and not (facts.q_lora_rank or facts.num_nextn_predict_layers),
)
