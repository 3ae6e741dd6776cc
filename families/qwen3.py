"""Qwen3: a norm on each query and key."""

from typing import ClassVar

from ..model.typed import Size
from . import qwen2
from .common.decoder import in_layers
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.llama_cpp import Gguf

NEMO2_DEFAULTS = """
qwen3.Qwen3Config: {parent: qwen2.Qwen2Config, num_query_groups: 8, kv_channels: 128, add_qkv_bias: false,
  qk_layernorm: true, max_position_embeddings: 40960}
qwen3.Qwen3MoEConfig: {parent: qwen3.Qwen3Config, num_moe_experts: 128, moe_router_topk: 8}
qwen3.Qwen3Config600M: {parent: qwen3.Qwen3Config, num_layers: 28, hidden_size: 1024, num_attention_heads: 16,
  ffn_hidden_size: 3072, share_embeddings_and_output_weights: true}
qwen3.Qwen3Config1P7B: {parent: qwen3.Qwen3Config, num_layers: 28, hidden_size: 2048, num_attention_heads: 16,
  ffn_hidden_size: 6144, share_embeddings_and_output_weights: true}
qwen3.Qwen3Config4B: {parent: qwen3.Qwen3Config, num_layers: 36, hidden_size: 2560, num_attention_heads: 32,
  ffn_hidden_size: 9728, share_embeddings_and_output_weights: true}
qwen3.Qwen3Config8B: {parent: qwen3.Qwen3Config, num_layers: 36, hidden_size: 4096, num_attention_heads: 32,
  ffn_hidden_size: 12288}
qwen3.Qwen3Config14B: {parent: qwen3.Qwen3Config, num_layers: 40, hidden_size: 5120, num_attention_heads: 40,
  ffn_hidden_size: 17408}
qwen3.Qwen3Config32B: {parent: qwen3.Qwen3Config, num_layers: 64, hidden_size: 5120, num_attention_heads: 64,
  ffn_hidden_size: 25600}
qwen3.Qwen3Config30B_A3B: {parent: qwen3.Qwen3MoEConfig, num_layers: 48, hidden_size: 2048, num_attention_heads: 32,
  num_query_groups: 4, ffn_hidden_size: 6144, moe_ffn_hidden_size: 768}
qwen3.Qwen3Config235B_A22B: {parent: qwen3.Qwen3MoEConfig, num_layers: 94, hidden_size: 4096, num_attention_heads: 64,
  num_query_groups: 4, ffn_hidden_size: 12288, moe_ffn_hidden_size: 1536}
"""


class Qwen3Config(qwen2.QwenSettings):
    head_dim: Size | None = 128
    attention_bias: bool = False
    qk_norm: ClassVar = True


FAMILY = Family(
    "qwen3",
    "Qwen3",
    ("Qwen3ForCausalLM",),
    Qwen3Config,
    qwen2.describe,
    in_layers(),
    write_rest=qwen2.write_window,
    megatron=Megatron(plain_classes="Qwen3Model", nemo2=Nemo2("qwen3", "Qwen3Model", "Qwen3Config", NEMO2_DEFAULTS)),
    gguf=Gguf("qwen3", holds="qk_norm"),
    float32="",
    plainness=4,
)
