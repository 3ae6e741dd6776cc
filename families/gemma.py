"""Gemma: a scaled embedding, a gated GELU, and norms that store their gain minus 1."""

from typing import ClassVar

from ..model.blocks.mlp import TANH_GELU
from ..model.typed import Size
from .common.decoder import dense, in_layers
from .common.family import Family
from .common.frameworks import BridgeClasses, Megatron, Nemo2
from .common.settings import GroupedSettings
from .gpt2 import TANH_GELUS

NEMO2_DEFAULTS = """
gemma.GemmaConfig: {parent: base.GPTConfig, kv_channels: 256, attention_dropout: 0.0,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, gated_linear_unit: true, activation_func: openai_gelu,
  normalization: RMSNorm, position_embedding_type: rope, seq_length: 8192}
gemma.GemmaConfig2B: {parent: gemma.GemmaConfig, num_layers: 18, hidden_size: 2048, num_attention_heads: 8,
  num_query_groups: 1, ffn_hidden_size: 16384}
gemma.GemmaConfig7B: {parent: gemma.GemmaConfig, num_layers: 28, hidden_size: 3072, num_attention_heads: 16,
  num_query_groups: 16, ffn_hidden_size: 24576}
gemma.CodeGemmaConfig2B: {parent: gemma.GemmaConfig2B}
gemma.CodeGemmaConfig7B: {parent: gemma.GemmaConfig7B}
"""
BEYOND_FLAGS = "its embedding scale or its gated GELU"


class GemmaSettings(GroupedSettings):
    vocab_size: Size = 256000
    max_position_embeddings: Size = 8192
    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    hidden_act: ClassVar = TANH_GELU
    zero_centered_norm: ClassVar = True
    scaled_embedding: ClassVar = True


class GemmaConfig(GemmaSettings):
    num_hidden_layers: Size = 28
    hidden_size: Size = 3072
    intermediate_size: Size = 24576
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 16


FAMILY = Family(
    "gemma",
    "Gemma",
    ("GemmaForCausalLM",),
    GemmaConfig,
    dense,
    in_layers(),
    # The first releases say gelu, which transformers takes for the tanh form.
    fixed={"hidden_act": (*TANH_GELUS, "gelu"), "hidden_activation": TANH_GELUS},
    constants={"hidden_act": TANH_GELU, "hidden_activation": TANH_GELU},
    megatron=Megatron(
        BridgeClasses("gemma.gemma_provider.GemmaModelProvider"),
        own_classes="(Code)?GemmaModel",
        release="Bridge 0.6 or earlier: Bridge 0.7 removed Gemma",
        nemo2=Nemo2("gemma", "GemmaModel", "GemmaConfig2B", NEMO2_DEFAULTS),
        beyond_flags=BEYOND_FLAGS,
    ),
    float32="",
    plainness=8,
)
