"""Qwen2 and 2.5: biases on Q, K and V, and perhaps a window in the later layers."""

from typing import ClassVar

from ..model import Config, Facts, Model
from ..model.rope import SLIDING
from ..model.typed import Count, Size
from .common.decoder import dense, in_layers, layer_types, layers_of_kind
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.llama_cpp import Gguf, full_heads
from .common.settings import GroupedSettings

NEMO2_DEFAULTS = """
qwen2.Qwen2Config: {parent: base.GPTConfig, attention_dropout: 0.0, layernorm_epsilon: 1.0e-06, add_bias_linear: false,
  add_qkv_bias: true, gated_linear_unit: true, activation_func: silu, normalization: RMSNorm,
  share_embeddings_and_output_weights: false, position_embedding_type: rope, rotary_base: 1000000.0, seq_length: 4096,
  vocab_size: 151936}
qwen2.Qwen2Config500M: {parent: qwen2.Qwen2Config, num_layers: 24, hidden_size: 896, num_attention_heads: 14,
  num_query_groups: 2, ffn_hidden_size: 4864}
qwen2.Qwen25Config500M: {parent: qwen2.Qwen2Config500M, seq_length: 32768}
qwen2.Qwen2Config1P5B: {parent: qwen2.Qwen2Config, num_layers: 28, hidden_size: 1536, num_attention_heads: 12,
  num_query_groups: 2, ffn_hidden_size: 8960}
qwen2.Qwen25Config3B: {parent: qwen2.Qwen2Config, num_layers: 36, hidden_size: 2048, num_attention_heads: 16,
  num_query_groups: 2, ffn_hidden_size: 11008, share_embeddings_and_output_weights: true}
qwen2.Qwen25Config1P5B: {parent: qwen2.Qwen2Config1P5B, seq_length: 131072}
qwen2.Qwen2Config7B: {parent: qwen2.Qwen2Config, num_layers: 28, hidden_size: 3584, num_attention_heads: 28,
  num_query_groups: 4, ffn_hidden_size: 18944, vocab_size: 152064}
qwen2.Qwen25Config7B: {parent: qwen2.Qwen2Config7B, seq_length: 131072}
qwen2.Qwen25Config14B: {parent: qwen2.Qwen2Config, num_layers: 48, hidden_size: 5120, num_attention_heads: 40,
  num_query_groups: 8, ffn_hidden_size: 13824, layernorm_epsilon: 1.0e-05, seq_length: 131072, vocab_size: 152064}
qwen2.Qwen25Config32B: {parent: qwen2.Qwen2Config, num_layers: 64, hidden_size: 5120, num_attention_heads: 40,
  num_query_groups: 8, ffn_hidden_size: 27648, layernorm_epsilon: 1.0e-05, seq_length: 131072, vocab_size: 152064}
qwen2.Qwen2Config72B: {parent: qwen2.Qwen2Config, num_layers: 80, hidden_size: 8192, num_attention_heads: 64,
  num_query_groups: 8, ffn_hidden_size: 29568, layernorm_epsilon: 1.0e-05, vocab_size: 152064}
qwen2.Qwen25Config72B: {parent: qwen2.Qwen2Config72B, seq_length: 131072}
"""


class QwenSettings(GroupedSettings):
    intermediate_size: Size = 22016
    vocab_size: Size = 151936
    max_position_embeddings: Size = 32768
    num_key_value_heads: Size | None = 32
    sliding_window: Size | None = 4096
    use_sliding_window: bool = False
    max_window_layers: Count = 28
    layer_types: list[str] | None = None


class Qwen2Config(QwenSettings):
    qkv_bias: ClassVar = True


def describe(config: QwenSettings) -> Model:
    sliding = layers_of_kind(config.layer_types, SLIDING, range(config.max_window_layers, config.num_hidden_layers))
    return dense(config, sliding if config.use_sliding_window else ())


def write_window(facts: Facts) -> Config:
    first = min(facts.sliding_layers, default=facts.num_hidden_layers)
    return layer_types(facts) | {"use_sliding_window": bool(facts.sliding_window), "max_window_layers": first}


FAMILY = Family(
    "qwen2",
    "Qwen2, 2.5",
    ("Qwen2ForCausalLM",),
    Qwen2Config,
    describe,
    in_layers(),
    write_rest=write_window,
    megatron=Megatron(plain_classes="Qwen25?Model", nemo2=Nemo2("qwen2", "Qwen2Model", "Qwen2Config", NEMO2_DEFAULTS)),
    gguf=Gguf("qwen2", obstacles=full_heads),
    float32="",
    plainness=3,
)
