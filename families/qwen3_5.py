"""Qwen3.5 with a vision tower."""

from pydantic import Field

from . import qwen3_5_moe
from . import qwen3_5_text as text
from .common import qwen_tower
from .common.settings import Settings


class Qwen35Config(Settings):
    text_config: text.Qwen35TextConfig = Field(default_factory=text.Qwen35TextConfig)
    vision_config: qwen_tower.TowerConfig = Field(default_factory=qwen_tower.TowerConfig)
    tie_word_embeddings: bool = False


FAMILY = qwen3_5_moe.with_tower("qwen3_5", "Qwen3.5", "Qwen3_5", Qwen35Config, text.FAMILY)
