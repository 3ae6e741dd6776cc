"""Real NeMo 1.23 restores our archives, strictly and on as many processes as they have ranks, and runs them."""

import os
import random
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import demo, nemo
from support.environment import with_real_hub
from support.jobs import COMMAND, made
from support.nemo import LAYOUTS, assert_same_tensors, edited, saved
from support.oracles import batch_logits, largest_difference
from support.sampling import if_sampled

pytestmark = [pytest.mark.conformance, if_sampled("nemo")]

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
    sizes = {"vocab_size": 331, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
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


REAL = {demo.PINNED: 3, "google/flan-t5-small": 2}  # with their TP
REFERENCE = """
import sys, torch, transformers, huggingface_hub
from safetensors.torch import save_file
ids, found = torch.tensor([[5, 9, 17, 4, 33, 21, 8, 12]]), {}
for name in sys.argv[2:]:
    repository, _, commit = name.partition("@")
    pin = {"revision": commit or None}
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    inputs = {"decoder_input_ids": ids} if "t5" in name else {}
    with torch.no_grad():
        found[name] = kind.from_pretrained(repository, dtype=torch.float32, **pin)(ids, **inputs).logits[0]
    print(huggingface_hub.hf_hub_download(repository, "model.safetensors", **pin))
save_file(found, sys.argv[1])
"""


def test_real_models_go_from_the_hub_to_nemo_and_back(tmp_path):
    def call(*line):
        env = with_real_hub(tmp_path)
        done = subprocess.run([*map(str, line)], env=env, capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stderr
        return done.stdout

    originals = call(sys.executable, "-c", REFERENCE, tmp_path / "logits", *REAL).splitlines()[-len(REAL) :]
    for (name, tp), original in zip(REAL.items(), originals, strict=True):
        options = ["--to", "nemo", "--tp", tp, "--allow", "tokenizer-mismatch"]  # the oracle is given ids
        call(*COMMAND, "convert", name, tmp_path / f"{tp}.nemo", *options, "--direct")
        back = made(tmp_path / f"{tp}.nemo", tmp_path / f"back-{tp}", to="hf")
        assert_same_tensors(load_file(back / "model.safetensors"), load_file(original))
    found = batch_logits("nemo", {name: [tmp_path / f"{tp}.nemo"] for name, tp in REAL.items()})
    differences = {}
    for name, logits in load_file(tmp_path / "logits").items():
        assert logits.shape[1] - 128 < found[name].shape[1]  # NeMo gives no logits for rows that no token has
        differences[name] = largest_difference(found[name], logits[:, : found[name].shape[1]])
    print("largest differences", differences)
    assert max(differences.values()) < 1e-3
