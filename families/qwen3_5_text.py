"""Qwen3.5's language model with a dense MLP."""

from dataclasses import replace
from typing import Any

from ..model import Model
from ..model.blocks.mlp import MLP
from ..model.typed import Size
from . import qwen3_5_moe_text as moe


class Qwen35TextConfig(moe.Qwen35Settings):
    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 4


def describe(config: Qwen35TextConfig, **rope: Any) -> Model:
    return moe.hybrid(config, MLP.of(config), **rope)


FAMILY = replace(
    moe.FAMILY,
    model_type="qwen3_5_text",
    title="Qwen3.5 text",
    classes=("Qwen3_5ForCausalLM",),
    settings=Qwen35TextConfig,
    describe=describe,
)
