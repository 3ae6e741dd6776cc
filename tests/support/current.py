"""The cases of fixtures/current*.tar.xz: current models, as transformers and Megatron-Bridge saved them."""

import functools
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from support.llama_formats import unpack
from support.models import IDS, load_strictly, read_json

TEXT_CASES = ["llama", "qwen3_moe", "gpt_oss", "nemotron_h", "gemma4", "gemma4_moe", "qwen3_5_text"]

TOWER_CASES = ["qwen3_5_moe", "gemma4_vl", "gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"]

CASES = TEXT_CASES + TOWER_CASES
TEXT_PARTS = {"qwen3_5_moe_text"}  # families that are tested as the language model of another


@functools.cache
def _unpacked():
    folder = tempfile.TemporaryDirectory()
    for archive in (Path(__file__).parents[1] / "fixtures").glob("current*.tar.xz"):
        unpack(archive.name.removesuffix(".tar.xz"), folder.name)
    return folder


def case(name):
    """Shared between tests, so change only a copy."""
    return Path(_unpacked().name, name)


def model_type(name):
    return read_json(case(name) / "hf" / "config.json")["model_type"]


def experts(name):
    """The EP to write a case at."""
    config = read_json(case(name) / "hf" / "config.json")
    text = config.get("text_config", config)
    return 2 if any(text.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")) else 1


def right_logits(name):
    return load_file(case(name) / "logits.safetensors")["logits"]


@torch.no_grad()
def logits(folder):
    model = load_strictly(folder, getattr(transformers, read_json(folder / "config.json")["architectures"][0]))
    model.set_experts_implementation("eager")  # the others need aligned sizes
    return model(input_ids=torch.tensor([IDS])).logits[0]
