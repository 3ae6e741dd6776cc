"""--validate logits and native with transformers: clean jobs pass, and what cannot run is refused up front."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from ckptflow import BadInputError
from ckptflow.checks.bytes.comparison import Comparer
from ckptflow.checks.logits import forward, weights
from ckptflow.checks.native import runner
from ckptflow.pipeline.plan import transforms
from ckptflow.pipeline.plan.source import open_source
from ckptflow.storage import Storage
from support.jobs import made, refuses, run
from support.models import SIZES, edit_json, edit_weights, load_strictly, read_json, save_random
from support.mutations import HF_MUTATIONS, NORM, fails, skip_bytes, tamper

SMALL = SIZES | {"pad_token_id": 0}
MODELS = {
    "llama-tied": lambda: transformers.LlamaConfig(**SMALL, tie_word_embeddings=True),
    "mixtral": lambda: transformers.MixtralConfig(**SMALL, num_local_experts=3),
    "gemma2": lambda: transformers.Gemma2Config(**SMALL, sliding_window=4),
    "gpt2": lambda: transformers.GPT2Config(n_layer=4, n_embd=24, n_head=2, vocab_size=101, n_positions=20),
    "mamba": lambda: transformers.MambaConfig(num_hidden_layers=4, hidden_size=16, vocab_size=101),
    "t5": lambda: transformers.T5Config(num_layers=4, d_model=16, d_kv=4, d_ff=24, num_heads=2, vocab_size=101),
    "bert": lambda: transformers.BertConfig(num_hidden_layers=4, hidden_size=24, intermediate_size=8, vocab_size=101),
}
CLASSES = {"t5": transformers.AutoModelForSeq2SeqLM, "bert": transformers.AutoModelForMaskedLM}
OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def make(name, folder, **options):
    return save_random(
        MODELS[name](), folder, model_class=CLASSES.get(name, transformers.AutoModelForCausalLM), **options
    )


def passed(report):
    return [check.name for check in report.checks]


def deferred(folder, scratch, advance=lambda _size: None):
    storage = Storage(scratch)
    supply = weights.Weights(weights.Downloads(Comparer(storage.read_into, 1 << 20, advance)))
    return forward.Runnable(
        open_source(storage, str(folder), None).checkpoint, supply, forward.Setting(storage, scratch, False)
    )


@pytest.mark.parametrize("name", MODELS)
def test_deferred_weights_compute_what_loaded_ones_do(tmp_path, name, monkeypatch):
    monkeypatch.setattr("ckptflow.checks.logits.deferred.BLOCK_BYTES", 1000)
    model = deferred(source := make(name, tmp_path / name, dtype=torch.bfloat16), tmp_path)
    loaded = load_strictly(source, CLASSES.get(name, transformers.AutoModelForCausalLM))
    loaded.set_attn_implementation("eager")
    with torch.no_grad():
        expected = loaded(**dict.fromkeys(model.inputs, torch.tensor(model.tokens()))).logits
    np.testing.assert_allclose(model.run(model.tokens())["logits"], expected, atol=1e-4)


def test_no_read_is_larger_than_a_block_or_an_expert(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptflow.checks.logits.deferred.BLOCK_BYTES", 10_000)
    sizes = []
    source = save_random(
        transformers.MixtralConfig(**SMALL | {"vocab_size": 5000}, num_local_experts=64), tmp_path / "moe"
    )
    model = deferred(source, tmp_path, sizes.append)
    assert sizes == []
    model.run([[5]])
    assert max(sizes) <= 10_000
    assert sum(sizes) < (source / "model.safetensors").stat().st_size / 4  # 2 of 64 experts, and one embedding row


@pytest.mark.parametrize("name", MODELS)
def test_a_cut_and_cast_model_passes(tmp_path, out, name):
    report = run(make(name, tmp_path / name), out, layers=2, dtype="bf16", validate="logits").report
    assert passed(report) == ["structure", "bytes", "logits", "cut"]
    assert len(report.layers) == (5 if name == "t5" else 3)
    assert all(layer.error == 0 < layer.rounding < 0.5 for layer in report.layers)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "fp16"},
        {"layers": "1,3"},
        {"to": "hf-bin"},
        {"to": "megatron-ranks", "tp": 2, "pp": 2, "dtype": "bf16"},
        {"fill": "random", "layers": 1},
        {"fill": "constant"},
    ],
    ids=str,
)
def test_clean_jobs_pass(llama, out, options):
    report = run(llama, out, validate="logits", **options).report
    assert "logits" in passed(report)
    assert (report.device == "CPU") == (not torch.cuda.is_available())
    assert any("does not confirm its megatron-ranks layout" in text for text in report.not_checked) == ("tp" in options)
    assert read_json(out / "ckptflow.json")["report"]["layers"][-1]["name"] == "logits"


def test_a_higher_level_checks_a_published_output_once(llama, out):
    made(llama, out, to="megatron")
    first, second = (run(llama, out, to="megatron", validate="logits") for _ in range(2))
    assert (first.up_to_date, first.report.level, second.report.checks) == (True, "logits", first.report.checks)


def test_nan_weights_leave_the_comparison_sharp(llama, out, monkeypatch):
    edit_weights(llama, {"model.layers.0.input_layernorm.weight": torch.tensor([torch.nan, torch.inf, *[1.0] * 38])})
    report = run(llama, llama.with_name("clean"), validate="logits", dtype="bf16", allow="non-finite").report
    assert ("logits" in passed(report), "model.layers.0.input_layernorm.weight" in report.warnings[0]) == (True, True)
    skip_bytes(monkeypatch)
    tamper(monkeypatch, HF_MUTATIONS["kv"].plant)
    fails("first at layer 2", llama, out, validate="logits", allow="non-finite")


def test_a_source_that_overflows_is_not_called_checked(llama, out):
    edit_weights(llama, {NORM: torch.full((40,), 3e38)})
    with pytest.raises(BadInputError, match=r"computes NaN from layer 2"):
        run(llama, out, validate="logits")
    assert not out.exists()


@pytest.mark.parametrize("fault", ["other layers", "config"])
def test_a_wrong_cut_is_noticed(tmp_path, out, monkeypatch, fault):
    def keep(checkpoint, selection, *rest, original=transforms.keep_layers):
        if fault == "other layers":
            return original(checkpoint, "0,2", *rest)
        cut = original(checkpoint, selection, *rest)
        return replace(cut, config=cut.config | {"layer_types": ["sliding_attention"] * 2})

    monkeypatch.setattr(transforms, "keep_layers", keep)
    source = make("gemma2" if fault == "config" else "llama-tied", tmp_path / "source")
    fails("The cut is wrong.* first at layer 1", source, out, layers=2, validate="logits")


def test_a_cut_that_cannot_be_compared_is_said_to_be_unchecked(tmp_path, out):
    config = transformers.XLMConfig(n_layers=4, emb_dim=16, n_heads=2, vocab_size=101)  # four lists of modules
    report = run(save_random(config, tmp_path / "xlm"), out, layers="1,3", validate="logits").report
    assert (passed(report)[-1], any("The cut was not" in text for text in report.not_checked)) == ("logits", True)


def test_what_cannot_run_is_refused_before_converting(tmp_path, llama, out):
    sizes = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 8, "image_size": 16}
    vision = save_random(transformers.ViTConfig(**sizes), tmp_path / "vit", model_class=transformers.AutoModel)
    refuses("takes pixel_values", vision, out, validate="logits")
    edit_weights(mamba := make("mamba", tmp_path / "mamba"), {"backbone.norm_f.weight": None})
    refuses("norm_f.weight missing", mamba, out, validate="native", dry_run=True)
    edit_json(llama / "config.json", quantization_config={"quant_method": "gptq"})
    edit_weights(llama, {"model.layers.0.mlp.up_proj.qweight": torch.ones(2, 2, dtype=torch.int32)})
    refuses("quantised", llama, out, validate="logits")
    edit_json(llama / "config.json", ["quantization_config"], model_type="unheard_of")
    refuses("unheard_of", llama, out, validate="logits")


def test_remote_code_runs_only_when_trusted(tmp_path, llama, out, monkeypatch):
    (llama / "own.py").write_text(OWN_CODE.format(marker=str(marker := tmp_path / "ran")))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(llama / "config.json", auto_map=auto_map)
    assert "logits" in passed(run(llama, tmp_path / "stock", validate="logits").report)
    edit_json(llama / "config.json", model_type="own", architectures=["OwnModel"])
    refuses("--trust-remote-code", llama, out, validate="logits")
    assert not marker.exists()
    monkeypatch.setenv("CKPTFLOW_TRUST_REMOTE_CODE", "1")
    assert "logits" in passed(run(llama, out, validate="logits").report)
    assert marker.exists()


def test_native_loads_an_output_on_s3_in_a_python_without_ckptflow(llama, tmp_path, s3, monkeypatch):
    python = tmp_path / "python"
    guard = "import runpy, sys; sys.modules['ckptflow'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    python.write_text(f'#!/bin/sh\necho >> "{tmp_path}/calls"\nexec "{sys.executable}" -c "{guard}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("CKPTFLOW_NATIVE_PYTHON", str(python))
    edit_weights(llama, {NORM: torch.tensor([torch.nan, *[1.0] * 39])})
    options = {"layers": 3, "dtype": "bf16", "max_shard_size": "20KB", "allow": "non-finite"}
    report = run(llama, s3.url("out"), validate="native", **options).report
    assert (passed(report)[-1], report.not_checked, (tmp_path / "calls").exists()) == ("native", [], True)
    assert [layer.native < 1e-5 for layer in report.layers] == [True] * 4
    assert list((tmp_path / "cache").glob("validate-*")) == []


def test_a_machine_that_cannot_run_native_is_refused_before_converting(llama, tmp_path, out, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_NATIVE_PYTHON", str(python := tmp_path / "python"))
    refuses("--native-python .* is no program", llama, out, validate="native")
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    python.chmod(0o755)
    refuses("cannot run Megatron-Core .* No module named", llama, out, validate="native", to="megatron")
    monkeypatch.setattr(runner, "machine_memory", lambda: 100_000)
    refuses("whole model in float32", llama, out, validate="native")
