"""Real NeMo 1.23 restores our archives, strictly and on as many processes as they have ranks, and runs them."""

import os
import random
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import nemo
from support.environment import with_real_hub
from support.jobs import COMMAND, made
from support.nemo import LAYOUTS, assert_same_tensors, edited, saved
from support.oracles import batch_logits, largest_difference, oracle_logits

pytestmark = pytest.mark.conformance

IDS = torch.tensor([[5, 9, 17, 4, 33, 21, 8, 12]])
TOLERANCE = 1e-4


def expected(model):
    return load_file(nemo.fixture(f"logits/{model}.safetensors"))["logits"]


def resharded():
    """Every layout of every model. CI takes one layout of each."""
    chance = random.Random(0)
    for model, layouts in LAYOUTS.items():
        for tp, pp in [chance.choice(layouts[1:])] if os.environ.get("CI") else layouts:
            yield (
                model,
                saved(model, *chance.choice([other for other in layouts if other != (tp, pp)])),
                {"tp": tp, "pp": pp},
            )


def unusual(folder):
    """Layouts and sources that NeMo did not save for us."""
    yield "t5_gated", saved("t5_gated"), {"pp": 3, "pp_split_rank": 2}
    yield "llama", saved("llama_zarr", 2, 2), {"tp": 1, "pp": 2}
    yield "nmt", nemo.fixture("lightning/nmt_tp2_pp1"), {"tp": 1, "vocab_multiple": 3}
    yield "retro", nemo.fixture("lightning/retro_tp1_pp1"), {"tp": 2, "vocab_multiple": 1}
    yield "bart", nemo.fixture("lightning/bart_tp2_pp1"), {"tp": 1, "vocab_multiple": 1}
    yield "t5", saved("t5"), {"vocab_multiple": 1}
    yield "bert", edited(saved("bert", 2, 1), folder / "uncounted.nemo", uncountable), {"tp": 1}
    for model in ("gpt", "llama", "t5_v11", "bert"):
        yield model, nemo.fixture(f"hf/{model}"), {"to": "nemo", "tp": 2}


def uncountable(fields):
    fields["tokenizer"]["library"] = "huggingface"


def other_families(folder):
    """Tiny models of transformers with more rows than their tokenizer has tokens, and their logits."""
    sizes = {"vocab_size": 131, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    for family, fields in {
        "mistral": rope | {"sliding_window": None, "head_dim": 6},
        "nemotron": {},
        "phi3": {},
    }.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **sizes, **fields)
        )
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.1)
            model.save_pretrained(folder / family)
            yield folder / family, model.eval()(IDS).logits[0]


def test_nemo_restores_every_type_and_gives_its_logits(tmp_path):
    jobs = [(source, options, expected(model)) for model, source, options in [*resharded(), *unusual(tmp_path)]]
    options = {"to": "nemo", "tp": 2, "tokenizer": nemo.fixture("hf/llama")}
    jobs += [(source, options, logits) for source, logits in other_families(tmp_path)]
    archives = {at: [made(source, tmp_path / f"{at}.nemo", **options)] for at, (source, options, _) in enumerate(jobs)}
    found = batch_logits("nemo", archives)
    differences = {
        f"{source.name} {options}": largest_difference(found[at][:, : logits.shape[1]], logits)
        for at, (source, options, logits) in enumerate(jobs)
    }
    print(len(differences), "archives, largest difference", max(differences.values()))
    assert {job: size for job, size in differences.items() if not size < TOLERANCE} == {}


REFERENCE = """
import sys, torch, transformers, huggingface_hub
from safetensors.torch import save_file
name, saved = sys.argv[1:]
ids, is_t5 = torch.tensor([[5, 9, 17, 4, 33, 21, 8, 12]]), "t5" in name
kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
with torch.no_grad():
    logits = kind.from_pretrained(name, dtype=torch.float32)(ids, **{"decoder_input_ids": ids} if is_t5 else {}).logits
save_file({"logits": logits[0]}, saved)
print(huggingface_hub.hf_hub_download(name, "model.safetensors"))
"""


@pytest.mark.parametrize(("name", "tp"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 3), ("google/flan-t5-small", 2)])
def test_a_real_model_goes_from_the_hub_to_nemo_and_back(name, tp, tmp_path):
    def call(*line):
        done = subprocess.run(
            [*map(str, line)], env=with_real_hub(tmp_path), capture_output=True, text=True, timeout=1200
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    original = call(COMMAND[0], "-c", REFERENCE, name, tmp_path / "logits").splitlines()[-1]
    call(*COMMAND, "convert", name, tmp_path / "x.nemo", "--to", "nemo", "--tp", tp, "--direct")
    found, logits = oracle_logits("nemo", tmp_path / "x.nemo"), load_file(tmp_path / "logits")["logits"]
    assert logits.shape[1] - 128 < found.shape[1]  # NeMo gives no logits for rows that no token has
    print(name, "largest difference", difference := largest_difference(found, logits[:, : found.shape[1]]))
    assert difference < 1e-3
    call(*COMMAND, "convert", tmp_path / "x.nemo", tmp_path / "back", "--to", "hf", "--direct")
    assert_same_tensors(load_file(tmp_path / "back" / "model.safetensors"), load_file(original))
