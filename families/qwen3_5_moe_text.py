"""Qwen3.5's language model: gated delta and gated attention, experts, and a prediction layer."""

from typing import Any, ClassVar

from ..model import Config, Facts, Model
from ..model.blocks.attention import Attention
from ..model.blocks.base import Block
from ..model.blocks.experts import Experts
from ..model.blocks.gated_delta import GatedDelta
from ..model.rope import write_rope_scaling
from ..model.rules import fused, modules, plain
from ..model.structure import TEXT
from ..model.typed import Count, Number, Size
from .common.decoder import (
    ATTENTION,
    all_but_every,
    decoder,
    in_layers,
    layer_types,
    layers_of_kind,
)
from .common.family import Family
from .common.frameworks import BridgeClasses, Fields, Megatron, Symbol, Writing
from .common.predictors import predicting, under_mtp
from .common.settings import GroupedSettings, key

LINEAR = "linear_attention"
MIXERS = [
    fused("attention", "self_attn.q_proj", "query", "gate", by="num_attention_heads"),
    *ATTENTION,
    *modules("delta", norm="input_layernorm"),
    fused("delta", "linear_attn.in_proj_qkv", "query", "key", "value"),
    fused("delta", "linear_attn.conv1d", "conv_query", "conv_key", "conv_value"),
    *modules("delta", "linear_attn.", z="in_proj_z", beta="in_proj_b", alpha="in_proj_a"),
    *modules("delta", "linear_attn.", output_norm="norm", output="out_proj"),
    *plain("delta", "linear_attn.", A_log="A_log", dt_bias="dt_bias"),
]
SHARED_EXPERT = [
    *modules("experts", "mlp.shared_expert.", shared_gate="gate_proj", shared_up="up_proj", shared_down="down_proj"),
    *modules("experts", shared_weight="mlp.shared_expert_gate"),
]


class Qwen35Settings(GroupedSettings):
    vocab_size: Size = 248320
    max_position_embeddings: Size = 32768
    num_attention_heads: Size = 16
    head_dim: Size | None = 256
    partial_rotary_factor: Number = 0.25
    attention_bias: bool = False
    layer_types: list[str] | None = None
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    num_nextn_predict_layers: Count = key(0, "mtp_num_hidden_layers")
    sections: list[Count] | None = key(None, "mrope_section")
    zero_centered_norm: ClassVar = True
    qk_norm: ClassVar = True
    output_gate: ClassVar = True


class Qwen35MoeTextConfig(Qwen35Settings):
    num_hidden_layers: Size = 40
    hidden_size: Size = 2048
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_intermediate_size: Size = key(512, "shared_expert_intermediate_size")
    shared_expert_gate: ClassVar = True


def mixers(config: Qwen35Settings, **rope: Any) -> tuple[list[Block], Attention, GatedDelta]:
    """One for each layer, and each of the two kinds."""
    count, attention, delta = config.num_hidden_layers, Attention.of(config, **rope), GatedDelta.of(config)
    linear = layers_of_kind(config.layer_types, LINEAR, all_but_every(config.full_attention_interval, count))
    return [delta if layer in linear else attention for layer in range(count)], attention, delta


def hybrid(config: Qwen35Settings, feed_forward: Block, **rope: Any) -> Model:
    each, attention, delta = mixers(config, **rope)
    model = Model({TEXT: decoder(config, [(mixer, feed_forward) for mixer in each], spare=(attention, delta))})
    return predicting(model, config.num_nextn_predict_layers, attention, feed_forward, most=1)


def describe(config: Qwen35MoeTextConfig, **rope: Any) -> Model:
    return hybrid(config, Experts.of(config), **rope)


def write_rest(facts: Facts) -> Config:
    if not facts.mrope_section:
        return layer_types(facts)
    scaling = write_rope_scaling(facts.rope_scaling) if facts.rope_scaling else {"rope_type": "default"}
    sections = {"mrope_section": [*facts.mrope_section], "mrope_interleaved": True}
    return layer_types(facts) | {"rope_scaling": scaling | sections}


def write_fields(writing: Writing, spec: str = "qwen.modeling_qwen35.hybrid.qwen35_hybrid_stack_spec") -> Fields:
    if writing.dialect == "args":  # Core's own spec computes the same
        return writing.fields
    return writing.fields | {"hybrid_stack_spec": Symbol(f"megatron.bridge.models.{spec}")}


HYBRID = "qwen.modeling_qwen35.model_config.Qwen35HybridModel"
FAMILY = Family(
    "qwen3_5_moe_text",
    "Qwen3.5-MoE text",
    ("Qwen3_5MoeForCausalLM",),
    Qwen35MoeTextConfig,
    describe,
    in_layers(*MIXERS, *SHARED_EXPERT) | under_mtp(*MIXERS, *SHARED_EXPERT),
    write_rest=write_rest,
    megatron=Megatron(
        BridgeClasses(f"{HYBRID}Config", f"{HYBRID}Builder"),
        own_classes="Qwen35HybridModel",
        specs=("qwen35_hybrid_stack_spec",),
        is_hybrid=True,
        write=write_fields,
    ),
)
