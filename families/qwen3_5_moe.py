"""Qwen3.5 with experts and a vision tower, which Megatron rebuilds from Core's layers."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from ..model import Component, Model
from ..model.blocks.attention import Attention
from ..model.blocks.base import Part, Stream, linear
from ..model.blocks.loose import Loose
from ..model.blocks.mlp import MLP
from ..model.partition import COLUMNS, COPY, ROWS
from ..model.rules import fused, modules, under
from ..model.structure import VISION
from ..model.typed import Size
from . import qwen3_5_moe_text as text
from .common.family import Family
from .common.frameworks import BridgeClasses, Fields, OwnSettings, Writing
from .common.settings import Settings, key
from .common.towers import as_saved, beside, language_model, nested, stated_wrapper, wrapping

TOKENS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
USUAL_SECTIONS = (11, 11, 10)
TOWER = [
    *modules("loose", patches="patch_embed.proj", positions="pos_embed"),
    fused("attention", "blocks.{layer}.attn.qkv", "query", "key", "value"),
    *modules("attention", "blocks.{layer}.", norm="norm1", output="attn.proj"),
    *modules("mlp", "blocks.{layer}.", norm="norm2", up="mlp.linear_fc1", down="mlp.linear_fc2"),
    *modules("loose", "merger.", norm="norm", up="linear_fc1", down="linear_fc2"),
]
IN_CORE = [
    *modules("loose", "vision_model.", patches="patch_embed.proj", positions="pos_embed"),
    *modules("loose", "vision_model.merger.", norm="patch_norm", up="linear_fc1", down="linear_fc2"),
]


class TowerConfig(Settings):
    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_attention_heads: Size = key(16, "num_heads")
    in_channels: Size = 3
    patch_size: Size = 16
    temporal_patch_size: Size = 2
    spatial_merge_size: Size = 2
    out_hidden_size: Size = 3584
    num_position_embeddings: Size = 2304
    rms_norm_eps: ClassVar = 1e-6
    normalization: ClassVar = "LayerNorm"
    attention_bias: ClassVar = True
    mlp_bias: ClassVar = True
    gated_mlp: ClassVar = False


class Qwen35MoeConfig(Settings):
    text_config: text.Qwen35MoeTextConfig = Field(default_factory=text.Qwen35MoeTextConfig)
    vision_config: TowerConfig = Field(default_factory=TowerConfig)
    tie_word_embeddings: bool = False


def merger(config: TowerConfig, norm_size: int) -> Loose:
    width = config.hidden_size * config.spatial_merge_size**2
    up, down = linear("up", (width, width), ROWS, True), linear("down", (config.out_hidden_size, width), COLUMNS, True)
    return Loose((*Stream.of(config).norm("norm", norm_size), *up, *down))


def tower(config: TowerConfig) -> Component:
    patch = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
    positions = Part("positions", (config.num_position_embeddings, config.hidden_size), COPY)
    inputs = Loose((*linear("patches", (config.hidden_size, *patch), COPY, bias=True), positions))
    layers = ((Attention.of(config), MLP.of(config)),) * config.depth
    return Component(Stream.of(config), (inputs,), layers, (merger(config, config.hidden_size),))


def describe(config: Qwen35MoeConfig) -> Model:
    sections = tuple(config.text_config.sections or USUAL_SECTIONS)
    return beside(language_model(config, text.FAMILY, mrope_section=sections), vision=tower(config.vision_config))


def write_fields(
    writing: Writing, tower_class: str = "qwen3_5_moe.configuration_qwen3_5_moe.Qwen3_5MoeVisionConfig"
) -> Fields:
    config, vision = writing.config, writing.config.get("vision_config") or {}
    return (
        text.write_fields(writing, "qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec")
        | {name: config[name] for name in TOKENS if name in config}
        | {name: vision[name] for name in ("patch_size", "temporal_patch_size", "spatial_merge_size") if name in vision}
        | {"vision_config": as_saved(vision, tower_class), "scatter_embedding_sequence_parallel": False}
    )


FAMILY = Family(
    "qwen3_5_moe",
    "Qwen3.5-MoE",
    ("Qwen3_5MoeForConditionalGeneration",),
    Qwen35MoeConfig,
    describe,
    nested(text.FAMILY, under("model.visual.", TOWER), "model.language_model."),
    constants={},
    write_rest=lambda facts: wrapping(text.FAMILY, facts),
    text=text.FAMILY,
    megatron=replace(
        text.FAMILY.megatron,
        bridge=BridgeClasses(
            "qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
            "qwen_vl.qwen35_vl_builder.Qwen35VLModelBuilder",
            "qwen_vl.qwen35_vl_config.Qwen35VLTransformerConfig",
            (*TOKENS, "vision_config", "patch_size", "temporal_patch_size"),
        ),
        own_classes="Qwen35VLModel",
        specs=("qwen35_vl_hybrid_stack_spec",),
        prefix="language_model.",
        stacks={VISION: "vision_model.decoder.layers."},
        rules=lambda _model: {VISION: IN_CORE},
        write=write_fields,
        read=lambda fields, _dialect: OwnSettings(facts=stated_wrapper(fields, ["vision_config"], TOKENS)),
    ),
)
