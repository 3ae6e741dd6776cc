"""--validate native in real Megatron-Core and transformers, and both levels on the real SmolLM2."""

import json

import pytest
import torch

from ckptflow.checks.native.runner import Runner
from ckptflow.model import Rule
from support import demo, families
from support.current import case
from support.environment import with_real_hub
from support.jobs import command, refuses, run
from support.models import make_llama
from support.mutations import HF_MUTATIONS, RANK_MUTATIONS, fails, skip_bytes, tamper
from support.oracles import ORACLES, python_for
from support.sampling import sampled

frameworks = pytest.mark.frameworks
IN_CURRENT_CORE = {
    "llama-3.1": {"to": "megatron-ranks", "tp": 4, "pp": 2},
    "gemma3_text": {"to": "nemo2"},
    "mixtral": {"to": "megatron-ranks", "tp": 2, "ep": 2, "etp": 1},
    "deepseek_v3": {"to": "bridge"},
    "deepseek_v3-plain": {"to": "megatron"},
    "gpt_oss": {"to": "bridge"},
}
IN_BRIDGE = {"nemotron_h": "bridge", "qwen3_5_moe": "bridge", "gemma4": "megatron", "qwen3_vl": "bridge"}
CURRENT = sampled([*IN_CURRENT_CORE, *IN_BRIDGE])  # together, since each case starts a framework of its own


@pytest.fixture
def on_cpu(monkeypatch):
    """Saves the seconds that asking for the framework takes."""
    monkeypatch.setattr(Runner, "choose_device", lambda *_: "cpu")


@pytest.fixture
def qkv_in_three_blocks(monkeypatch):
    """In both directions, so that the output reads back as it should."""
    monkeypatch.setattr(Rule, "_groups", lambda *_: 1)


def assert_native(report, framework="Megatron-Core"):
    assert framework in {check.name: check.detail for check in report.checks}["native"]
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
@pytest.mark.usefixtures("on_cpu")
def test_sinks_yarn_and_experts_with_a_tp_of_their_own(out):
    assert_native(run(case("gpt_oss") / "hf", out, to="megatron-ranks", tp=2, ep=2, validate="native").report)


@pytest.mark.conformance
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", [name for name in CURRENT if name in IN_CURRENT_CORE])
def test_the_current_core(tmp_path, out, monkeypatch, name):
    monkeypatch.setenv("CKPTFLOW_NATIVE_PYTHON", str(python_for("bridge")))
    source = families.make(name, tmp_path / name).folder if name in families.MODELS else case(name) / "hf"
    assert_native(run(source, out, validate="native", **IN_CURRENT_CORE[name]).report, "Megatron-Core 0.21")


@pytest.mark.conformance
@pytest.mark.parametrize("name", [name for name in CURRENT if name in IN_BRIDGE])
def test_an_installed_bridge_builds_what_core_alone_cannot(tmp_path, out, monkeypatch, name):
    """The oracle's stand-ins take the place of the GPU libraries."""
    start = "import sys, runpy, cpu; cpu.OnCpu().__enter__(); runpy.run_path(sys.argv[1], run_name='__main__')"
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{ORACLES}/bridge" exec "{python_for("bridge")}" -c "{start}" "$1"\n')
    python.chmod(0o755)
    monkeypatch.setenv("CKPTFLOW_NATIVE_PYTHON", str(python))
    report = run(case(name) / "hf", out, to=IN_BRIDGE[name], tp=2, validate="native").report
    assert "Megatron-Bridge 0.8" in report.checks[-1].detail


@frameworks
def test_a_model_that_nothing_here_builds_is_refused_before_any_weight_moves(out):
    source = case("nemotron_h") / "hf"
    refuses("cannot run Megatron-Bridge .*No module named", source, out, to="bridge", validate="native")
    refuses("Only Megatron-Bridge builds Nemotron-H", source, out, to="megatron-ranks", validate="native")


@frameworks
@pytest.mark.usefixtures("on_cpu", "qkv_in_three_blocks")
def test_a_qkv_rule_that_is_broken_both_ways_is_caught_by_native_alone(llama, out):
    assert run(llama, llama.with_name("unnoticed"), to="megatron", validate="logits").report.level == "logits"
    fails(r"Megatron-Core.* first at layer 0 \(model.layers.0\)", llama, out, to="megatron", validate="native")


@frameworks
@pytest.mark.usefixtures("on_cpu")
def test_a_trusted_source_is_run_in_megatron_core_too(fixtures, out, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_TRUST_REMOTE_CODE", "1")
    fixture = fixtures / "llama-ranks-tp2-pp2"
    options = {"to": "hf", "config": fixture / "hf" / "config.json", "layers": "0,3", "dtype": "bf16"}
    report = run(fixture / "checkpoint", out, validate="native", **options).report
    assert ([check.name for check in report.checks][-2:], report.not_checked) == (["native", "source"], [])


@frameworks
@pytest.mark.usefixtures("on_cpu", "qkv_in_three_blocks")
def test_a_source_that_is_misread_is_caught_once_it_is_trusted(fixtures, out, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_TRUST_REMOTE_CODE", "1")
    fixture = fixtures / "llama-dist-tp2"
    options = {"to": "hf", "config": fixture / "hf" / "config.json", "validate": "native"}
    fails("source computes something else than what ckptflow read", fixture / "checkpoint", out, **options)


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
