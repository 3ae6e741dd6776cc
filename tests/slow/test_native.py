"""--validate native in real Megatron-Core and transformers, and both levels on the real SmolLM2."""

import json

import pytest
import torch

from ckptflow.checks.native.runner import Runner
from ckptflow.model import Rule
from support import demo, families
from support.environment import with_real_hub
from support.jobs import command, run
from support.models import make_llama
from support.mutations import HF_MUTATIONS, RANK_MUTATIONS, fails, skip_bytes, tamper

frameworks = pytest.mark.frameworks


@pytest.fixture
def on_cpu(monkeypatch):
    """Saves the seconds that asking for the framework takes."""
    monkeypatch.setattr(Runner, "choose_device", lambda *_: "cpu")


@pytest.fixture
def qkv_in_three_blocks(monkeypatch):
    """In both directions, so that the output reads back as it should."""
    for name in ("fuse", "separate"):
        original = getattr(Rule, name)
        monkeypatch.setattr(Rule, name, lambda rule, *rest, call=original: call(Rule(rule.name, rule.modules), *rest))


def assert_native(report):
    assert "Megatron-Core" in {check.name: check.detail for check in report.checks}["native"]
    assert all(layer.native < 1e-4 for layer in report.layers)


@frameworks
def test_a_cut_cast_and_tied_model_on_uneven_stages(tmp_path, out):
    source = make_llama(tmp_path / "source", tie_word_embeddings=True)
    options = {"to": "megatron-ranks", "tp": 2, "pp": 2, "first_stage_layers": 1, "layers": "0,2-3", "dtype": "bf16"}
    assert_native(run(source, out, validate="native", **options).report)


@frameworks
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gemma3_text", {"to": "nemo2"}),
        ("gpt2", {"to": "megatron", "tp": 2}),
        ("mixtral", {"to": "megatron-ranks", "ep": 2}),
        ("deepseek_v3", {"to": "bridge"}),
    ],
)
def test_families_and_formats(tmp_path, out, model, options):
    assert_native(
        run(families.make(model, tmp_path / model, torch.bfloat16).folder, out, validate="native", **options).report
    )


@frameworks
@pytest.mark.usefixtures("on_cpu", "qkv_in_three_blocks")
def test_a_qkv_rule_that_is_broken_both_ways_is_caught_by_native_alone(llama, out):
    assert run(llama, llama.with_name("unnoticed"), to="megatron", validate="logits").report.level == "logits"
    fails(r"Megatron-Core.* first at layer 0 \(model.layers.0\)", llama, out, to="megatron", validate="native")


@frameworks
@pytest.mark.usefixtures("on_cpu")
def test_a_trusted_source_is_run_in_megatron_core_too(fixtures, out, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_TRUST_REMOTE_CODE", "1")
    case = fixtures / "llama-ranks-tp2-pp2"
    options = {"to": "hf", "config": case / "hf" / "config.json", "layers": "0,3", "dtype": "bf16"}
    report = run(case / "checkpoint", out, validate="native", **options).report
    assert ([check.name for check in report.checks][-2:], report.not_checked) == (["native", "source"], [])


@frameworks
@pytest.mark.usefixtures("on_cpu", "qkv_in_three_blocks")
def test_a_source_that_is_misread_is_caught_once_it_is_trusted(fixtures, out, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_TRUST_REMOTE_CODE", "1")
    case = fixtures / "llama-dist-tp2"
    options = {"to": "hf", "config": case / "hf" / "config.json", "validate": "native"}
    fails("source computes something else than what ckptflow read", case / "checkpoint", out, **options)


@frameworks
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("mutation", "options", "cause"),
    [
        (RANK_MUTATIONS["epsilon"], {"to": "megatron-ranks", "tp": 2}, "first at layer 0"),
        (RANK_MUTATIONS["dropped"], {"to": "megatron-ranks", "tp": 2}, "missing.*layers.2.mlp.linear_fc2.weight"),
        (HF_MUTATIONS["dropped"], {}, "missing.*layers.2.self_attn.v_proj.weight"),
    ],
    ids=["epsilon", "dropped", "dropped-hf"],
)
def test_native_judges_the_files_for_itself(llama, out, monkeypatch, mutation, options, cause):
    skip_bytes(monkeypatch)
    monkeypatch.setattr("ckptflow.checks.bytes.structure.read_back", lambda _folder, _target, expected, **_: expected)
    tamper(monkeypatch, mutation.plant)
    fails(cause, llama, out, validate="native", **options)


@pytest.mark.hub
def test_the_whole_real_smollm2(tmp_path, out):
    options = ["--to", "megatron", "--tp", 3, "--dtype", "fp16", "--validate", "native", "--direct", "--json"]
    done = command("convert", demo.PINNED, out, *options, env=with_real_hub(tmp_path))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)["report"]
    assert [check["name"] for check in report["checks"]] == ["structure", "bytes", "logits", "native"]
    assert len(report["layers"]) == 31
