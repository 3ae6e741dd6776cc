"""Qwen4-Exp, with Qwen3.5's tower."""

from pydantic import Field

from ..model import Model
from ..model.structure import TEXT, VISION
from . import qwen4_exp_text as text
from .common import qwen_tower
from .common.family import Family
from .common.frameworks import Dialect, Fields, Megatron, OwnSettings, Writing
from .common.settings import Settings
from .common.towers import IN_MEMORY, bare, beside, language_model, nested, vision_language
from .qwen3_5_moe import USUAL_SECTIONS

TOKENS = dict(zip(qwen_tower.TOKENS, (248056, 248057, 248053, 248054), strict=True))
CLASSES = f"{text.CLASSES}.vl_model.Qwen4ExpVLModel"


class Qwen4ExpConfig(Settings):
    text_config: text.Qwen4ExpTextConfig = Field(default_factory=text.Qwen4ExpTextConfig)
    vision_config: qwen_tower.TowerConfig = Field(default_factory=qwen_tower.TowerConfig)
    tie_word_embeddings: bool = False


def describe(config: Qwen4ExpConfig) -> Model:
    model = language_model(config, text.FAMILY, mrope_section=tuple(config.text_config.sections or USUAL_SECTIONS))
    return beside(model, vision=qwen_tower.tower(config.vision_config))


def _write(writing: Writing) -> Fields:
    """Bridge has no defaults for the tokens or for the tower, whose config is a plain mapping."""
    stated = bare(writing.config.get("vision_config") or {})
    tower = qwen_tower.TowerConfig.model_validate(stated)
    sizes = {tower.keys(name)[0]: value for name, value in tower} | {"hidden_act": "gelu_pytorch_tanh"}
    return TOKENS | writing.fields | {"vision_config": stated | sizes, "qwen4_mrope": True}


def _read(_fields: Fields, _dialect: Dialect) -> OwnSettings:
    return OwnSettings({"position_embedding_type": "mrope"})


FAMILY = vision_language(
    Family(
        "qwen4_exp",
        "Qwen4-Exp",
        ("Qwen4ExpForConditionalGeneration",),
        Qwen4ExpConfig,
        describe,
        nested(text.FAMILY, IN_MEMORY, vision=qwen_tower.NAMES),
        text=text.FAMILY,
        fixed=qwen_tower.FIXED,
        megatron=Megatron(
            text.BRIDGE._replace(
                model=f"{CLASSES}Config", builder=f"{CLASSES}Builder", outer=(*TOKENS, "vision_config")
            ),
            own_classes="Qwen4ExpVLModel",
            stacks=qwen_tower.STACKS,
            rules=lambda _model: {TEXT: text.IN_CORE, VISION: qwen_tower.IN_CORE},
            write=_write,
            read=_read,
        ),
    ),
    qwen_tower.around("qwen4_exp.Qwen4ExpVisionConfig"),
)
