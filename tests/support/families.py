"""An awkward tiny model of every family, and its logits by transformers."""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from support.models import IDS, weights

SIZES = {"num_hidden_layers": 4, "hidden_size": 48, "num_attention_heads": 8, "vocab_size": 101}
SIZES |= {"max_position_embeddings": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
DENSE = SIZES | {"intermediate_size": 56, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 5000.0}
RMS = DENSE | {"rms_norm_eps": 1e-4}
GEMMA = RMS | {"sliding_window": 3, "query_pre_attn_scalar": 12}
EXPERTS = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "mscale": 0.8, "mscale_all_dim": 1.0}
LATENT = SIZES | EXPERTS | {"intermediate_size": 56, "num_key_value_heads": 8, "q_lora_rank": 20, "kv_lora_rank": 14}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10, "n_routed_experts": 8}

# By name: the model_type that transformers builds, and its config. A name without a dash is a family's model_type.
MODELS = {
    "llama": ("llama", RMS),
    "llama-3.1": (
        "llama",
        RMS
        | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}
        | {"max_position_embeddings": 131072, "tie_word_embeddings": True},
    ),
    "llama-biased": (
        "llama",
        RMS | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "mistral": ("mistral", RMS | {"sliding_window": 3}),
    "qwen2": ("qwen2", RMS),
    "qwen2-sliding": ("qwen2", RMS | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "qwen3": ("qwen3", RMS | {"tie_word_embeddings": True}),
    "phi3": ("phi3", RMS | {"sliding_window": 4, "partial_rotary_factor": 0.75}),
    "nemotron": ("nemotron", DENSE | {"norm_eps": 1e-4}),
    "gpt2": ("gpt2", SIZES | {"layer_norm_epsilon": 1e-4}),
    "gemma": ("gemma", RMS),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3_text": (
        "gemma3_text",
        GEMMA
        | {"sliding_window_pattern": 3, "rope_local_base_freq": 50.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "mixtral": ("mixtral", RMS | {"num_local_experts": 4, "intermediate_size": 20}),
    "qwen3_moe": ("qwen3_moe", RMS | EXPERTS | {"num_experts": 4, "norm_topk_prob": True}),
    "qwen3_moe-mixed": ("qwen3_moe", RMS | EXPERTS | {"num_experts": 4, "decoder_sparse_step": 2}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "n_shared_experts": 2}
        | {"rope_scaling": YARN, "max_position_embeddings": 163840},
    ),
    "deepseek_v3-plain": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
    ),
    "chatglm": ("glm", RMS | {"rope_theta": 10000.0}),
    "baichuan": ("llama", RMS | {"rope_theta": 10000.0, "num_key_value_heads": 8, "head_dim": 6}),
}
WITH_EXPERTS = [name for name in MODELS if name.startswith(("mixtral", "qwen3_moe", "deepseek"))]


class Tiny(NamedTuple):
    """`twin` is the folder that transformers loads: the same one, unless the family needs code of its own."""

    folder: object
    twin: object
    logits: torch.Tensor


def family_of(name):
    return name.partition("-")[0]


def allowed_for(name, to):
    """NeMo moves Gemma 2's window, and does not say whether it trained Baichuan2's head."""
    return ["different-arithmetic"] if to == "nemo2" and family_of(name) in ("gemma2", "baichuan") else []


def make(name, folder, dtype=torch.float32, **changes):
    model_type, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(fields | changes)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    is_zero_centred = model_type.startswith(("gemma", "nemotron"))
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            is_gain = ("norm" in key or ".ln_" in key) and key.endswith("weight") and not is_zero_centred
            weight.normal_(float(is_gain), 0.2)
        model.to(dtype)
        twin = folder.with_name(f"{folder.name}-twin") if name in REPACK else folder
        stored_head = model.lm_head.weight.clone()
        if name == "baichuan":
            model.lm_head.weight.copy_(torch.nn.functional.normalize(stored_head))
        model.save_pretrained(twin)
        if name in REPACK:
            tensors, own_config = REPACK[name](weights(twin) | {"lm_head.weight": stored_head}, config)
            folder.mkdir()
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
            (folder / "config.json").write_text(json.dumps(own_config))
            (folder / f"modeling_{name}.py").write_text("raise SystemExit('this code must never run')\n")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            twin, dtype=torch.float32, attn_implementation="eager"
        )
        return Tiny(folder, twin, model(torch.tensor([IDS])).logits[0])


def _join_qkv(tensors, name):
    for key in [key for key in tensors if ".q_proj." in key]:
        parts = [tensors.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[key.replace("self_attn.q_proj", name)] = torch.cat(parts)
    return tensors


def _as_chatglm(tensors, config):
    spellings = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.layers": "transformer.encoder.layers",
        "model.norm": "transformer.encoder.final_layernorm",
        "lm_head": "transformer.output_layer",
        "self_attn.o_proj": "self_attention.dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    renamed = {"transformer.rotary_pos_emb.inv_freq": torch.ones(2)}
    for key, tensor in _join_qkv(tensors, "self_attention.query_key_value").items():
        for theirs, ours in spellings.items():
            key = key.replace(theirs, ours)
        renamed[key] = tensor
    return renamed, {
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "auto_map": dict.fromkeys(
            ("AutoModel", "AutoModelForCausalLM"), "modeling_chatglm.ChatGLMForConditionalGeneration"
        ),
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "apply_query_key_layer_scaling": True,
        "multi_query_attention": True,
        "original_rope": True,
        "rmsnorm": True,
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "multi_query_group_num": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "layernorm_epsilon": config.rms_norm_eps,
        "padded_vocab_size": config.vocab_size,
        "seq_length": config.max_position_embeddings,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }


def _as_baichuan(tensors, config):
    names = [*SIZES, "intermediate_size", "rms_norm_eps", "hidden_act", "tie_word_embeddings"]
    return _join_qkv(tensors, "self_attn.W_pack"), {
        "model_type": "baichuan",
        "architectures": ["BaichuanForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_baichuan.BaichuanForCausalLM"},
        "model_max_length": config.max_position_embeddings,
        "torch_dtype": "float32",
        **{name: getattr(config, name) for name in names},
    }


REPACK = {"chatglm": _as_chatglm, "baichuan": _as_baichuan}


class Shelf(dict):
    """Makes each model once. Tests that change one work on a copy."""

    def __init__(self, folder):
        self.folder = folder

    def __missing__(self, name):
        self[name] = make(name, self.folder / name)
        return self[name]
