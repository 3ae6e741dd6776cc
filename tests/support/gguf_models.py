"""Tiny models of the families that GGUF is written for, and a GGUF file as the `gguf` package reads it."""

import copy
import functools
import shutil
import tempfile
from pathlib import Path

import gguf
import torch
import transformers

from ckptflow.families.common.registry import family
from support.llama_formats import SCALED, unpack
from support.models import edit_json

CONVERTED = ["llama", "qwen3_moe", "gemma3_text"]  # in fixtures/gguf.tar.xz
SIZES = {"vocab_size": 448, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
GROUPED = {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "llama": {"rope_parameters": SCALED | {"rope_theta": 500000.0}},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, **EXPERTS},
    "gemma3_text": {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 4},
    "phi3": {"partial_rotary_factor": 0.75},
    "deepseek_v3": {"num_key_value_heads": 4, **GROUPED, **LATENT, **EXPERTS},
    "kimi_k2": {"num_key_value_heads": 4, **GROUPED, **LATENT, **EXPERTS, "n_group": 1},
    "glm4_moe_lite": {"num_key_value_heads": 4, "n_routed_experts": 8, "rms_norm_eps": 1e-6, **LATENT, **EXPERTS},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}


@functools.cache
def _unpacked():
    folder = tempfile.TemporaryDirectory()
    unpack("gguf", folder.name)
    return folder


def case(name):
    """Shared between tests, so change only a copy."""
    return Path(_unpacked().name, name)


@torch.no_grad()
def make(model_type, folder, **changes):
    """In bfloat16, with a fixture's tokenizer."""
    torch.manual_seed(11)
    fields = copy.deepcopy(SIZES | FAMILIES[model_type] | changes)
    config = transformers.AutoConfig.for_model(family(model_type).runs_as or model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for value in model.state_dict().values():
        value.add_(torch.randn_like(value), alpha=0.1)
    model.bfloat16().save_pretrained(folder)
    edit_json(folder / "config.json", model_type=model_type)
    twin = "qwen3_moe" if model_type.startswith(("qwen", "deepseek", "kimi", "glm", "gpt_oss")) else "llama"
    others = shutil.ignore_patterns("config.json", "generation_config.json", "*.safetensors")
    shutil.copytree(
        case(model_type if model_type in CONVERTED else twin) / "hf", folder, ignore=others, dirs_exist_ok=True
    )
    return folder


def contents(path):
    """Each key's types and value, and each tensor's type, shape and bytes."""
    reader = gguf.GGUFReader(path if path.is_file() else path / "model.gguf")
    keys = {name: (own.types, own.contents()) for name, own in reader.fields.items() if not name.startswith("GGUF.")}
    return keys, {own.name: (own.tensor_type.name, own.shape.tolist(), own.data.tobytes()) for own in reader.tensors}


def values(path):
    return {name: value for name, (_, value) in contents(path)[0].items()}
