"""Models and samples for the `meta` and `mindspore` formats."""

import shutil
import tarfile
from pathlib import Path

import torch
import transformers

from ckptflow.tests.support.models import make_llama, save_random

# Both formats need heads that fill hidden_size, and Meta's needs a vocabulary that the ranks divide.
PLAIN = {"hidden_size": 48, "num_key_value_heads": 4, "vocab_size": 100}
SCALED = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SMALL = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 56, "vocab_size": 100}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96}


def plain_llama(folder, dtype=torch.float32, **fields):
    return make_llama(folder, dtype, **PLAIN | fields)


def other_family(folder, model_type, **fields):
    tokens = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    return save_random(transformers.AutoConfig.for_model(model_type, **SMALL | tokens | fields), folder)


def unpack(name, folder):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "source"))
