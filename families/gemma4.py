"""Gemma 4 with its towers, which Megatron keeps as transformers has them."""

from typing import Any

from pydantic import Field

from ..errors import BadInputError
from ..model import Facts, Model, Rule
from ..model.facts import WRAPPER
from ..model.structure import VISION
from ..model.typed import SETTINGS, typed
from . import gemma4_text as text
from .common.family import TEXT_CONFIG, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Writing, without
from .common.settings import Settings
from .common.towers import (
    IN_MEMORY,
    OPAQUE,
    Around,
    as_saved,
    beside,
    kept,
    language_model,
    nested,
    same,
    vision_language,
)

TOWERS = (VISION, "audio")
AROUND = Around(
    {"vision_config": "gemma4.Gemma4VisionConfig", "audio_config": "gemma4.Gemma4AudioConfig"},
    same("image_token_id", "video_token_id", "audio_token_id"),
)
ABOUT_IMAGES = ("use_bidirectional_attention", "pad_token_id")  # in the text config, but they act on an image's tokens


class Gemma4Config(Settings):
    text_config: text.Gemma4TextConfig = Field(default_factory=text.Gemma4TextConfig)
    vision_config: dict[str, Any] | None = None
    audio_config: dict[str, Any] | None = None
    tie_word_embeddings: bool = True


def describe(config: Gemma4Config) -> Model:
    present = [name for name in TOWERS if getattr(config, f"{name}_config") is not None]
    return beside(language_model(config, text.FAMILY), **dict.fromkeys(present, OPAQUE))


def _towers(prefix: str) -> dict[str, list[Rule]]:
    return {name: kept(prefix, tower=f"{name}_tower", projector=f"embed_{name}") for name in TOWERS}


def _write(writing: Writing) -> Fields:
    fields, _, config, _ = writing
    if config.get("vision_config") is None:
        raise BadInputError("The config has no vision_config, and Bridge's Gemma 4 with towers needs one.")
    fields = without(fields, "audio_config") if config.get("audio_config") is None else fields
    return fields | {TEXT_CONFIG: as_saved(config.get(TEXT_CONFIG) or {}, "gemma4.Gemma4TextConfig")}


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    saved = typed(fields, TEXT_CONFIG, dict, {}, SETTINGS)
    return OwnSettings(facts={WRAPPER: {TEXT_CONFIG: {name: saved[name] for name in ABOUT_IMAGES if name in saved}}})


def _classes(facts: Facts) -> BridgeClasses:
    kind = "VL" if facts.num_experts else "DenseVL"
    config, builder = f"gemma_vl.gemma4_vl_config.Gemma4{kind}", f"gemma_vl.gemma4_vl_builder.Gemma4{kind}ModelBuilder"
    return BridgeClasses(f"{config}ModelConfig", builder, f"{config}TransformerConfig", ("video_token_id",))


FAMILY = vision_language(
    Family(
        "gemma4",
        "Gemma 4",
        ("Gemma4ForConditionalGeneration",),
        Gemma4Config,
        describe,
        nested(text.FAMILY, IN_MEMORY, **_towers("model.")),
        text=text.FAMILY,
        megatron=Megatron(
            bridge=_classes,
            own_classes="Gemma4(Dense)?VLModel",
            rules=lambda model: text.core_rules(model) | _towers(""),
            write=_write,
            read=_read,
        ),
    ),
    AROUND,
)
