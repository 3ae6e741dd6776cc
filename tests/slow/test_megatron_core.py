"""Real Megatron-Core loads what is written, and computes what transformers computes from the source."""

import pytest
import torch
from safetensors.torch import load_file

from ckptflow.models import Rule
from support.jobs import made
from support.models import logits, make_llama
from support.oracles import largest_difference, oracle_logits

pytestmark = pytest.mark.frameworks

LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
MODELS = {
    "untied": {},
    "tied-bf16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "biased-fp16": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16, "num_key_value_heads": 8},
    "linear-rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3-rope": {
        "rope_scaling": {"rope_type": "llama3", **LLAMA3},
        "rope_theta": 5e5,
        "max_position_embeddings": 131072,
    },
}


def megatron_logits(checkpoint, source, *options):
    return oracle_logits("megatron", checkpoint, "--config", source / "config.json", *options)


@pytest.mark.parametrize(
    "case",
    [
        "llama-dist-tp2",
        "llama-dist-per-layer",
        "llama-tied-dist-tp2-pp2",
        "llama-ranks-tp2-pp2",
        "llama-tied-ranks-tp2-pp2",
    ],
)
def test_fixtures_give_their_logits_from_our_rank_files(fixtures, out, case):
    twin = fixtures / case / "hf"
    made(fixtures / case / "checkpoint", out, to="megatron-ranks", tp=2, pp=2, config=twin / "config.json")
    saved = load_file(fixtures / case / "logits.safetensors")["logits"]
    assert largest_difference(megatron_logits(out, twin), saved) < 1e-5


@pytest.mark.parametrize(
    ("model", "tp", "pp"),
    [
        ("untied", 1, 1),
        ("untied", 4, 1),
        ("tied-bf16", 2, 2),
        ("tied-bf16", 1, 4),
        ("biased-fp16", 2, 2),
        ("linear-rope", 2, 1),
    ],
)
def test_rank_files(tmp_path, out, model, tp, pp):
    source = make_llama(tmp_path / "source", **MODELS[model])
    made(source, out, to="megatron-ranks", tp=tp, pp=pp)
    assert largest_difference(megatron_logits(out, source), logits(source)) < 1e-4


@pytest.mark.parametrize(
    ("model", "written", "loaded"),
    [
        ("untied", {}, (2, 2)),
        ("untied", {"tp": 4, "pp": 2, "first_stage_layers": 1}, (1, 1)),
        ("tied-bf16", {"tp": 2, "pp": 2}, (2, 2)),
        ("biased-fp16", {"tp": 2}, (4, 1)),
        ("llama3-rope", {"pp": 4}, (1, 1)),
    ],
    ids=str,
)
def test_torch_dist_loads_at_any_layout(tmp_path, out, model, written, loaded):
    source = make_llama(tmp_path / "source", **MODELS[model])
    made(source, out, to="megatron", **written)
    ours = megatron_logits(out, source, "--tp", loaded[0], "--pp", loaded[1], "--extra-state", "engine")
    assert largest_difference(ours, logits(source)) < 1e-4


def test_the_oracle_sees_a_mistake_that_a_round_trip_cannot(llama, out, monkeypatch):
    monkeypatch.setattr("ckptflow.formats.megatron.names.Rule", lambda name, modules, groups=1: Rule(name, modules))
    made(llama, out, to="megatron")  # Q, K and V are not interleaved, in either direction, so validation passes
    assert largest_difference(megatron_logits(out, llama), logits(llama)) > 0.1
