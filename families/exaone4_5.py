"""EXAONE 4.5: EXAONE 4 with a prediction layer, and Qwen2.5-VL's kind of tower, rebuilt from Core's layers."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from ..model import Model
from ..model.blocks.loose import Loose
from ..model.rules import modules, under
from ..model.structure import VISION
from ..model.typed import Count, Size
from . import exaone4, gemma2
from .common import qwen_tower
from .common.family import Family
from .common.frameworks import BridgeClasses, Fields, Megatron, Writing, with_spec
from .common.predictors import predicting, under_mtp
from .common.settings import Settings, key
from .common.towers import IN_MEMORY, Around, beside, language_model, nested, same, vision_language

CLASSES = "exaone.exaone45.exaone45"
TOKENS = ("image_token_id", "video_token_id")
TOWER = under(
    "model.visual.",
    [
        *modules("loose", patches="patch_embed.proj", norm="merger.ln_q", up="merger.mlp.0", down="merger.mlp.2"),
        *modules("mlp", "blocks.{layer}.mlp.", gate="gate_proj", up="up_proj", down="down_proj"),
    ],
)


class Exaone45TextConfig(exaone4.Exaone4Config):
    num_nextn_predict_layers: Count = 0


class TowerConfig(qwen_tower.TowerConfig):
    depth: Size = key(32, "depth", "num_hidden_layers")
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    num_key_value_heads: Size = 8
    patch_size: Size = 14
    normalization: ClassVar = "RMSNorm"
    gated_mlp: ClassVar = True


class Exaone45Config(Settings):
    text_config: Exaone45TextConfig = Field(default_factory=Exaone45TextConfig)
    vision_config: TowerConfig = Field(default_factory=TowerConfig)
    tie_word_embeddings: bool = False


def describe_text(config: Exaone45TextConfig) -> Model:
    model = exaone4.describe(config)
    return predicting(model, config.num_nextn_predict_layers, *model.text.layers[-1], most=1)


def describe(config: Exaone45Config) -> Model:
    tower = qwen_tower.tower(config.vision_config)
    patches = next(iter(tower.inputs[0].parts(tower.stream)))  # they have no bias, and no learned positions
    return beside(language_model(config, LANGUAGE), vision=replace(tower, inputs=(Loose((patches,)),)))


def _write(writing: Writing) -> Fields:
    merged = TowerConfig.model_validate(writing.config.get("vision_config") or {}).spatial_merge_size
    length = writing.facts.max_position_embeddings
    apart = {"moe_layer_freq": [0] * writing.facts.num_hidden_layers}  # as Bridge's import, for a key per layer
    return writing.fields | apart | {"spatial_merge_size": merged, "language_max_sequence_length": length}


LANGUAGE = replace(
    exaone4.FAMILY,
    settings=Exaone45TextConfig,
    describe=describe_text,
    names={**exaone4.FAMILY.names, **under_mtp(*gemma2.POST_NORMS)},
    megatron=Megatron(
        write=with_spec(f"{CLASSES}_provider.exaone_45_transformer_layer_spec", *gemma2.CAPS),
        fixes_post_eps=lambda _facts: True,
    ),
)
FAMILY = vision_language(
    Family(
        "exaone4_5",
        "EXAONE 4.5",
        ("Exaone4_5_ForConditionalGeneration",),
        Exaone45Config,
        describe,
        nested(LANGUAGE, IN_MEMORY, vision=[*TOWER, *qwen_tower.NAMES]),
        text=LANGUAGE,
        fixed={"vision_config.hidden_act": ("silu", "swish"), "vision_config.window_size": (112,), **qwen_tower.ROPE},
        megatron=Megatron(
            BridgeClasses(
                f"{CLASSES}_config.Exaone45ModelConfig",
                f"{CLASSES}_builder.Exaone45ModelBuilder",
                outer=(*TOKENS, "vision_config", "spatial_merge_size", "language_max_sequence_length"),
            ),
            own_classes="Exaone45Model",
            specs=("exaone_45_transformer_layer_spec",),
            stacks=qwen_tower.STACKS,
            rules=lambda _model: {VISION: qwen_tower.IN_CORE},
            has_key_per_layer=lambda _facts: True,
            write=_write,
        ),
    ),
    Around({"vision_config": "exaone4_5.Exaone4_5_VisionConfig"}, same(*TOKENS)),
)
