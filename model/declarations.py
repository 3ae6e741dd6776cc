"""The model families that can move between formats, from the plainest on. docs/architecture.md says how to add one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import BadInputError
from . import config_fields as read
from .architecture import TANH_GELU, Architecture, Config, Facts
from .family import Family

LAYER = "model.layers.{layer}."
TANH_GELUS = (TANH_GELU, "gelu_new", "gelu_fast")
SIZE_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")


def _sizes(*sizes: int, length: int, **others: Any) -> dict[str, Any]:
    """Defaults in the order of SIZE_FIELDS, and then those that most families share."""
    shared = {"num_key_value_heads": None, "head_dim": None, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
    shared |= {"tie_word_embeddings": False, "attention_dropout": 0.0, "max_position_embeddings": length}
    return dict(zip(SIZE_FIELDS, sizes, strict=True)) | shared | others


def _without(mapping: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in names}


def _under(prefix: str, **names: str) -> dict[str, str]:
    return {module: prefix + name for module, name in names.items()}


def _fused(name: str, *modules: str) -> dict[str, str]:
    return dict.fromkeys(modules, name)


def _mlp(kind: str, prefix: str) -> dict[str, str]:
    return {kind + name: f"{prefix}{name}_proj" for name in ("gate", "up", "down")}


def _layer_types(architecture: Architecture) -> Config:
    layers = range(architecture.num_hidden_layers)
    return {"layer_types": [read.SLIDING if layer in architecture.sliding_layers else read.FULL for layer in layers]}


LLAMA = Family(
    "llama",
    "Llama 2, 3, 3.1+; Yi, SmolLM",
    ("LlamaForCausalLM",),
    modules={"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
    | _under(LAYER, attention_norm="input_layernorm", mlp_norm="post_attention_layernorm")
    | _under(LAYER + "self_attn.", query="q_proj", key="k_proj", value="v_proj", attention_output="o_proj")
    | _mlp("", LAYER + "mlp."),
    defaults=_sizes(32, 4096, 11008, 32, 32000, length=2048, attention_bias=False, mlp_bias=False),
    fixed={
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "use_bidirectional_attention": (False,),
        "sliding_window": (),
        "rope_local_base_freq": (),
        "attention_chunk_size": (),
        "per_layer_config": (),
        "quantization_config": (),
        "compression_config": (),
    },
)

MISTRAL = Family(
    "mistral",
    "Mistral",
    ("MistralForCausalLM",),
    modules=LLAMA.modules,
    defaults=_sizes(32, 4096, 14336, 32, 32000, length=131072, num_key_value_heads=8, sliding_window=4096),
    fixed=_without(LLAMA.fixed, "sliding_window"),
)


def _read_qwen_window(config: Config, facts: Facts) -> Facts:
    later = tuple(range(read.size(config, "max_window_layers", 28, least=0), facts["num_hidden_layers"]))
    listed = read.listed_sliding_layers(config)
    layers = later if listed is None else listed
    return {"sliding_layers": layers if read.flag(config, "use_sliding_window", False) else ()}


def _write_qwen_window(architecture: Architecture) -> Config:
    first = min(architecture.sliding_layers, default=architecture.num_hidden_layers)
    return _layer_types(architecture) | {
        "use_sliding_window": bool(architecture.sliding_window),
        "max_window_layers": first,
    }


QWEN2 = Family(
    "qwen2",
    "Qwen2, 2.5",
    ("Qwen2ForCausalLM",),
    modules=LLAMA.modules,
    defaults=_sizes(32, 4096, 22016, 32, 151936, length=32768, num_key_value_heads=32, sliding_window=4096),
    fixed=MISTRAL.fixed,
    traits={"qkv_bias": True},
    read_rest=_read_qwen_window,
    write_rest=_write_qwen_window,
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    title="Qwen3",
    classes=("Qwen3ForCausalLM",),
    modules={**LLAMA.modules, **_under(LAYER + "self_attn.", query_norm="q_norm", key_norm="k_norm")},
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    traits={"qk_norm": True},
)

PHI3 = Family(
    "phi3",
    "Phi-3",
    ("Phi3ForCausalLM",),
    modules={
        **LLAMA.modules,
        **_fused(LAYER + "self_attn.qkv_proj", "query", "key", "value"),
        **_fused(LAYER + "mlp.gate_up_proj", "gate", "up"),
    },
    defaults=_sizes(32, 3072, 8192, 32, 32064, length=4096, rms_norm_eps=1e-5)
    | {"sliding_window": None, "partial_rotary_factor": 1.0},
    fixed=_without(LLAMA.fixed, "sliding_window", "partial_rotary_factor"),
    constants={"hidden_act": "silu", "pad_token_id": None},  # the default may lie beyond the vocabulary
    rope_kinds=(),
    ships_code=True,
)

NEMOTRON = Family(
    "nemotron",
    "Nemotron, Minitron",
    ("NemotronForCausalLM",),
    modules=LLAMA.modules,
    defaults=_sizes(32, 6144, 24576, 48, 256000, length=4096, rms_norm_eps=1e-5)
    | {"partial_rotary_factor": 0.5, "attention_bias": False, "mlp_bias": False},
    fixed=_without(LLAMA.fixed, "partial_rotary_factor") | {"hidden_act": ("relu2",)},
    traits={"normalization": "LayerNorm", "zero_centered_norm": True, "hidden_act": "relu2", "gated_mlp": False},
    keys={"rms_norm_eps": ("norm_eps",)},
    constants={"hidden_act": "relu2"},
)


def _read_gpt2(config: Config, facts: Facts) -> Facts:
    activation = TANH_GELU if facts["hidden_act"] in TANH_GELUS else "gelu"
    return {"intermediate_size": facts["intermediate_size"] or 4 * facts["hidden_size"], "hidden_act": activation}


GPT2 = Family(
    "gpt2",
    "GPT-2",
    ("GPT2LMHeadModel",),
    modules={"head": "lm_head"}
    | _under("transformer.", embedding="wte", position_embedding="wpe", final_norm="ln_f")
    | _fused("transformer.h.{layer}.attn.c_attn", "query", "key", "value")
    | _under("transformer.h.{layer}.", attention_norm="ln_1", attention_output="attn.c_proj", mlp_norm="ln_2")
    | _under("transformer.h.{layer}.mlp.", up="c_fc", down="c_proj"),
    defaults=_without(_sizes(12, 768, 0, 12, 50257, length=1024), "num_key_value_heads", "head_dim", "rope_theta")
    | {"intermediate_size": None, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    | {"attention_dropout": 0.1, "hidden_act": "gelu_new"},
    fixed=_without(LLAMA.fixed, "hidden_act")
    | {"activation_function": (*TANH_GELUS, "gelu"), "scale_attn_weights": (True,)}
    | {"scale_attn_by_inverse_layer_idx": (False,), "add_cross_attention": (False,)},
    traits={"normalization": "LayerNorm", "position_embedding_type": "learned_absolute", "gated_mlp": False}
    | {"qkv_bias": True, "attention_bias": True, "mlp_bias": True},
    keys={
        "num_hidden_layers": ("n_layer", "num_hidden_layers"),
        "hidden_size": ("n_embd", "hidden_size"),
        "intermediate_size": ("n_inner",),
        "num_attention_heads": ("n_head", "num_attention_heads"),
        "max_position_embeddings": ("n_positions", "max_position_embeddings"),
        "rms_norm_eps": ("layer_norm_epsilon",),
        "attention_dropout": ("attn_pdrop",),
        "hidden_act": ("activation_function",),
    },
    constants={},
    rope_kinds=(),
    transposed=("query", "attention_output", "up", "down"),
    read_rest=_read_gpt2,
)

GEMMA = Family(
    "gemma",
    "Gemma",
    ("GemmaForCausalLM",),
    modules=LLAMA.modules,
    defaults=_sizes(28, 3072, 24576, 16, 256000, length=8192, num_key_value_heads=16, head_dim=256)
    | {"tie_word_embeddings": True, "attention_bias": False},
    # The first releases say gelu, which transformers takes for the tanh form.
    fixed={**LLAMA.fixed, "hidden_act": (*TANH_GELUS, "gelu"), "hidden_activation": TANH_GELUS},
    traits={"hidden_act": TANH_GELU, "zero_centered_norm": True, "scaled_embedding": True},
    constants={"hidden_act": TANH_GELU, "hidden_activation": TANH_GELU},
)


def _read_gemma_window(config: Config, facts: Facts) -> Facts:
    period = 2 if config["model_type"] == "gemma2" else read.size(config, "sliding_window_pattern", 6)
    periodic = tuple(layer for layer in range(facts["num_hidden_layers"]) if (layer + 1) % period)
    listed = read.listed_sliding_layers(config)
    return {"sliding_layers": periodic if listed is None else listed}


def _write_gemma_attention(architecture: Architecture) -> Config:
    return _layer_types(architecture) | {
        "query_pre_attn_scalar": round(architecture.query_pre_attn_scalar or architecture.head_dim),
        "sliding_window": architecture.sliding_window or architecture.max_position_embeddings,
    }


GEMMA2 = Family(
    "gemma2",
    "Gemma 2",
    ("Gemma2ForCausalLM",),
    modules={
        **LLAMA.modules,
        **_under(LAYER, attention_output_norm="post_attention_layernorm", mlp_norm="pre_feedforward_layernorm"),
        **_under(LAYER, mlp_output_norm="post_feedforward_layernorm"),
    },
    defaults=_sizes(26, 2304, 9216, 8, 256000, length=8192, num_key_value_heads=4, head_dim=256)
    | {"tie_word_embeddings": True, "attention_bias": False, "sliding_window": 4096, "query_pre_attn_scalar": 256.0}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    fixed=_without(GEMMA.fixed, "sliding_window", "hidden_act"),
    traits={**GEMMA.traits, "post_norms": True},
    constants={"hidden_activation": TANH_GELU},
    read_rest=_read_gemma_window,
    write_rest=_write_gemma_attention,
)

GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    title="Gemma 3 text",
    classes=("Gemma3ForCausalLM",),
    modules={**QWEN3.modules, **GEMMA2.modules},
    defaults=_without(GEMMA2.defaults, "attn_logit_softcapping", "final_logit_softcapping")
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    fixed=_without(GEMMA2.fixed, "rope_local_base_freq")
    | {"attn_logit_softcapping": (), "final_logit_softcapping": ()},
    traits={**GEMMA2.traits, "qk_norm": True},
    rope_kinds=("linear",),
)

MIXTRAL = Family(
    "mixtral",
    "Mixtral",
    ("MixtralForCausalLM",),
    modules={**LLAMA.modules, "router": LAYER + "block_sparse_moe.gate"}
    | _under(LAYER + "block_sparse_moe.experts.{expert}.", expert_gate="w1", expert_up="w3", expert_down="w2"),
    defaults={**MISTRAL.defaults, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    | {"num_experts": 8, "num_experts_per_tok": 2},
    fixed=MISTRAL.fixed,
    keys={"num_experts": ("num_local_experts", "num_experts")},
    read_rest=lambda _config, facts: {"moe_intermediate_size": facts["intermediate_size"]},
    write_rest=lambda architecture: {"intermediate_size": architecture.moe_intermediate_size},
)


def _read_qwen3_moe(config: Config, facts: Facts) -> Facts:
    step, dense = read.size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise BadInputError(f"The config's mlp_only_layers must be a list, not {dense!r:.80}.")
    layers = tuple(layer for layer in facts["moe_layers"] if layer not in dense and (layer + 1) % step == 0)
    return {"moe_layers": layers} | ({} if read.flag(config, "use_sliding_window", False) else {"sliding_layers": ()})


def _write_qwen3_moe(architecture: Architecture) -> Config:
    dense = [layer for layer in range(architecture.num_hidden_layers) if layer not in architecture.moe_layers]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense, "use_sliding_window": bool(architecture.sliding_window)}


QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3-MoE",
    ("Qwen3MoeForCausalLM",),
    modules={**QWEN3.modules, "router": LAYER + "mlp.gate"} | _mlp("expert_", LAYER + "mlp.experts.{expert}."),
    defaults=_sizes(24, 2048, 6144, 32, 151936, length=32768, num_key_value_heads=4, attention_bias=False)
    | {"sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": False},
    fixed=QWEN3.fixed,
    traits=QWEN3.traits,
    keys={"num_experts": ("num_experts", "num_local_experts")},
    read_rest=_read_qwen3_moe,
    write_rest=_write_qwen3_moe,
)


def _read_deepseek(config: Config, facts: Facts) -> Facts:
    return {
        "head_dim": read.size(config, "qk_nope_head_dim", 128) + facts["qk_rope_head_dim"],
        "moe_layers": facts["moe_layers"][read.size(config, "first_k_dense_replace", 3, least=0) :],
        "shared_intermediate_size": read.size(config, "n_shared_experts", 1, least=0) * facts["moe_intermediate_size"],
    }


def _write_deepseek(architecture: Architecture) -> Config:
    return {
        "num_key_value_heads": architecture.num_attention_heads,
        "qk_nope_head_dim": architecture.head_dim - architecture.qk_rope_head_dim,
        "first_k_dense_replace": min(architecture.moe_layers, default=architecture.num_hidden_layers),
        "n_shared_experts": architecture.shared_intermediate_size // architecture.moe_intermediate_size,
    }


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepSeek-V3",
    ("DeepseekV3ForCausalLM",),
    modules={**QWEN3_MOE.modules, "router_bias": LAYER + "mlp.gate.e_score_correction_bias"}
    | _mlp("shared_", LAYER + "mlp.shared_experts.")
    | _under(LAYER + "self_attn.q_", query_down="a_proj", query_down_norm="a_layernorm", query_up="b_proj")
    | _under(LAYER + "self_attn.kv_", key_value_down="a_proj_with_mqa", key_value_down_norm="a_layernorm")
    | {"key_value_up": LAYER + "self_attn.kv_b_proj"},
    defaults=_without(_sizes(61, 7168, 18432, 128, 129280, length=4096), "num_key_value_heads", "head_dim")
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 128, "attention_bias": False}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "norm_topk_prob": True}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    fixed={**LLAMA.fixed, "rope_interleave": (True,), "moe_layer_freq": (1,)}
    | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    traits={"qk_norm": True, "scoring_func": "sigmoid", "router_bias": True},
    keys={"num_experts": ("n_routed_experts", "num_local_experts")},
    constants={
        "hidden_act": "silu",
        "num_nextn_predict_layers": 0,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
    rope_kinds=("yarn",),
    ships_code=True,
    read_rest=_read_deepseek,
    write_rest=_write_deepseek,
)

PLAIN_ROPE = {"rope_theta": (10000,), "rope_scaling": ()}


def _other_chatglm(config: Config) -> str | None:
    if "position_encoding_2d" in config:
        return "position_encoding_2d, as the first ChatGLM has"
    return None if config.get("multi_query_attention") else "no multi_query_attention, and so another order of QKV rows"


CHATGLM2 = Family(
    "chatglm",
    "ChatGLM2",
    ("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    modules=_under("transformer.", embedding="embedding.word_embeddings", head="output_layer")
    | _under("transformer.encoder.", final_norm="final_layernorm", attention_norm="layers.{layer}.input_layernorm")
    | _fused("transformer.encoder.layers.{layer}.self_attention.query_key_value", "query", "key", "value")
    | _fused("transformer.encoder.layers.{layer}.mlp.dense_h_to_4h", "gate", "up")
    | _under("transformer.encoder.layers.{layer}.", attention_output="self_attention.dense", down="mlp.dense_4h_to_h")
    | {"mlp_norm": "transformer.encoder.layers.{layer}.post_attention_layernorm"},
    defaults=_without(_sizes(28, 4096, 13696, 32, 65024, length=2048), "rope_theta", "tie_word_embeddings")
    | {"num_key_value_heads": 1, "head_dim": 128, "rms_norm_eps": 1e-5, "qkv_bias": False},
    fixed=_without(LLAMA.fixed, "partial_rotary_factor", "rope_interleaved")
    | PLAIN_ROPE
    | {"rmsnorm": (True,), "post_layer_norm": (True,), "apply_residual_connection_post_layernorm": (False,)}
    # rope_ratio divides the positions in some releases' code, and multiplies the base in others.
    | {"add_bias_linear": (False,), "rope_ratio": (1,), "quantization_bit": (0,), "pre_seq_len": ()},
    traits={"partial_rotary_factor": 0.5, "rope_interleaved": True},
    keys={
        "num_hidden_layers": ("num_layers",),
        "intermediate_size": ("ffn_hidden_size",),
        "num_key_value_heads": ("multi_query_group_num",),
        "head_dim": ("kv_channels",),
        "vocab_size": ("padded_vocab_size",),
        "max_position_embeddings": ("seq_length",),
        "rms_norm_eps": ("layernorm_epsilon",),
        "qkv_bias": ("add_qkv_bias",),
    },
    constants={"multi_query_attention": True, "rmsnorm": True, "original_rope": True, "tie_word_embeddings": False},
    rope_kinds=(),
    ships_code=True,
    needs_code=True,
    spare_head="lm_head.weight",
    impostor=_other_chatglm,
)


def _other_baichuan(config: Config) -> str | None:
    if "BaiChuanForCausalLM" in (config.get("architectures") or ()):
        return "the architectures of the first Baichuan, whose head is not normalised"
    is_13b = "max_position_embeddings" not in config or config.get("hidden_size") == 5120
    return "the hidden_size or the absent max_position_embeddings of Baichuan 13B, which uses ALiBi" if is_13b else None


BAICHUAN2 = Family(
    "baichuan",
    "Baichuan2 7B",
    ("BaichuanForCausalLM",),
    modules={**LLAMA.modules, **_fused(LAYER + "self_attn.W_pack", "query", "key", "value")},
    defaults=_without(
        _sizes(32, 4096, 11008, 32, 125696, length=4096),
        *("num_key_value_heads", "head_dim", "rope_theta", "attention_dropout", "tie_word_embeddings"),
    ),
    fixed={**LLAMA.fixed, **PLAIN_ROPE, "tie_word_embeddings": (False,)},
    traits={"normalized_head": True},
    constants={"hidden_act": "silu", "tie_word_embeddings": False},
    rope_kinds=(),
    ships_code=True,
    needs_code=True,
    impostor=_other_baichuan,
)

DENSE = (LLAMA, MISTRAL, QWEN2, QWEN3, PHI3, NEMOTRON, GPT2, GEMMA, GEMMA2, GEMMA3)
FAMILIES = {family.model_type: family for family in (*DENSE, MIXTRAL, QWEN3_MOE, DEEPSEEK_V3, CHATGLM2, BAICHUAN2)}
