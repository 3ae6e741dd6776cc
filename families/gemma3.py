"""Gemma 3 with SigLIP's tower, which Megatron keeps as transformers has it. The projector is rebuilt."""

from dataclasses import replace

from pydantic import Field

from ..model import Model, Rule
from ..model.blocks.base import Part
from ..model.blocks.loose import Loose
from ..model.partition import COPY, ROWS
from ..model.rules import TRANSPOSED, modules
from ..model.structure import VISION
from ..model.typed import Number, Size
from . import gemma3_text as text
from .common.family import Family
from .common.frameworks import TARGET, BridgeClasses, Fields, Megatron, Writing
from .common.settings import Settings
from .common.towers import (
    AS_LLAVA,
    FROM_MEMORY,
    OPAQUE,
    Around,
    also_under,
    beside,
    kept,
    language_model,
    nested,
    vision_language,
)

PROJECTOR = "multi_modal_projector."
TOWER = [*kept(tower="vision_tower"), *kept(tower="vision_tower.vision_model")]  # transformers 4 has one level more
NAMES = [
    *modules("loose", PROJECTOR, norm="mm_soft_emb_norm"),
    Rule("loose", f"{PROJECTOR}mm_input_projection_weight", ("projection",), steps=(TRANSPOSED,)),
]
IN_CORE = modules("loose", PROJECTOR, norm="mm_soft_embed_norm", projection="proj")
OUTER = {
    "mm_tokens_per_image": "mm_tokens_per_image",
    "image_token_index": "image_token_id",
    "boi_token_index": "vision_start_token_id",
    "eoi_token_index": "vision_end_token_id",
}


class SiglipConfig(Settings):
    hidden_size: Size = 768
    image_size: Size = 224
    patch_size: Size = 16
    layer_norm_eps: Number = 1e-6


class Gemma3Config(Settings):
    text_config: text.Gemma3TextConfig = Field(default_factory=text.Gemma3TextConfig)
    vision_config: SiglipConfig = Field(default_factory=SiglipConfig)
    mm_tokens_per_image: Size = 256
    tie_word_embeddings: bool = True


def describe(config: Gemma3Config) -> Model:
    width = config.vision_config.hidden_size
    projector = Loose((Part("norm", (width,), COPY), Part("projection", (config.text_config.hidden_size, width), ROWS)))
    return beside(language_model(config, text.FAMILY), vision=replace(OPAQUE, outputs=(projector,)))


def _write(writing: Writing) -> Fields:
    fields, config = writing.fields, Gemma3Config.model_validate(writing.config)
    vision = config.vision_config
    projector = {
        TARGET: "megatron.bridge.models.gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig",
        "input_size": vision.hidden_size,
        "hidden_size": writing.facts.hidden_size,
        "image_size": vision.image_size,
        "patch_dim": vision.patch_size,
        "tokens_per_image": config.mm_tokens_per_image,
        "layernorm_epsilon": vision.layer_norm_eps,
    }
    return fields | {"vision_projector_config": projector}


FAMILY = vision_language(
    Family(
        "gemma3",
        "Gemma 3",
        ("Gemma3ForConditionalGeneration",),
        Gemma3Config,
        describe,
        nested(text.FAMILY, AS_LLAVA, vision=TOWER + NAMES),
        text=text.FAMILY,
        fixed={"vision_config.model_type": ("siglip_vision_model",)},
        settle=also_under(FROM_MEMORY),
        megatron=Megatron(
            bridge=BridgeClasses("gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider"),
            own_classes="Gemma3VLModel",
            rules=lambda _model: {VISION: TOWER + IN_CORE},
            write=_write,
        ),
    ),
    Around({"vision_config": "siglip.SiglipVisionConfig"}, OUTER),
)
