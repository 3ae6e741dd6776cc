"""Gemma 4 with its towers, which Megatron keeps as transformers has them."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from ..model import Facts, Model, Rule
from ..model.structure import VISION
from . import gemma4_text as text
from .common.family import Family
from .common.frameworks import BridgeClasses, Dialect, Fields, OwnSettings, Writing
from .common.settings import Settings
from .common.towers import OPAQUE, as_saved, beside, kept, language_model, nested, stated_wrapper, wrapping

TOKENS = ("image_token_id", "video_token_id", "audio_token_id")
CONFIGS = {
    "vision_config": "Gemma4VisionConfig",
    "audio_config": "Gemma4AudioConfig",
    "text_config": "Gemma4TextConfig",
}
TOWERS = {VISION: ("vision_tower.", "embed_vision."), "audio": ("audio_tower.", "embed_audio.")}


class Gemma4Config(Settings):
    text_config: text.Gemma4TextConfig = Field(default_factory=text.Gemma4TextConfig)
    vision_config: dict[str, Any] | None = None
    audio_config: dict[str, Any] | None = None
    tie_word_embeddings: bool = True


def describe(config: Gemma4Config) -> Model:
    present = [name for name in TOWERS if getattr(config, f"{name}_config") is not None]
    return beside(language_model(config, text.FAMILY), **dict.fromkeys(present, OPAQUE))


def _towers(prefix: str) -> dict[str, list[Rule]]:
    return {
        name: kept(tower=prefix + tower, projector=prefix + projector) for name, (tower, projector) in TOWERS.items()
    }


def _write(writing: Writing) -> Fields:
    config = writing.config
    saved = {
        name: as_saved(config[name], f"gemma4.configuration_gemma4.{kind}")
        for name, kind in CONFIGS.items()
        if config.get(name)
    }
    tokens = {name: config[name] for name in TOKENS if name in config}
    return text.write_fields(writing) | saved | tokens | {"scatter_embedding_sequence_parallel": False}


def _read(fields: Fields, dialect: Dialect) -> OwnSettings:
    reading = text.read_fields(fields, dialect)
    facts = {**reading.facts, **stated_wrapper(fields, ["vision_config", "audio_config"], TOKENS)}
    return reading._replace(facts=facts)


def _classes(facts: Facts) -> BridgeClasses:
    kind = "VL" if facts.num_experts else "DenseVL"
    config, builder = f"gemma_vl.gemma4_vl_config.Gemma4{kind}", f"gemma_vl.gemma4_vl_builder.Gemma4{kind}ModelBuilder"
    return BridgeClasses(f"{config}ModelConfig", builder, f"{config}TransformerConfig", ("video_token_id",))


FAMILY = Family(
    "gemma4",
    "Gemma 4",
    ("Gemma4ForConditionalGeneration",),
    Gemma4Config,
    describe,
    nested(text.FAMILY, [], "model.language_model.") | _towers("model."),
    constants={},
    write_rest=lambda facts: wrapping(text.FAMILY, facts),
    text=text.FAMILY,
    megatron=replace(
        text.FAMILY.megatron,
        bridge=_classes,
        own_classes="Gemma4(Dense)?VLModel",
        prefix="language_model.",
        rules=lambda model: text.core_rules(model) | _towers(""),
        write=_write,
        read=_read,
    ),
)
