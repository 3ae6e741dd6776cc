"""Muse Spark: Glimmer's attention, experts on a narrower stream, gated residuals, and towers for images and sound."""

from typing import ClassVar

from pydantic import Field

from ..model import Config, Model
from ..model.blocks.base import Part
from ..model.blocks.experts import Experts
from ..model.blocks.loose import Loose
from ..model.blocks.mlp import MLP
from ..model.facts import WRAPPER
from ..model.partition import COPY
from ..model.rules import modules, plain, under
from ..model.structure import TEXT, VISION
from ..model.typed import REQUIRED, SETTINGS, Number, Size, typed
from . import muse_glimmer as glimmer
from .common.decoder import STACKED_EXPERTS, in_layers
from .common.family import TEXT_CONFIG, TIED, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Writing
from .common.settings import Settings, key
from .common.towers import (
    IN_MEMORY,
    OPAQUE,
    Around,
    bare,
    beside,
    kept,
    language_model,
    nested,
    outer_part,
    vision_language,
)

TEMPERATURE = "residual_gate_temperature"
PER_LAYER = ("window_attn_skip_freq", "no_rope_freq")
TOWERS = glimmer.TOWER | {"audio": "audio_tower"}
NAMES = [
    *glimmer.GATE,
    *under("mlp.", STACKED_EXPERTS),
    *modules("experts", norm="pre_feedforward_layernorm"),
    *modules("experts", "mlp.", to_latent="pre_expert_proj", from_latent="post_expert_proj"),
    *plain("loose", attention_gate="post_attention_residual_gate.gate", gate="post_feedforward_residual_gate.gate"),
    *modules("loose", "mlp.", latent_norm="pre_expert_norm", expert_norm="experts.post_expert_norm"),
    *modules("loose", output_norm="post_feedforward_layernorm"),
]
IN_CORE = [
    *glimmer.IN_CORE,
    *plain("loose", attention_gate="self_attn_bda.gate", gate="mlp_bda.gate"),
    *modules("loose", "mlp.", latent_norm="pre_expert_norm", expert_norm="experts.post_expert_norm"),
    *modules("loose", output_norm="mlp_bda.post_norm"),
]
CLASSES = "muse_spark_open.muse_spark_open_config.MuseSpark"


class MuseSparkTextConfig(glimmer.MuseSettings):
    num_hidden_layers: Size = 62
    hidden_size: Size = 8192
    intermediate_size: Size = 16384
    num_attention_heads: Size = 128
    num_key_value_heads: Size | None = 16
    head_dim: Size | None = 64
    max_position_embeddings: Size = 1048576
    rope_theta: Number = 500000.0
    qk_scale_factor: Number = 5.4730064863875
    output_multiplier: Number = 0.1767766952966369
    num_experts: Size = key(256, "num_local_experts")
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 4096
    moe_latent_size: Size = key(4096, "moe_hidden_size")
    routed_scaling_factor: Number = 1.0
    residual_gate_temperature: Number = 0.3
    scoring_func: ClassVar = "sigmoid"
    router_bias: ClassVar = True


class MuseSparkConfig(Settings):
    text_config: MuseSparkTextConfig = Field(default_factory=MuseSparkTextConfig)
    tie_word_embeddings: bool = False


def describe_text(config: MuseSparkTextConfig) -> Model:
    def vectors(**sizes: int) -> Loose:
        return Loose(tuple(Part(name, (size,), COPY) for name, size in sizes.items()))

    hidden, latent = config.hidden_size, config.moe_latent_size
    last = vectors(latent_norm=latent, expert_norm=latent, output_norm=hidden, gate=hidden)
    rest = vectors(attention_gate=hidden), Experts.of(config), last
    return glimmer.stack(config, rest, {TEMPERATURE: config.residual_gate_temperature}, (MLP.of(config),))


def describe(config: MuseSparkConfig) -> Model:
    return beside(language_model(config, LANGUAGE), vision=OPAQUE)


def _write(writing: Writing) -> Fields:
    fields, facts, config, _ = writing
    doubled = {name: [own for mark in fields[name] for own in (mark, 0)] for name in PER_LAYER}
    tokens = {"image_token_id": 200092, "video_token_id": 200091, "audio_token_id": 200038}  # Bridge has no defaults
    whole = tokens | bare(config | {TEXT_CONFIG: config.get(TEXT_CONFIG) or {}})
    return fields | doubled | {TEMPERATURE: facts[TEMPERATURE], "hf_config": whole, "moe_grouped_gemm": True}


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    halved = {name: fields[name][::2] for name in PER_LAYER if isinstance(fields.get(name), list)}
    temperature = typed(fields, TEMPERATURE, float, REQUIRED, SETTINGS)
    return OwnSettings(halved, {TEMPERATURE: temperature, WRAPPER: outer_part(fields, "hf_config")})


def _impostor(config: Config) -> str | None:
    kinds = typed(typed(config, TEXT_CONFIG, dict, {}), "mlp_layer_types", list[str], ())
    return "layers without experts in its mlp_layer_types" if set(kinds) - {"sparse"} else None


LANGUAGE = Family(
    "muse_spark_text",
    "Muse Spark text",
    ("MuseSparkTextModel",),
    MuseSparkTextConfig,
    describe_text,
    in_layers(*NAMES),
    fixed={"hidden_act": ("silu", "swish"), "attention_bias": (False,), TIED: (False,)},
    write_rest=glimmer.write_layers,
    megatron=Megatron(is_hybrid=True, write=glimmer.write_fields, read=glimmer.read_fields),
)
FAMILY = vision_language(
    Family(
        "muse_spark",
        "Muse Spark",
        ("MuseSparkForConditionalGeneration",),
        MuseSparkConfig,
        describe,
        nested(LANGUAGE, IN_MEMORY, vision=kept("model.", **TOWERS)),
        text=LANGUAGE,
        fixed={TIED: (False,)},  # transformers would make up a head
        impostor=_impostor,
        megatron=Megatron(
            BridgeClasses(
                f"{CLASSES}ModelConfig",
                "muse_spark_open.MuseSparkModelBuilder",
                f"{CLASSES}TransformerConfig",
                ("hf_config",),
            ),
            own_classes="MuseSparkModel",
            rules=lambda _model: {TEXT: IN_CORE, VISION: kept(**TOWERS)},
            has_whole_experts=True,
            write=_write,
            read=_read,
        ),
    ),
    Around({}, prefix=""),
)
