"""Llama, and the many models that use its classes."""

from ..model.typed import Size
from .common.decoder import dense, in_layers
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.llama_cpp import PAIRED_ROTARY, Gguf
from .common.settings import GroupedSettings

NEMO2_DEFAULTS = """
llama.LlamaConfig: {parent: base.GPTConfig, attention_dropout: 0.0, add_bias_linear: false, gated_linear_unit: true,
  activation_func: silu, normalization: RMSNorm, bias_activation_fusion: true,
  share_embeddings_and_output_weights: false, position_embedding_type: rope, seq_length: 4096}
llama.Llama2Config7B: {parent: llama.LlamaConfig, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: 32, ffn_hidden_size: 11008}
llama.Llama2Config13B: {parent: llama.LlamaConfig, num_layers: 40, hidden_size: 5120, num_attention_heads: 40,
  num_query_groups: 40, ffn_hidden_size: 13824}
llama.Llama2Config70B: {parent: llama.LlamaConfig, num_layers: 80, hidden_size: 8192, num_attention_heads: 64,
  num_query_groups: 8, ffn_hidden_size: 28672}
llama.Llama3Config: {parent: llama.LlamaConfig, num_query_groups: 8}
llama.Llama31Config: {parent: llama.Llama3Config, scale_factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
  old_context_len: 8192}
llama.Llama3Config8B: {parent: llama.Llama3Config, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
  ffn_hidden_size: 14336, rotary_base: 500000, seq_length: 8192}
llama.Llama3Config70B: {parent: llama.Llama3Config, num_layers: 80, hidden_size: 8192, num_attention_heads: 64,
  ffn_hidden_size: 28672, rotary_base: 500000, seq_length: 8192}
llama.Llama31Config8B: {parent: llama.Llama31Config, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
  ffn_hidden_size: 14336, rotary_base: 500000, seq_length: 131072}
llama.Llama31Config70B: {parent: llama.Llama31Config, num_layers: 80, hidden_size: 8192, num_attention_heads: 64,
  ffn_hidden_size: 28672, rotary_base: 500000, seq_length: 131072}
llama.Llama31Config405B: {parent: llama.Llama31Config, num_layers: 126, hidden_size: 16384, num_attention_heads: 128,
  ffn_hidden_size: 53248, rotary_base: 500000, seq_length: 131072}
llama.Llama32Config1B: {parent: llama.Llama31Config, num_layers: 16, hidden_size: 2048, num_attention_heads: 32,
  ffn_hidden_size: 8192, share_embeddings_and_output_weights: true, rotary_base: 500000, seq_length: 131072,
  scale_factor: 32.0}
llama.Llama32Config3B: {parent: llama.Llama31Config, num_layers: 28, hidden_size: 3072, num_attention_heads: 24,
  ffn_hidden_size: 8192, share_embeddings_and_output_weights: true, rotary_base: 500000, seq_length: 131072,
  scale_factor: 32}
llama.CodeLlamaConfig7B: {parent: llama.Llama2Config7B, rotary_base: 1000000, seq_length: 16384}
llama.CodeLlamaConfig13B: {parent: llama.Llama2Config13B, rotary_base: 1000000, seq_length: 16384}
llama.CodeLlamaConfig34B: {parent: llama.LlamaConfig, num_layers: 48, hidden_size: 8192, num_attention_heads: 64,
  num_query_groups: 8, ffn_hidden_size: 22016, rotary_base: 1000000, seq_length: 16384}
llama.CodeLlamaConfig70B: {parent: llama.Llama2Config70B}
"""


class LlamaConfig(GroupedSettings):
    intermediate_size: Size = 11008
    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False


GGUF = Gguf("llama", PAIRED_ROTARY, "attention_bias|mlp_bias", ("linear", "yarn", "llama3"))
FAMILY = Family(
    "llama",
    "Llama 2, 3, 3.1+; Yi, SmolLM",
    ("LlamaForCausalLM",),
    LlamaConfig,
    dense,
    in_layers(),
    megatron=Megatron(
        plain_classes=r"(Code)?Llama(2|3\d?)?Model",
        nemo2=Nemo2("llama", "LlamaModel", "LlamaConfig", NEMO2_DEFAULTS, scaled_config="Llama31Config"),
    ),
    gguf=GGUF,
    float32="",
    plainness=1,
    is_strict=True,
)
