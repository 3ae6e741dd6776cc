"""GLM-4.5V and 4.6V: GLM-4.5 with a tower, which Megatron keeps as transformers has it."""

from pydantic import Field

from ..model import Model
from ..model.structure import VISION
from ..model.typed import Count, Size
from . import glm4_moe
from .common.decoder import in_layers, write_experts
from .common.family import Family
from .common.frameworks import BridgeClasses, Fields, Megatron, Writing
from .common.settings import Settings, key
from .common.towers import (
    IN_MEMORY,
    OPAQUE,
    Around,
    Sections,
    beside,
    kept,
    language_model,
    nested,
    same,
    vision_language,
    with_sections,
)

TOKENS = same(*(f"{kind}{end}_token_id" for kind in ("image", "video") for end in ("", "_start", "_end")))


class Glm4vMoeTextConfig(glm4_moe.Glm4MoeConfig):
    vocab_size: Size = 151424
    max_position_embeddings: Size = 65536
    qkv_bias: bool = key(True, "attention_bias")
    num_nextn_predict_layers: Count = 0
    mrope_section: Sections = (8, 12, 12)


class Glm4vMoeConfig(Settings):
    text_config: Glm4vMoeTextConfig = Field(default_factory=Glm4vMoeTextConfig)
    tie_word_embeddings: bool = False


def describe(config: Glm4vMoeConfig) -> Model:
    """transformers has no norms on its queries and keys, whatever use_qk_norm says. Bridge has no predictor."""
    return beside(language_model(config, TEXT, qk_norm=False).predicting(0), vision=OPAQUE)


def _write(writing: Writing) -> Fields:
    """The provider's defaults are those of the release."""
    return {"mtp_num_layers": 0, "moe_shared_expert_overlap": False} | writing.fields


TEXT = Family(
    "glm4v_moe_text",
    "GLM-4.5V text",
    ("Glm4vMoeTextModel",),
    Glm4vMoeTextConfig,
    glm4_moe.describe,
    in_layers(),
    write_rest=lambda facts: write_experts(facts) | with_sections(facts),
)
FAMILY = vision_language(
    Family(
        "glm4v_moe",
        "GLM-4.5V, 4.6V",
        ("Glm4vMoeForConditionalGeneration",),
        Glm4vMoeConfig,
        describe,
        nested(TEXT, IN_MEMORY, vision=kept("model.", tower="visual")),
        text=TEXT,
        megatron=Megatron(
            BridgeClasses("glm_vl.glm_45v_provider.GLM45VModelProvider"),
            own_classes="GLM45VModel",
            rules=lambda _model: {VISION: kept(tower="visual")},
            write=_write,
        ),
    ),
    Around({"vision_config": "glm4v_moe.Glm4vMoeVisionConfig"}, TOKENS),
)
