"""Mistral: a Llama with a sliding window."""

from ..model.typed import Size
from . import llama
from .common.decoder import dense, in_layers
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.settings import GroupedSettings

NEMO2_DEFAULTS = """
mistral.MistralConfig7B: {parent: base.GPTConfig, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: 8, ffn_hidden_size: 14336, attention_dropout: 0.0, add_bias_linear: false, gated_linear_unit: true,
  activation_func: silu, window_size: [4096, 0], normalization: RMSNorm, share_embeddings_and_output_weights: false,
  position_embedding_type: rope, seq_length: 32768}
mistral.MistralNeMoConfig12B: {parent: mistral.MistralConfig7B, num_layers: 40, hidden_size: 5120, kv_channels: 128,
  window_size: null, rotary_base: 1000000.0, seq_length: 4096}
mistral.MistralNeMoConfig123B: {parent: mistral.MistralConfig7B, num_layers: 88, hidden_size: 12288,
  num_attention_heads: 96, ffn_hidden_size: 28672, kv_channels: 128, window_size: null, rotary_base: 1000000.0,
  seq_length: 4096}
mistral.MistralSmall3Config24B: {parent: mistral.MistralConfig7B, num_layers: 40, hidden_size: 5120,
  ffn_hidden_size: 32768, kv_channels: 128, window_size: null, rotary_base: 100000000.0}
"""


class MistralConfig(GroupedSettings):
    intermediate_size: Size = 14336
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096


FAMILY = Family(
    "mistral",
    "Mistral",
    ("MistralForCausalLM",),
    MistralConfig,
    dense,
    in_layers(),
    megatron=Megatron(own_classes="Mistral", nemo2=Nemo2("mistral", "MistralModel", "MistralConfig7B", NEMO2_DEFAULTS)),
    gguf=llama.GGUF,
    float32="",
    plainness=2,
)
