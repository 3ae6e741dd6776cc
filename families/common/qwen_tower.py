"""The tower of Qwen3-VL and of the models after it, which Megatron rebuilds from Core's layers."""

from typing import Any, ClassVar

from ...model import Component
from ...model.blocks.attention import Attention
from ...model.blocks.base import Part, Stream, linear
from ...model.blocks.loose import Loose
from ...model.blocks.mlp import MLP, TANH_GELU
from ...model.partition import COLUMNS, COPY, ROWS
from ...model.rules import fused, modules, under
from ...model.structure import VISION
from ...model.typed import Size
from .frameworks import Fields, Writing
from .settings import Settings, key
from .towers import Around, same

TOKENS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
PATCHES = ("patch_size", "temporal_patch_size", "spatial_merge_size")
# Bridge builds the tower so, whatever its config says.
ROPE = {"vision_config.rope_theta": (10000,), "vision_config.rope_type": ("axial", "default")}
FIXED = {"vision_config.hidden_act": (TANH_GELU, "gelu_new"), **ROPE}
NAMES = under(
    "model.visual.",
    [
        *modules("loose", patches="patch_embed.proj", positions="pos_embed"),
        fused("attention", "blocks.{layer}.attn.qkv", "query", "key", "value"),
        *modules("attention", "blocks.{layer}.", norm="norm1", output="attn.proj"),
        *modules("mlp", "blocks.{layer}.", norm="norm2", up="mlp.linear_fc1", down="mlp.linear_fc2"),
        *modules("loose", "merger.", norm="norm", up="linear_fc1", down="linear_fc2"),
    ],
)
MERGER_IN_CORE = modules("loose", norm="patch_norm", up="linear_fc1", down="linear_fc2")
IN_CORE = [
    *modules("loose", "vision_model.", patches="patch_embed.proj", positions="pos_embed"),
    *under("vision_model.merger.", MERGER_IN_CORE),
]
STACKS = {VISION: "vision_model.decoder.layers."}


class TowerConfig(Settings):
    depth: Size = key(27, "depth", "num_hidden_layers")
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_attention_heads: Size = key(16, "num_heads", "num_attention_heads")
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


def merger(config: TowerConfig, *, normalises_merged: bool = False) -> Loose:
    width = config.hidden_size * config.spatial_merge_size**2
    up, down = linear("up", (width, width), ROWS, True), linear("down", (config.out_hidden_size, width), COLUMNS, True)
    return Loose((*Stream.of(config).norm("norm", width if normalises_merged else None), *up, *down))


def tower(config: TowerConfig) -> Component:
    patch = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
    positions = Part("positions", (config.num_position_embeddings, config.hidden_size), COPY)
    inputs = Loose((*linear("patches", (config.hidden_size, *patch), COPY, bias=True), positions))
    layers = ((Attention.of(config), MLP.of(config)),) * config.depth
    return Component(Stream.of(config), (inputs,), layers, (merger(config),))


def around(config_class: str) -> Around:
    return Around({"vision_config": config_class}, same(*TOKENS))


def write_patches(writing: Writing) -> Fields:
    vision: dict[str, Any] = writing.config.get("vision_config") or {}
    return writing.fields | {name: vision[name] for name in PATCHES if name in vision}
