"""DeepSeek-V3: latent attention, and experts with a routing bias after the first layers."""

from typing import Any

from ..model import Config, Facts, Model
from ..model.blocks.experts import Experts
from ..model.blocks.latent_attention import LatentAttention
from ..model.rules import modules
from ..model.typed import Count, Size
from .common.decoder import expert_layers, in_layers, sparse, write_experts
from .common.family import SILU, Family
from .common.frameworks import BridgeClasses, Fields, Megatron, Nemo2, Symbol, Writing
from .common.llama_cpp import EXPERTS, Gguf
from .common.predictors import after_the_layers, predicting, repeated_ends
from .common.settings import BiasedRouting, RotarySettings, key

NEMO2_DEFAULTS = """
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
LATENT = [
    *modules("attention", "self_attn.q_", query_down="a_proj", query_norm="a_layernorm", query_up="b_proj"),
    *modules("attention", "self_attn.kv_", key_value_down="a_proj_with_mqa", key_value_norm="a_layernorm"),
    *modules("attention", key_value_up="self_attn.kv_b_proj"),
]
ROUTING = SILU | {"moe_layer_freq": (1,), "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
SPEC = Symbol(
    "megatron.bridge.models.deepseek.attention.get_deepseek_decoder_block_spec", {"use_transformer_engine": True}
)


class DeepseekV3Config(RotarySettings, BiasedRouting):
    num_hidden_layers: Size = 61
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_attention_heads: Size = 128
    vocab_size: Size = 129280
    kv_lora_rank: Size = 512
    q_lora_rank: Size | None = 1536
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    attention_bias: bool = False
    first_k_dense_replace: Count = 3
    num_experts: Size = key(256, "n_routed_experts", "num_local_experts")
    n_group: Size = 8
    topk_group: Size = 4
    num_nextn_predict_layers: Count = key(1, "num_nextn_predict_layers", "num_mtp_layers")

    @property
    def head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim


def describe(config: DeepseekV3Config) -> Model:
    attention, experts = LatentAttention.of(config), Experts.of(config)
    model = sparse(config, [attention] * config.num_hidden_layers, experts, expert_layers(config))
    return predicting(model, config.num_nextn_predict_layers, attention, experts)


def write_rest(facts: Facts, **spelling: Any) -> Config:
    heads = {"num_key_value_heads": facts.num_attention_heads}
    return write_experts(facts, **spelling) | heads | {"qk_nope_head_dim": facts.head_dim - facts.qk_rope_head_dim}


def write_fields(writing: Writing) -> Fields:
    """Core's own spec would give queries without a latent state a norm that they do not have."""
    if writing.dialect != "bridge" or writing.facts.q_lora_rank:
        return writing.fields
    return writing.fields | {"transformer_layer_spec": SPEC}


def _beyond_llama_cpp(facts: Facts) -> dict[str, object]:
    """It tells the Lite releases, which have no latent queries, by their sizes."""
    layers = facts.num_hidden_layers
    is_lite = layers in (26, 27) or (layers, facts.vocab_size) == (48, 128256)
    return {
        f"q_lora_rank with just {layers} layers": is_lite and facts.q_lora_rank,
        "dense layers after the first with experts (see mlp_layer_types)": facts.moe_layers
        and len(facts.moe_layers) != layers - facts.moe_layers[0],
        "n_shared_experts = 0": facts.moe_layers and not facts.shared_intermediate_size,
    }


FAMILY = Family(
    "deepseek_v3",
    "DeepSeek-V3",
    ("DeepseekV3ForCausalLM",),
    DeepseekV3Config,
    describe,
    in_layers(*LATENT) | after_the_layers(*LATENT),
    fixed=ROUTING | {"rope_interleave": (True,)},
    constants={"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    write_rest=write_rest,
    rope_kinds=("yarn",),
    repeats=repeated_ends,
    megatron=Megatron(
        BridgeClasses("mla_provider.MLAModelProvider"),
        own_classes="DeepSeek|Moonlight",
        plain_classes="MLAModel|BridgeGPTMLAModel",
        specs=("get_deepseek_decoder_block_spec",),
        nemo2=Nemo2("deepseek", "DeepSeekModel", "DeepSeekV3Config", NEMO2_DEFAULTS),
        write=write_fields,
    ),
    gguf=Gguf(
        "deepseek2",
        holds=f"{EXPERTS}|shared_intermediate_size|scoring_func|router_bias|norm_topk_prob|(n|topk)_group"
        "|routed_scaling_factor|(q|kv)_lora_rank|(qk_rope|v)_head_dim|qk_norm",
        rope_kinds=("yarn",),
        obstacles=_beyond_llama_cpp,
    ),
    float32=r"\.gate\.weight$|e_score_correction_bias",
    plainness=13,
    ships_code=True,
)
