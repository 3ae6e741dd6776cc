"""Qwen3.5 with experts and a vision tower."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from ..model import Model
from ..model.rules import under
from ..model.structure import VISION
from . import qwen3_5_moe_text as text
from .common import qwen_tower
from .common.decoder import STACKED_EXPERTS, in_layers
from .common.family import Family
from .common.frameworks import BridgeClasses, Fields, Megatron, Writing
from .common.settings import Settings
from .common.towers import IN_MEMORY, beside, language_model, nested, vision_language

USUAL_SECTIONS = (11, 11, 10)
CLASSES = BridgeClasses(
    "qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
    "qwen_vl.qwen35_vl_builder.Qwen35VLModelBuilder",
    "qwen_vl.qwen35_vl_config.Qwen35VLTransformerConfig",
    (*qwen_tower.TOKENS, "vision_config", "patch_size", "temporal_patch_size"),
)


class Qwen35MoeConfig(Settings):
    text_config: text.Qwen35MoeTextConfig = Field(default_factory=text.Qwen35MoeTextConfig)
    vision_config: qwen_tower.TowerConfig = Field(default_factory=qwen_tower.TowerConfig)
    tie_word_embeddings: bool = False


def _write(writing: Writing) -> Fields:
    writing = writing._replace(fields=qwen_tower.write_patches(writing))
    return text.write_fields(writing, "qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec")


def with_tower(model_type: str, title: str, stem: str, settings: type[Settings], language: Family) -> Family:
    """`stem` starts the names of its classes in transformers."""

    def describe(config: Any) -> Model:
        model = language_model(config, language, mrope_section=tuple(config.text_config.sections or USUAL_SECTIONS))
        return beside(model, vision=qwen_tower.tower(config.vision_config))

    return vision_language(
        Family(
            model_type,
            title,
            (f"{stem}ForConditionalGeneration",),
            settings,
            describe,
            nested(language, IN_MEMORY, vision=qwen_tower.NAMES),
            text=language,
            fixed=qwen_tower.FIXED,
            megatron=Megatron(
                bridge=CLASSES,
                own_classes="Qwen35VLModel",
                specs=("qwen35_vl_hybrid_stack_spec",),
                stacks=qwen_tower.STACKS,
                rules=lambda _model: {VISION: qwen_tower.IN_CORE},
                write=_write,
            ),
        ),
        qwen_tower.around(f"{model_type}.{stem}VisionConfig"),
    )


# The releases stack their experts. The language model alone has a tensor for each, as transformers saves it.
STACKED = in_layers(*text.MIXERS, *under("mlp.", STACKED_EXPERTS), *text.SHARED_EXPERT)
LANGUAGE = replace(text.FAMILY, names={**text.FAMILY.names, **STACKED})
FAMILY = with_tower("qwen3_5_moe", "Qwen3.5-MoE", "Qwen3_5Moe", Qwen35MoeConfig, LANGUAGE)
