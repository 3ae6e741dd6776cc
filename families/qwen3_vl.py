"""Qwen3-VL: Qwen3 with a tower, some of whose layers also feed the first layers of the language model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from ..errors import BadInputError
from ..model import Checkpoint, Component, Model
from ..model.rules import modules
from ..model.structure import VISION
from ..model.typed import Count, Number, Size
from .common import qwen_tower
from .common.decoder import dense, in_layers
from .common.family import Family
from .common.frameworks import BridgeClasses, Fields, Megatron, Writing
from .common.hugging_face import UNUSED_RULE
from .common.settings import GroupedSettings, Settings
from .common.towers import IN_MEMORY, Sections, beside, language_model, nested, vision_language, with_sections

DEEPSTACK, INDEXES = "deepstack", "deepstack_visual_indexes"
MERGERS = "model.visual.deepstack_merger_list."
NAMES = {
    VISION: qwen_tower.NAMES,
    DEEPSTACK: modules("loose", MERGERS + "{layer}.", norm="norm", up="linear_fc1", down="linear_fc2"),
}


class Qwen3VLSettings(GroupedSettings):
    vocab_size: Size = 151936
    max_position_embeddings: Size = 128000
    rope_theta: Number = 500000.0
    attention_bias: bool = False
    mrope_section: Sections = (24, 20, 20)
    qk_norm: ClassVar = True


class Qwen3VLTextConfig(Qwen3VLSettings):
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    head_dim: Size | None = 128


class DeepTowerConfig(qwen_tower.TowerConfig):
    deepstack_visual_indexes: list[Count] = Field(default_factory=lambda: [8, 16, 24])


class Qwen3VLConfig(Settings):
    text_config: Qwen3VLTextConfig = Field(default_factory=Qwen3VLTextConfig)
    vision_config: DeepTowerConfig = Field(default_factory=DeepTowerConfig)
    tie_word_embeddings: bool = False


def without_idle_mergers(checkpoint: Checkpoint, model: Model) -> Checkpoint:
    """A cut may leave fewer layers than mergers. transformers ignores the others, and Bridge cannot build them."""
    count, mergers = len(model.text.layers), len(model.components[DEEPSTACK].layers)
    if mergers <= count:
        return checkpoint
    vision = checkpoint.config.get("vision_config") or {}
    indexes = DeepTowerConfig.model_validate(vision).deepstack_visual_indexes
    if indexes != sorted(set(indexes)):
        return checkpoint
    idle = tuple(f"{MERGERS}{number}." for number in range(count, mergers))
    checkpoint = checkpoint.without([name for name in checkpoint.tensors if name.startswith(idle)], UNUSED_RULE)
    return replace(checkpoint, config=checkpoint.config | {"vision_config": vision | {INDEXES: indexes[:count]}})


def write_fields(writing: Writing) -> Fields:
    fields = qwen_tower.write_patches(writing)
    indexes = DeepTowerConfig.model_validate(writing.config.get("vision_config") or {}).deepstack_visual_indexes
    if (layers := writing.facts.num_hidden_layers) < len(indexes):
        raise BadInputError(f"The config's {INDEXES} feed {len(indexes)} layers, and Bridge would have only {layers}.")
    return fields | {INDEXES: indexes}


def with_tower(
    model_type: str,
    title: str,
    stem: str,
    settings: type[Settings],
    text: Family,
    provider: str,
    settle: Callable[[Checkpoint, Model], Checkpoint],
) -> Family:
    """`stem` starts the names of its classes in transformers."""

    def describe(config: Any) -> Model:
        vision = qwen_tower.tower(own := config.vision_config)
        layers = ((qwen_tower.merger(own, normalises_merged=True),),) * len(own.deepstack_visual_indexes)
        return beside(language_model(config, text), vision=vision, deepstack=Component(vision.stream, layers=layers))

    return vision_language(
        Family(
            model_type,
            title,
            (f"{stem}ForConditionalGeneration",),
            settings,
            describe,
            nested(text, IN_MEMORY, **NAMES),
            text=text,
            fixed=qwen_tower.FIXED,
            megatron=Megatron(
                bridge=BridgeClasses(f"qwen_vl.qwen3_vl_provider.{provider}"),
                own_classes=provider,
                stacks=qwen_tower.STACKS | {DEEPSTACK: "vision_model.decoder.deepstack_merger_list."},
                rules=lambda _model: {VISION: qwen_tower.IN_CORE, DEEPSTACK: qwen_tower.MERGER_IN_CORE},
                in_first_stage=lambda model: len(model.components[DEEPSTACK].layers),
                write=write_fields,
            ),
            settle=settle,
        ),
        qwen_tower.around(f"{model_type}.{stem}VisionConfig"),
    )


TEXT = Family(
    "qwen3_vl_text",
    "Qwen3-VL text",
    ("Qwen3VLTextModel",),
    Qwen3VLTextConfig,
    dense,
    in_layers(),
    write_rest=lambda facts: with_sections(facts, mrope_interleaved=True),
)
FAMILY = with_tower(
    "qwen3_vl", "Qwen3-VL", "Qwen3VL", Qwen3VLConfig, TEXT, "Qwen3VLModelProvider", without_idle_mergers
)
