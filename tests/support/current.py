"""The cases of fixtures/current*.tar.xz: current models, as transformers and Megatron-Bridge saved them."""

import functools
import re
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from support.llama_formats import unpack
from support.models import IDS, read_json

TEXT_CASES = ["llama", "qwen3_moe", "gpt_oss", "nemotron_h", "gemma4", "gemma4_moe", "qwen3_5_text"]
TEXT_CASES += [
    "deepseek_v3",
    "kimi_k2",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "minimax_m2",
    "olmoe",
    "qwen3_next",
]
# Those of current-text.tar.xz. The last six are other forms of a family.
FURTHER = ["exaone4", "exaone_moe", "ernie4_5_moe", "hy_v3", "sarvam_moe", "sarvam_mla", "beam", "mimo_v2_flash"]
FURTHER += ["falcon_h1", "qwen3_5_moe_text"]
FURTHER += ["falcon_h1_plain", "exaone_moe_plain", "moonlight", "qwen3_next_mtp", "nemotron_h_mtp", "glm_moe_dsa_mtp"]
TEXT_CASES += FURTHER

TOWER_CASES = ["qwen3_5_moe", "gemma4_vl", "gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"]
# Those of current-vision.tar.xz.
FURTHER_TOWERS = ["glm4v_moe", "minimax_m3_vl", "muse_glimmer", "muse_spark", "gemma4_audio", "exaone4_5", "qwen4_exp"]
TOWER_CASES += FURTHER_TOWERS
TEXT_CASES += ["qwen4_exp_text"]
FURTHER += [*FURTHER_TOWERS, "qwen4_exp_text"]

CASES = TEXT_CASES + TOWER_CASES
WITHOUT_STAGES = ("gemma4", "gemma4_vl", "gemma4_audio", "qwen4_exp", "qwen4_exp_text")  # Bridge builds them at PP 1
UNSETTLED = {
    "kimi_k2",
    "glm4_moe_lite",
    "hy_v3",
    "sarvam_mla",
    "moonlight",
}  # another family could have made the same checkpoint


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


def stages(name):
    """The PP to write a case at."""
    return 1 if name in WITHOUT_STAGES else 2


def shorter(name):
    """A --layers that the case allows."""
    config = read_json(case(name) / "hf" / "config.json")
    text = config.get("text_config", config)
    return (text.get("num_hidden_layers") or len(text["layers_block_type"])) // 2


def right_logits(name):
    return load_file(case(name) / "logits.safetensors")["logits"]


def naming(name):
    """The option that Bridge's import of a case needs, to come back as its own family."""
    return {"model_type": model_type(name)} if name in UNSETTLED else {}


def load(folder):
    """Strictly, but for prediction layers, which transformers does not run."""
    stated = read_json(folder / "config.json")
    model_class = getattr(transformers, stated["architectures"][0], transformers.AutoModelForCausalLM)
    config = getattr(model_class, "config_class", transformers.AutoConfig).from_pretrained(folder)
    config.model_type = type(config).model_type  # Kimi K2 has no class of its own
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}  # the others need aligned sizes
    model, report = model_class.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **eager
    )
    predicting = rf"mtp|layers\.{config.get_text_config().num_hidden_layers}\."
    report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not re.search(predicting, name)]
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(folder):
    return load(folder)(input_ids=torch.tensor([IDS]), use_cache=False).logits[0]
