"""Muse Glimmer: gated attention, norms after each block too, layers without rope, and a tower."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from ..model import Config, Facts, Model, Rule
from ..model.blocks.attention import Attention
from ..model.blocks.mlp import MLP
from ..model.facts import WRAPPER
from ..model.rope import NEW, SLIDING, THETA, rope_fields
from ..model.rules import Offset, modules
from ..model.structure import TEXT, VISION, Layer
from ..model.typed import REQUIRED, SETTINGS, Number, Size, typed
from . import gemma2
from .common.decoder import decoder, in_layers, layer_types, layers_of_kind
from .common.family import Family
from .common.frameworks import (
    NO_PATTERN,
    TARGET,
    BridgeClasses,
    Dialect,
    Fields,
    Megatron,
    OwnSettings,
    Writing,
    without,
)
from .common.settings import GroupedSettings, Settings
from .common.towers import (
    IN_MEMORY,
    OPAQUE,
    Around,
    bare,
    beside,
    kept,
    language_model,
    nested,
    same,
    vision_language,
)

SCALE = "qk_scale_factor"
TRAITS = {"output_multiplier": "output_multiplier", "post_norm_eps": "post_norm_epsilon"}  # and Bridge's names
TOWER = {"tower": "vision_tower", "adapter": "vision_adapter", "projector": "vision_projection"}
GATE = modules("attention", gate="self_attn.gate_proj")
# Unlike the others, transformers holds the last norm as its plain gain.
IN_CORE = [
    Rule("head", "decoder.final_norm.{parameter}", ("norm",), steps=(Offset(-1),)),
    *modules("attention", norm="input_layernorm", output_norm="self_attention.post_layernorm"),
    *modules("mlp", norm="pre_mlp_layernorm", output_norm="mlp.post_layernorm"),
]
CLASSES = "muse_glimmer.muse_glimmer_config.MuseGlimmer"
OUTER = same("image_token_id", "video_token_id", "projector_hidden_size") | {"out_hidden_size": "vision_output_size"}
TOWER_FIELDS = {"layer_norm_eps": "layer_norm_epsilon", THETA: "rotary_base"} | same(
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size", "patch_temporal"),
    *("merge_size", "pos_emb_height", "pos_emb_width", "max_position_embeddings", "layer_types"),
)


class MuseSettings(GroupedSettings):
    vocab_size: Size = 202048
    rms_norm_eps: Number = 1e-5
    post_norm_eps: Number = 1e-8
    final_logit_softcapping: Number = 20.0
    sliding_window: Size | None = 2048
    layer_types: list[str] | None = None
    layer_rope_theta: list[Number] | None = None  # only whether it is 0 counts
    zero_centered_norm: ClassVar = True
    output_gate: ClassVar = True


class MuseGlimmerTextConfig(MuseSettings):
    num_hidden_layers: Size = 52
    hidden_size: Size = 6656
    intermediate_size: Size = 19968
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131072
    qk_scale_factor: Number = 3.87
    output_multiplier: Number = 0.19611613513818404
    post_norms: ClassVar = True


class TowerConfig(Settings):
    num_hidden_layers: Size = 50


class MuseGlimmerConfig(Settings):
    text_config: MuseGlimmerTextConfig = Field(default_factory=MuseGlimmerTextConfig)
    vision_config: TowerConfig = Field(default_factory=TowerConfig)
    tie_word_embeddings: bool = False


def stack(config: Any, rest: Layer, traits: dict[str, Any], spare: Layer = ()) -> Model:
    """Each layer is its attention and then `rest`. By default every fourth from the last has no window and no rope."""
    count, attention = config.num_hidden_layers, Attention.of(config)
    usual = [layer for layer in range(count) if (count - 1 - layer) % 4]
    sliding = layers_of_kind(config.layer_types, SLIDING, usual)
    rotated = [at for at, theta in enumerate(config.layer_rope_theta) if theta] if config.layer_rope_theta else usual
    windows = [attention.sliding_window if layer in sliding else None for layer in range(count)]
    layers = [
        (replace(attention, sliding_window=own, is_rotated=at in rotated), *rest) for at, own in enumerate(windows)
    ]
    scale = _factor(config.qk_scale_factor / math.sqrt(attention.head_dim), attention.head_dim)
    traits = traits | {name: getattr(config, name) for name in TRAITS} | {SCALE: scale}
    return Model({TEXT: decoder(config, layers, spare)}, traits)


def _factor(softmax_scale: float, head_dim: int) -> float:
    """Rounded, so that it comes back from Core's settings as it was."""
    return float(f"{softmax_scale * math.sqrt(head_dim):.15g}")


def write_layers(facts: Facts) -> Config:
    thetas = [0 if layer in facts.unrotated_layers else facts.rope_theta for layer in range(facts.num_hidden_layers)]
    window = facts.sliding_window or facts.max_position_embeddings
    return layer_types(facts) | {"layer_rope_theta": thetas, "sliding_window": window}


def write_fields(writing: Writing) -> Fields:
    facts, layers = writing.facts, range(writing.facts.num_hidden_layers)
    return without(writing.fields, *gemma2.CAPS) | {
        **{theirs: facts[name] for name, theirs in TRAITS.items()},
        "final_logit_softcapping": facts.final_logit_softcapping,
        "softmax_scale": facts[SCALE] / math.sqrt(facts.head_dim),
        "window_size": ((facts.sliding_window or facts.max_position_embeddings) - 1, 0),
        "window_attn_skip_freq": [int(layer in facts.sliding_layers) for layer in layers],
        "no_rope_freq": [int(layer in facts.unrotated_layers) for layer in layers],
    }


def read_fields(fields: Fields, _dialect: Dialect) -> OwnSettings:
    facts = {name: typed(fields, theirs, float, REQUIRED, SETTINGS) for name, theirs in TRAITS.items()}
    size = typed(fields, "kv_channels", Size, REQUIRED, SETTINGS)
    facts[SCALE] = _factor(typed(fields, "softmax_scale", float, size**-0.5, SETTINGS), size)
    return OwnSettings({"softmax_scale": None, "qk_layernorm": False}, facts)  # those norms have no weights


def describe(config: MuseGlimmerConfig) -> Model:
    return beside(language_model(config, LANGUAGE), vision=OPAQUE)


def _write(writing: Writing) -> Fields:
    """To Core it is a hybrid, whose attention layers each have an MLP."""
    vision = bare(writing.config.get("vision_config") or {})
    depth = TowerConfig.model_validate(vision).num_hidden_layers
    kinds = ["window_attention" if (at + 1) % 4 and at + 1 < depth else "full_attention" for at in range(depth)]
    vision = vision | rope_fields(vision) | {"layer_types": vision.get("layer_types") or kinds}
    tower = {theirs: vision[name] for name, theirs in TOWER_FIELDS.items() if name in vision}
    return writing.fields | {
        "vision": {TARGET: f"megatron.bridge.models.{CLASSES}VisionModelConfig", **tower},
        "hybrid_layer_pattern": "*" * writing.facts.num_hidden_layers,
        "qk_layernorm": True,
    }


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    saved = typed(fields, "vision", dict, {}, SETTINGS)
    vision = {name: saved[theirs] for name, theirs in TOWER_FIELDS.items() if theirs in saved}
    vision = without(vision, THETA) | {NEW: {"rope_type": "axial", THETA: vision.get(THETA, 10000.0)}}
    return OwnSettings(NO_PATTERN, {WRAPPER: {"vision_config": vision}} if saved else {})


LANGUAGE = Family(
    "muse_glimmer_text",
    "Muse Glimmer text",
    ("MuseGlimmerTextModel",),
    MuseGlimmerTextConfig,
    lambda config: stack(config, (MLP.of(config),), {}),
    in_layers(*GATE, *gemma2.POST_NORMS),
    fixed={"hidden_activation": ("silu", "swish"), "attention_bias": (False,)},
    constants={},
    write_rest=write_layers,
    megatron=Megatron(write=write_fields, read=read_fields),
)
FAMILY = vision_language(
    Family(
        "muse_glimmer",
        "Muse Glimmer",
        ("MuseGlimmerForConditionalGeneration",),
        MuseGlimmerConfig,
        describe,
        nested(LANGUAGE, IN_MEMORY, vision=kept("model.", **TOWER)),
        text=LANGUAGE,
        fixed={"projector_hidden_act": ("gelu",), "vision_config.hidden_act": ("gelu",)},
        megatron=Megatron(
            BridgeClasses(
                f"{CLASSES}ModelConfig",
                "muse_glimmer.MuseGlimmerModelBuilder",
                f"{CLASSES}TransformerConfig",
                ("vision", *OUTER.values()),
            ),
            own_classes="MuseGlimmerModel",
            rules=lambda _model: {TEXT: IN_CORE, VISION: kept(**TOWER)},
            has_key_per_layer=lambda _facts: True,
            write=_write,
            read=_read,
        ),
    ),
    Around({}, OUTER, prefix=""),
)
