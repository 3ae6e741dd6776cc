"""--lora with the other options, from each kind of place, and its refusals."""

import shutil

import pytest
import torch
import transformers

from ckptflow import BadInputError, CheckFailedError, Recipe
from ckptflow.pipeline.job import Job, find_cache_dir
from ckptflow.pipeline.plan import planning
from ckptflow.pipeline.record import Record
from ckptflow.pipeline.run import sharing
from ckptflow.pipeline.run.survey import survey
from ckptflow.tensors.operations import low_rank, scaled
from support import families
from support.adapters import WEIGHTS, edit_adapter, train
from support.environment import ROOT
from support.fp8 import quantise
from support.jobs import After, interrupt, made, refuses, run, snapshot
from support.llama_formats import plain_llama
from support.models import assert_same_weights, edit_json, make_llama, read_json
from support.tiny import save_tiny

QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    base = plain_llama(tmp_path_factory.mktemp("lora") / "base", torch.bfloat16)
    adapter = train(base, use_dora=True).adapter
    return base, adapter, made(base, base.with_name("twin"), lora=adapter)


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "base")


@pytest.fixture
def adapter(originals, tmp_path):
    return shutil.copytree(originals[1], tmp_path / "adapter")


@pytest.fixture
def twin(originals):
    return originals[2]


def files(folder):
    return {name: content for name, content in snapshot(folder).items() if not name.endswith("ckptflow.json")}


@pytest.mark.parametrize(
    "options",
    [
        {"to": "hf-bin", "layers": "1,3", "memory": "20KB"},
        {"to": "megatron", "unit_size": 20_000},
        {"to": "megatron-ranks", "tp": 4, "pp": 2, "memory": "100KB"},
        {"to": "bridge"},
        {"to": "nemo2"},
        {"to": "nemo", "tp": 2},
        {"to": "meta", "tp": 2},
        {"to": "mindspore", "layers": 2},
    ],
    ids=lambda options: options["to"],
)
def test_no_format_layout_or_budget_changes_a_bit(base, adapter, twin, tmp_path, options):
    ours = made(base, tmp_path / "ours" / "out", lora=adapter, **options)
    assert files(ours.parent) == files(made(twin, tmp_path / "theirs" / "out", **options).parent)


@pytest.mark.parametrize("kind", ["megatron-ranks", "nemo", "meta", "mindspore"])
def test_a_source_in_another_format(base, adapter, twin, tmp_path, kind):
    source = made(base, tmp_path / "source", to=kind) if kind.startswith("me") else None
    source = source or made(base, tmp_path / ("source.nemo" if kind == "nemo" else "source.ckpt"), to=kind)
    assert_same_weights(made(source, tmp_path / "direct", lora=adapter, to="hf"), twin)
    same = made(source, tmp_path / f"merged{source.suffix}", lora=adapter, dtype="fp32", layers=3)
    wide = made(base, tmp_path / "wide", lora=adapter, dtype="fp32", layers=3)
    assert_same_weights(made(same, tmp_path / "back", to="hf"), wide)


def test_experts_are_cut_and_spread_after_the_merge(tmp_path, out):
    base = families.make("mixtral", tmp_path / "base").folder
    adapter, options = train(base).adapter, {"to": "megatron-ranks", "experts": 2, "ep": 2, "tp": 2, "layers": "1-2"}
    twin = made(base, tmp_path / "twin", lora=adapter)
    assert files(made(base, out, lora=adapter, **options)) == files(made(twin, tmp_path / "theirs", **options))


def test_a_job_resumes_and_a_changed_adapter_is_another_job(base, adapter, twin, out):
    with pytest.raises(KeyboardInterrupt):
        run(base, out, lora=adapter, unit_size=20_000, progress=After(100_000, interrupt))
    assert run(base, out, lora=adapter, unit_size=20_000).bytes_reused
    assert_same_weights(out, twin)
    assert run(base, out, lora=adapter).up_to_date
    edit_json(adapter / "adapter_config.json", lora_alpha=6)
    refuses("--overwrite", base, out, lora=adapter)
    edit_json(adapter / "adapter_config.json", lora_alpha=5)
    edit_adapter(adapter, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    refuses("--overwrite", base, out, lora=adapter)


def test_an_adapter_in_a_folder_on_the_hub_is_pinned_and_named(hub, base, adapter, twin, tmp_path):
    shutil.copytree(adapter, tmp_path / "repository" / "final")
    commit = hub.publish("org/adapter", tmp_path / "repository")
    refuses("Name one of its folders that has: final", base, tmp_path / "out", lora="org/adapter")
    run(base, "hf://org/merged", lora="hf://org/adapter/final")
    published = hub.files("org/merged")
    assert published["model.safetensors"] == (twin / "model.safetensors").read_bytes()
    assert f"`org/adapter/final` at commit `{commit}`".encode() in published["README.md"]
    assert f"hf://org/adapter@{commit}/final".encode() in published["ckptflow.json"]


def test_a_stored_record_with_an_adapter_opens_whole():
    path = ROOT / "tests" / "fixtures" / "stored" / "ckptflow-v1-lora.json"
    assert Record.load(path).model_dump(mode="json", exclude_unset=True) == read_json(path)


def test_a_helper_reads_the_commit_that_its_job_pinned(hub, base, adapter, out):
    commit, recipe = hub.publish("org/adapter", adapter), Recipe(source=base, destination=out, lora="org/adapter")
    with Job(recipe, find_cache_dir()) as job, Job(recipe, find_cache_dir()) as helper:
        ticket = sharing.ticket_for(job, survey(job, planning.plan_job(job)))
        edit_json(adapter / "adapter_config.json", lora_alpha=6)
        hub.publish("org/adapter", adapter)
        assert sharing.join(helper, ticket).blueprint.draft.adapter.revision == commit


@pytest.mark.s3
def test_a_streamed_adapter_is_downloaded_once(s3, tmp_path, out):
    base = make_llama(tmp_path / "base", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    adapter, options = train(base, r=64).adapter, {"to": "megatron-ranks", "tp": 2, "memory": "1MB"}
    s3.publish("adapter", adapter)
    result = run(base, out, lora=s3.url("adapter"), stream=True, **options)
    assert result.bytes_downloaded < 1.2 * (adapter / WEIGHTS).stat().st_size
    assert files(out) == files(made(base, tmp_path / "local", lora=adapter, **options))
    assert read_json(out / "ckptflow.json")["adapter"]["location"] == s3.url("adapter")


def test_logits_see_a_fault_in_our_arithmetic_which_bytes_cannot(base, adapter, tmp_path, monkeypatch):
    quantise(base)
    options = {"lora": adapter, "dtype": "bf16", "layers": "0,2", "validate": "logits"}
    assert {"logits", "cut"} <= {check.name for check in run(base, tmp_path / "right", **options).report.checks}
    run(base, tmp_path / "fp8", **options | {"lora": None, "to": "megatron"})
    on_grid, widen = low_rank._on_grid, scaled.widen
    faults = [(low_rank, "_on_grid", lambda values, axis, _: on_grid(values, axis, 4))]
    faults += [(scaled, "widen", lambda *arguments: widen(*arguments) * 1.01)]
    for module, name, fault in faults:
        with monkeypatch.context() as patch, pytest.raises(CheckFailedError, match="diverges"):  # noqa: PT012
            patch.setattr(module, name, fault)
            run(base, tmp_path / name, **options)


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"peft_type": "LOHA"}, "peft_type 'LOHA'"),
        ({"peft_type": "PROMPT_TUNING"}, "peft_type 'PROMPT_TUNING'"),
        ({"peft_type": None}, "no peft_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changed base"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"init_lora_weights": "corda"}, "corda"),
        ({"alora_invocation_tokens": [3]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "layer_replication"),
        ({"use_something_new": True}, "sets use_something_new"),
        ({"r": 4}, "call for a rank of 4"),
        ({"r": "3"}, "no valid r"),
        ({"lora_alpha": None}, "no valid lora_alpha"),
        ({"use_rslora": "false"}, "no valid use_rslora"),
        ({"alpha_pattern": {"(": 2}}, "pattern '\\('"),
        ({"use_dora": False}, "config has no use_dora"),
    ],
)
def test_a_config_that_cannot_be_merged_is_refused_by_name(base, adapter, out, fields, match):
    edit_json(adapter / "adapter_config.json", **fields)
    refuses(match, base, out, lora=adapter)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"base_model.model.score.weight": torch.ones(2, 8)}, "score.weight has no place"),
        ({f"{QUERY}.lora_E": torch.ones(3)}, "lora_E has no place"),
        ({f"{QUERY}.lora_B.weight": None}, "no lora_B for model.layers.1.self_attn.q_proj"),
        ({f"{QUERY}.lora_magnitude_vector": None}, "no lora_magnitude_vector"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(3)}, r"has the shape \[3\]"),
        ({f"{QUERY}.lora_A.weight": torch.ones(3, 7)}, "do not fit the source's model.layers.1"),
        ({f"{QUERY}.lora_A.weight": torch.ones(0)}, "is empty"),
        ({f"{QUERY}.lora_A.weight": torch.ones(3, 7, 2, 2)}, "convolution"),
        ({f"{QUERY}.lora_A.weight": torch.ones(3, 7).char()}, "is int8"),
        ({f"{QUERY}.lora_B.bias": torch.ones(3)}, "no bias in the source"),
        ({"base_model.model.model.norm.weight": torch.ones(3)}, r"of shape \[3\], but the source's"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(base, adapter, out, changes, match):
    edit_adapter(adapter, lambda tensors: {name: t for name, t in (tensors | changes).items() if t is not None})
    refuses(match, base, out, lora=adapter)


def test_other_refusals(base, adapter, tmp_path, out):
    refuses("layers.2.* has no place", made(base, tmp_path / "short", layers=2), out, lora=adapter)
    refuses("--fill", base, out, lora=adapter, fill="random")
    refuses("--lora cannot be opened.* does not exist", base, out, lora=tmp_path / "nowhere")
    refuses("no adapter_config.json", base, out, lora=base)
    refuses("lora", base, adapter, lora=adapter, overwrite=True)
    quantise(base)
    refuses("FP8.*--lora needs plain floats", base, out, lora=adapter)
    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    refuses("bitsandbytes", base, out, lora=adapter)


def test_what_cannot_be_told_is_refused(llama, tmp_path, out):
    adapter = train(llama, vocabulary=110).adapter
    edit_adapter(adapter, lambda tensors: {name: t for name, t in tensors.items() if "lm_head" not in name})
    refuses("resizes the vocabulary, but not all", llama, out, lora=adapter)
    refuses(
        "DoRA into the embedding", llama, out, lora=train(llama, target_modules=["embed_tokens"], use_dora=True).adapter
    )

    t5 = save_tiny("t5", tmp_path / "t5", transformers.AutoModelForSeq2SeqLM, {"num_layers": 2})
    adapter = train(t5, auto=transformers.AutoModelForSeq2SeqLM, target_modules=["lm_head"]).adapter
    refuses("lm_head.weight: what else shares", t5, out, lora=adapter)

    for model_type, embedding in (("whisper", "embed_tokens"), ("bert-generation", "word_embeddings")):
        tied = save_tiny(model_type, tmp_path / model_type)
        refuses("what else shares", tied, out, lora=train(tied, target_modules=[embedding]).adapter)

    square = save_tiny("mixtral", tmp_path / "square", fields={"num_hidden_layers": 1, "intermediate_size": 64})
    adapter = train(square, target_modules=[], target_parameters=["experts.down_proj"]).adapter
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    refuses("which way round", square, out, lora=adapter)


def test_a_merge_that_overflows_names_the_weight(llama, out):
    adapter = train(llama, lora_alpha=10**8).adapter
    with pytest.raises(BadInputError, match=r"proj\.weight would hold .* overflow"):
        run(llama, out, lora=adapter, dtype="fp16")
