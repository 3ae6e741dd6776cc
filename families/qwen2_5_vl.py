"""Qwen2.5-VL: Qwen2 with a tower, which Megatron keeps as transformers has it."""

from typing import Any

from pydantic import Field

from ..model import Model
from ..model.structure import VISION
from ..model.typed import Count, Number, Size
from . import qwen2
from .common import qwen_tower
from .common.decoder import in_layers
from .common.family import Family
from .common.frameworks import BridgeClasses, Megatron
from .common.settings import Settings
from .common.towers import (
    OPAQUE,
    Sections,
    also_under,
    beside,
    kept,
    language_model,
    nested,
    vision_language,
    with_sections,
)

TOWER = kept(tower="visual")


class Qwen25VLTextConfig(qwen2.Qwen2Config):
    num_hidden_layers: Size = 80
    hidden_size: Size = 8192
    intermediate_size: Size = 29568
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    vocab_size: Size = 152064
    rms_norm_eps: Number = 1e-5
    rope_theta: Number = 1e6
    max_window_layers: Count = 80
    mrope_section: Sections = (16, 24, 24)


class Qwen25VLConfig(Settings):
    text_config: Qwen25VLTextConfig = Field(default_factory=Qwen25VLTextConfig)
    vision_config: dict[str, Any] | None = None
    tie_word_embeddings: bool = False


def describe(config: Qwen25VLConfig) -> Model:
    return beside(language_model(config, TEXT), vision=OPAQUE)


TEXT = Family(
    "qwen2_5_vl_text",
    "Qwen2.5-VL text",
    ("Qwen2_5_VLTextModel",),
    Qwen25VLTextConfig,
    qwen2.describe,
    in_layers(),
    write_rest=lambda facts: qwen2.write_window(facts) | with_sections(facts),
)
FAMILY = vision_language(
    Family(
        "qwen2_5_vl",
        "Qwen2.5-VL",
        ("Qwen2_5_VLForConditionalGeneration",),
        Qwen25VLConfig,
        describe,
        nested(TEXT, {}, vision=TOWER),
        text=TEXT,
        may_be_flat=True,
        settle=also_under({"model.language_model.": "model.", "model.visual.": "visual."}),
        megatron=Megatron(
            bridge=BridgeClasses("qwen_vl.qwen25_vl_provider.Qwen25VLModelProvider"),
            own_classes="Qwen25VLModel",
            rules=lambda _model: {VISION: TOWER},
        ),
    ),
    qwen_tower.around("qwen2_5_vl.Qwen2_5_VLVisionConfig"),
)
