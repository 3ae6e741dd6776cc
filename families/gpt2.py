"""GPT-2: learned positions, biases throughout, and matrices that are stored [in, out]."""

from dataclasses import replace
from typing import ClassVar

from ..model import Model
from ..model.blocks.mlp import TANH_GELU
from ..model.rules import TRANSPOSED, fused, modules, under
from ..model.structure import TEXT
from ..model.typed import Number, Size
from .common.decoder import (
    dense,
)
from .common.family import Family
from .common.frameworks import Megatron, Nemo2
from .common.settings import DecoderSettings, key

NEMO2_DEFAULTS = """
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
"""
TANH_GELUS = (TANH_GELU, "gelu_new", "gelu_fast")


class GPT2Config(DecoderSettings):
    num_hidden_layers: Size = key(12, "n_layer", "num_hidden_layers")
    hidden_size: Size = key(768, "n_embd", "hidden_size")
    intermediate_size: Size | None = key(None, "n_inner")
    num_attention_heads: Size = key(12, "n_head", "num_attention_heads")
    vocab_size: Size = 50257
    max_position_embeddings: Size = key(1024, "n_positions", "max_position_embeddings")
    rms_norm_eps: Number = key(1e-5, "layer_norm_epsilon")
    tie_word_embeddings: bool = True
    attention_dropout: Number = key(0.1, "attn_pdrop")
    hidden_act: str = key("gelu_new", "activation_function")
    normalization: ClassVar = "LayerNorm"
    position_embedding_type: ClassVar = "learned_absolute"
    gated_mlp: ClassVar = False
    attention_bias: ClassVar = True
    mlp_bias: ClassVar = True


def describe(config: GPT2Config) -> Model:
    activation = TANH_GELU if config.hidden_act in TANH_GELUS else "gelu"
    width = config.intermediate_size or 4 * config.hidden_size
    return dense(config.model_copy(update={"hidden_act": activation, "intermediate_size": width}))


MATRICES = [
    fused("attention", "attn.c_attn", "query", "key", "value"),
    *modules("attention", output="attn.c_proj"),
    *modules("mlp", up="mlp.c_fc", down="mlp.c_proj"),
]
IN_LAYER = [
    *(replace(rule, steps=(TRANSPOSED,)) for rule in MATRICES),
    *modules("attention", norm="ln_1"),
    *modules("mlp", norm="ln_2"),
]
FAMILY = Family(
    "gpt2",
    "GPT-2",
    ("GPT2LMHeadModel",),
    GPT2Config,
    describe,
    {
        TEXT: [
            *modules("embedding", "transformer.", tokens="wte", positions="wpe"),
            *under("transformer.h.{layer}.", IN_LAYER),
            *modules("head", norm="transformer.ln_f", tokens="lm_head"),
        ]
    },
    fixed={"activation_function": (*TANH_GELUS, "gelu"), "scale_attn_weights": (True,)}
    | {"scale_attn_by_inverse_layer_idx": (False,), "add_cross_attention": (False,)},
    constants={},
    rope_kinds=(),
    megatron=Megatron(nemo2=Nemo2("base", "GPTModel", "GPTConfig", NEMO2_DEFAULTS)),
    float32="",
    plainness=7,
)
