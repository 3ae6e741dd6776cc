"""Mistral Small 3 and Ministral 3, with Pixtral's tower, which Megatron keeps as transformers has it."""

from dataclasses import replace
from typing import Any

from pydantic import Field, model_validator

from ..model import Config, Facts, Model
from ..model.facts import WRAPPER
from ..model.rope import NEW, ORIGINAL_LENGTH, rope_fields, write_rope_scaling
from ..model.structure import VISION
from ..model.typed import REQUIRED, SETTINGS, Number, Size, typed
from . import mistral
from .common.decoder import dense, in_layers
from .common.family import OMITTED, TEXT_CONFIG, TIED, Family
from .common.frameworks import BridgeClasses, Dialect, Fields, Megatron, OwnSettings, Symbol, Writing, without
from .common.settings import Settings
from .common.towers import (
    AS_LLAVA,
    FROM_MEMORY,
    OPAQUE,
    Around,
    also_under,
    as_saved,
    bare,
    beside,
    kept,
    language_model,
    nested,
    vision_language,
)

MINISTRAL = "ministral3"
# Ministral scales its queries by 1 + BETA * log(1 + position // STEP).
BETA, STEP = "llama_4_scaling_beta", "llama_4_scaling_step"
TOWER = kept(tower="vision_tower", projector="multi_modal_projector")
YARN = {"rope_type": "yarn", "factor": 16.0, ORIGINAL_LENGTH: 16384, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL_DEFAULTS = {
    "num_hidden_layers": 34,
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    NEW: YARN | {"rope_theta": 1e6, BETA: 0.1},
}
SMALL = {
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "vocab_size": 131072,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}


class MistralTextConfig(mistral.MistralConfig):
    model_type: str = "mistral"
    llama_4_scaling_beta: Number = 0.0
    original_max_position_embeddings: Size | None = None


class Mistral3Config(Settings):
    text_config: MistralTextConfig = Field(default_factory=lambda: MistralTextConfig.model_validate(SMALL))
    vision_config: dict[str, Any] | None = None
    tie_word_embeddings: bool = True

    @model_validator(mode="before")
    @classmethod
    def _with_ministrals_defaults(cls, config: Config) -> Config:
        own = config.get(TEXT_CONFIG)
        is_ministral = isinstance(own, dict) and own.get("model_type") == MINISTRAL
        return config | {TEXT_CONFIG: MINISTRAL_DEFAULTS | config[TEXT_CONFIG]} if is_ministral else config


def describe_text(config: MistralTextConfig) -> Model:
    if config.model_type != MINISTRAL or not config.llama_4_scaling_beta:
        return dense(config)
    step = config.original_max_position_embeddings or config.max_position_embeddings
    return replace(dense(config), traits={BETA: config.llama_4_scaling_beta, STEP: step})


def describe(config: Mistral3Config) -> Model:
    return beside(language_model(config, TEXT), vision=OPAQUE)


def _write_text(facts: Facts) -> Config:
    if BETA not in facts:
        return {}
    scaling = write_rope_scaling(facts.rope_scaling) if facts.rope_scaling else {"rope_type": "default"}
    rope = scaling | {BETA: facts[BETA], ORIGINAL_LENGTH: facts[STEP], "rope_theta": facts.rope_theta}
    return {"model_type": MINISTRAL, "rope_scaling": rope, BETA: OMITTED}


def _write(writing: Writing) -> Fields:
    """Without Ministral's scaling, the layers are plain. The provider's own rope would be YaRN."""
    fields, facts, config, _ = writing
    whole = config | {TEXT_CONFIG: TEXT.write(facts), TIED: facts.tie_word_embeddings}
    spec = "ministral3.ministral3_provider.ministral_layer_spec" if BETA in facts else "gpt_provider.default_layer_spec"
    return fields | {
        "hf_config": as_saved(whole, "mistral3.Mistral3Config"),
        "transformer_layer_spec": Symbol(f"megatron.bridge.models.{spec}"),
    }


def _read(fields: Fields, _dialect: Dialect) -> OwnSettings:
    whole = bare(typed(fields, "hf_config", dict, {}, SETTINGS))
    rope = rope_fields(typed(whole, TEXT_CONFIG, dict, {}, SETTINGS))
    facts: dict[str, Any] = {WRAPPER: without(whole, TEXT_CONFIG, "model_type")}
    if rope.get(BETA) and str(fields.get("transformer_layer_spec")).endswith("ministral_layer_spec"):
        facts[BETA] = typed(rope, BETA, float, REQUIRED, SETTINGS)
        facts[STEP] = typed(rope, ORIGINAL_LENGTH, int, REQUIRED, SETTINGS)
    return OwnSettings(facts=facts)


def _impostor(config: Config) -> str | None:
    own = typed(config, TEXT_CONFIG, dict, {}).get("model_type")
    return None if own in (None, "mistral", MINISTRAL) else f"a language model of the type {own!r:.60}"


TEXT = Family(
    "mistral", "Mistral", ("MistralModel",), MistralTextConfig, describe_text, in_layers(), write_rest=_write_text
)
FAMILY = vision_language(
    Family(
        "mistral3",
        "Mistral Small 3.1+, Ministral 3",
        ("Mistral3ForConditionalGeneration",),
        Mistral3Config,
        describe,
        nested(TEXT, AS_LLAVA, vision=TOWER),
        text=TEXT,
        settle=also_under(FROM_MEMORY),
        impostor=_impostor,
        megatron=Megatron(
            bridge=BridgeClasses("ministral3.ministral3_provider.Ministral3ModelProvider"),
            own_classes="Ministral3Model",
            specs=("ministral_layer_spec",),
            rules=lambda _model: {VISION: TOWER},
            write=_write,
            read=_read,
        ),
    ),
    Around({}, {"image_token_index": "image_token_id"}),
)
