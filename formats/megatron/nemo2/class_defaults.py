"""The defaults of NeMo 2.7's config classes, as far as they describe a model. `make conformance` checks them."""

from functools import cache

import yaml

from ..core import Fields

# Each class has what differs from its parent. `dense_layers` stands for a moe_layer_freq of that many zeros, then ones.
TABLE = """
base.GPTConfig: {softmax_scale: null, num_query_groups: null, ffn_hidden_size: null, kv_channels: null,
  attention_dropout: 0.1, layernorm_epsilon: 1.0e-05, layernorm_zero_centered_gamma: false, add_bias_linear: true,
  add_qkv_bias: false, gated_linear_unit: false, activation_func: gelu, num_moe_experts: null,
  rotary_interleaved: false, window_size: null, normalization: LayerNorm, qk_layernorm: false,
  multi_latent_attention: false, bias_activation_fusion: false, moe_shared_expert_intermediate_size: null,
  moe_layer_freq: 1, moe_ffn_hidden_size: null, moe_router_topk: 2, moe_router_num_groups: null,
  moe_router_group_topk: null, moe_router_pre_softmax: false, moe_router_topk_scaling_factor: null,
  moe_router_score_function: softmax, moe_router_enable_expert_bias: false, share_embeddings_and_output_weights: true,
  make_vocab_size_divisible_by: 128, position_embedding_type: learned_absolute, rotary_base: 10000,
  rotary_percent: 1.0, seq_length: 1024, vocab_size: null}
base.GPTConfig126M: {parent: base.GPTConfig, num_layers: 12, hidden_size: 768, num_attention_heads: 12,
  ffn_hidden_size: 3072, bias_activation_fusion: true, seq_length: 2048}
base.GPTConfig5B: {parent: base.GPTConfig, num_layers: 24, hidden_size: 4096, num_attention_heads: 32,
  ffn_hidden_size: 16384, bias_activation_fusion: true, seq_length: 2048}
base.GPTConfig7B: {parent: base.GPTConfig, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
  ffn_hidden_size: 10880, bias_activation_fusion: true, seq_length: 2048}
base.GPTConfig20B: {parent: base.GPTConfig, num_layers: 44, hidden_size: 6144, num_attention_heads: 48,
  ffn_hidden_size: 24576, bias_activation_fusion: true, seq_length: 2048}
base.GPTConfig40B: {parent: base.GPTConfig, num_layers: 48, hidden_size: 8192, num_attention_heads: 64,
  ffn_hidden_size: 32768, bias_activation_fusion: true, seq_length: 2048}
base.GPTConfig175B: {parent: base.GPTConfig, num_layers: 96, hidden_size: 12288, num_attention_heads: 96,
  ffn_hidden_size: 49152, attention_dropout: 0.0, layernorm_zero_centered_gamma: true, bias_activation_fusion: true,
  seq_length: 2048}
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
mixtral.MixtralConfig: {parent: base.GPTConfig, num_layers: 32, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: 8, ffn_hidden_size: 14336, attention_dropout: 0.0, add_bias_linear: false, gated_linear_unit: true,
  activation_func: silu, num_moe_experts: 8, normalization: RMSNorm, bias_activation_fusion: true,
  share_embeddings_and_output_weights: false, position_embedding_type: rope, rotary_base: 1000000.0, seq_length: 4096,
  max_position_embeddings: 4096}
mixtral.MixtralConfig8x3B: {parent: mixtral.MixtralConfig, hidden_size: 2560, ffn_hidden_size: 8960}
mixtral.MixtralConfig8x7B: {parent: mixtral.MixtralConfig}
mixtral.MixtralConfig8x22B: {parent: mixtral.MixtralConfig, num_layers: 56, hidden_size: 6144, num_attention_heads: 48,
  ffn_hidden_size: 16384}
gemma.GemmaConfig: {parent: base.GPTConfig, kv_channels: 256, attention_dropout: 0.0,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, gated_linear_unit: true, activation_func: openai_gelu,
  normalization: RMSNorm, position_embedding_type: rope, seq_length: 8192}
gemma.GemmaConfig2B: {parent: gemma.GemmaConfig, num_layers: 18, hidden_size: 2048, num_attention_heads: 8,
  num_query_groups: 1, ffn_hidden_size: 16384}
gemma.GemmaConfig7B: {parent: gemma.GemmaConfig, num_layers: 28, hidden_size: 3072, num_attention_heads: 16,
  num_query_groups: 16, ffn_hidden_size: 24576}
gemma.CodeGemmaConfig2B: {parent: gemma.GemmaConfig2B}
gemma.CodeGemmaConfig7B: {parent: gemma.GemmaConfig7B}
gemma2.Gemma2Config: {parent: base.GPTConfig, kv_channels: 256, attention_dropout: 0.0, layernorm_epsilon: 1.0e-06,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, gated_linear_unit: true, activation_func: openai_gelu,
  window_size: [4096, 0], normalization: RMSNorm, position_embedding_type: rope, seq_length: 8192, vocab_size: 256000,
  query_pre_attn_scalar: 224, attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0}
gemma2.Gemma2Config2B: {parent: gemma2.Gemma2Config, num_layers: 26, hidden_size: 2304, num_attention_heads: 8,
  num_query_groups: 4, ffn_hidden_size: 9216, query_pre_attn_scalar: 256}
gemma2.Gemma2Config9B: {parent: gemma2.Gemma2Config, num_layers: 42, hidden_size: 3584, num_attention_heads: 16,
  num_query_groups: 8, ffn_hidden_size: 14336, query_pre_attn_scalar: 256}
gemma2.Gemma2Config27B: {parent: gemma2.Gemma2Config, num_layers: 46, hidden_size: 4608, num_attention_heads: 32,
  num_query_groups: 16, ffn_hidden_size: 36864, kv_channels: 128, query_pre_attn_scalar: 144}
gemma3.Gemma3Config: {parent: base.GPTConfig, attention_dropout: 0.0, layernorm_epsilon: 1.0e-06,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, gated_linear_unit: true, window_size: 512,
  normalization: RMSNorm, bias_activation_fusion: true, position_embedding_type: rope, rotary_base: [10000, 1000000],
  seq_length: 131072, vocab_size: 262208, interleaved_attn_pattern: [5, 1]}
gemma3.Gemma3Config1B: {parent: gemma3.Gemma3Config, num_layers: 26, hidden_size: 1152, num_attention_heads: 4,
  num_query_groups: 1, ffn_hidden_size: 6912, kv_channels: 256, seq_length: 32768, vocab_size: 262144,
  rope_scaling_factor: 1.0}
gemma3.Gemma3Config4B: {parent: gemma3.Gemma3Config, num_layers: 34, hidden_size: 2560, num_attention_heads: 8,
  num_query_groups: 4, ffn_hidden_size: 10240, kv_channels: 256, window_size: 1024, rope_scaling_factor: 8.0}
gemma3.Gemma3Config12B: {parent: gemma3.Gemma3Config, num_layers: 48, hidden_size: 3840, num_attention_heads: 16,
  num_query_groups: 8, ffn_hidden_size: 15360, kv_channels: 256, window_size: 1024, rope_scaling_factor: 8.0}
gemma3.Gemma3Config27B: {parent: gemma3.Gemma3Config, num_layers: 62, hidden_size: 5376, num_attention_heads: 32,
  softmax_scale: 0.07715167498104596, num_query_groups: 16, ffn_hidden_size: 21504, kv_channels: 128,
  window_size: 1024, rope_scaling_factor: 8.0}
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
phi3mini.Phi3Config: {parent: base.GPTConfig, attention_dropout: 0.0, add_bias_linear: false, gated_linear_unit: true,
  activation_func: silu, normalization: RMSNorm, share_embeddings_and_output_weights: false,
  position_embedding_type: rope, seq_length: 4096}
phi3mini.Phi3ConfigMini: {parent: phi3mini.Phi3Config, num_layers: 32, hidden_size: 3072, num_attention_heads: 32,
  num_query_groups: 32, ffn_hidden_size: 8192, vocab_size: 32064}
nemotron.NemotronConfig: {parent: base.GPTConfig, num_layers: 32, hidden_size: 3072, num_attention_heads: 24,
  num_query_groups: 8, ffn_hidden_size: 9216, kv_channels: 128, attention_dropout: 0.0,
  layernorm_zero_centered_gamma: true, add_bias_linear: false, activation_func: squared_relu,
  share_embeddings_and_output_weights: false, position_embedding_type: rope, rotary_percent: 0.5, seq_length: 4096}
nemotron.Nemotron3Config4B: {parent: nemotron.NemotronConfig}
nemotron.Nemotron3Config8B: {parent: nemotron.NemotronConfig, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: null, ffn_hidden_size: 16384, kv_channels: null}
nemotron.Nemotron3Config22B: {parent: nemotron.NemotronConfig, num_layers: 40, hidden_size: 6144,
  num_attention_heads: 48, num_query_groups: null, ffn_hidden_size: 24576, kv_channels: null}
nemotron.Nemotron4Config15B: {parent: nemotron.NemotronConfig, hidden_size: 6144, num_attention_heads: 48,
  ffn_hidden_size: 24576, kv_channels: null}
nemotron.Nemotron4Config340B: {parent: nemotron.NemotronConfig, num_layers: 96, hidden_size: 18432,
  num_attention_heads: 96, ffn_hidden_size: 73728, kv_channels: null}
chatglm.ChatGLMConfig: {parent: base.GPTConfig, num_layers: 28, hidden_size: 4096, num_attention_heads: 32,
  num_query_groups: 2, ffn_hidden_size: 13696, attention_dropout: 0.0, add_bias_linear: false, add_qkv_bias: true,
  gated_linear_unit: true, activation_func: silu, rotary_interleaved: true, normalization: RMSNorm,
  share_embeddings_and_output_weights: false, make_vocab_size_divisible_by: 65024, position_embedding_type: rope,
  rotary_percent: 0.5}
chatglm.ChatGLM2Config6B: {parent: chatglm.ChatGLMConfig, seq_length: 32768}
chatglm.ChatGLM3Config6B: {parent: chatglm.ChatGLMConfig, seq_length: 8192}
baichuan.Baichuan2Config: {parent: base.GPTConfig, attention_dropout: 0.0, layernorm_epsilon: 1.0e-06,
  add_bias_linear: false, gated_linear_unit: true, activation_func: silu, normalization: RMSNorm,
  share_embeddings_and_output_weights: false, seq_length: 4096}
baichuan.Baichuan2Config7B: {parent: baichuan.Baichuan2Config, num_layers: 32, hidden_size: 4096,
  num_attention_heads: 32, num_query_groups: 32, ffn_hidden_size: 11008, position_embedding_type: rope}
deepseek.DeepSeekConfig: {parent: base.GPTConfig, num_attention_heads: 128, kv_channels: 128, attention_dropout: 0.0,
  layernorm_epsilon: 1.0e-06, add_bias_linear: false, gated_linear_unit: true, activation_func: silu,
  normalization: RMSNorm, qk_layernorm: true, multi_latent_attention: true, bias_activation_fusion: true,
  moe_router_pre_softmax: true, share_embeddings_and_output_weights: false, make_vocab_size_divisible_by: 3200,
  position_embedding_type: rope, seq_length: 4096, q_lora_rank: 1536, kv_lora_rank: 512, qk_head_dim: 128,
  qk_pos_emb_head_dim: 64, v_head_dim: 128, rope_type: yarn, rotary_scaling_factor: 40,
  original_max_position_embeddings: 4096, beta_fast: 32, beta_slow: 1, mscale: 1.0, mscale_all_dim: 1.0,
  max_position_embeddings: 4096}
deepseek.DeepSeekV2Config: {parent: deepseek.DeepSeekConfig, num_layers: 60, hidden_size: 5120, ffn_hidden_size: 12288,
  num_moe_experts: 160, moe_shared_expert_intermediate_size: 3072, moe_ffn_hidden_size: 1536, moe_router_topk: 6,
  moe_router_num_groups: 8, moe_router_group_topk: 3, moe_router_topk_scaling_factor: 16.0, mscale: 0.707,
  mscale_all_dim: 0.707, dense_layers: 1}
deepseek.DeepSeekV2LiteConfig: {parent: deepseek.DeepSeekV2Config, num_layers: 27, hidden_size: 2048,
  num_attention_heads: 16, ffn_hidden_size: 10944, kv_channels: 16, num_moe_experts: 64,
  moe_shared_expert_intermediate_size: 2816, moe_ffn_hidden_size: 1408, moe_router_num_groups: 1,
  moe_router_group_topk: 1, moe_router_topk_scaling_factor: 1.0, q_lora_rank: null, dense_layers: 1}
deepseek.DeepSeekV3Config: {parent: deepseek.DeepSeekConfig, num_layers: 61, hidden_size: 7168, ffn_hidden_size: 18432,
  num_moe_experts: 256, moe_shared_expert_intermediate_size: 2048, moe_ffn_hidden_size: 2048, moe_router_topk: 8,
  moe_router_num_groups: 8, moe_router_group_topk: 4, moe_router_topk_scaling_factor: 2.5,
  moe_router_score_function: sigmoid, moe_router_enable_expert_bias: true, make_vocab_size_divisible_by: 1280,
  dense_layers: 3}
"""


def of(config_class: str) -> Fields | None:
    """By a name such as `llama.LlamaConfig`. None for a class that is not in the table."""
    if (own := _classes().get(config_class)) is None:
        return None
    fields = (of(own.get("parent", "")) or {}) | own
    fields.pop("parent", None)
    if dense := fields.pop("dense_layers", None):
        fields["moe_layer_freq"] = [int(layer >= dense) for layer in range(fields["num_layers"])]
    return fields


@cache
def _classes() -> dict[str, Fields]:
    return dict(yaml.safe_load(TABLE))
