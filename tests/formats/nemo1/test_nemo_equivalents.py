"""Between `.nemo` and the other formats, judged by pairs that NeMo and transformers saved of the same weights."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from ckptflow.formats import SourceOptions
from ckptflow.pipeline.inspecting import difference
from ckptflow.pipeline.job import Progress
from ckptflow.storage import Storage
from support import nemo
from support.environment import STORED
from support.jobs import command, made, refuses, run, snapshot
from support.models import edit_json, weights
from support.nemo import WITH_HUGGING_FACE, assert_same_tensors, assert_same_weights, edited, opened, saved

IDS = torch.tensor([[5, 9, 17, 4, 33, 21, 8, 12]])


def with_config(model, folder, **changed):
    shutil.copytree(nemo.fixture(f"hf/{model}"), folder)
    edit_json(folder / "config.json", **changed)
    return folder


def assert_computes_as_nemo(folder, model):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    loaded, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(info.values())
    with torch.no_grad():
        logits = loaded(IDS, **({"decoder_input_ids": IDS} if name.startswith("T5") else {}))[0][0]
    assert (logits - load_file(nemo.fixture(f"logits/{model}.safetensors"))["logits"]).abs().max() < 1e-4


@pytest.mark.parametrize("model", WITH_HUGGING_FACE)
def test_to_hugging_face(model, out):
    made(saved(model, *nemo.LAYOUTS[model][-1]), out, to="hf")
    assert_same_tensors(weights(out), weights(nemo.fixture(f"hf/{model}")))
    assert_computes_as_nemo(out, model)
    for name, content in snapshot(nemo.fixture(f"hf/{model}")).items():
        assert not name.startswith(("vocab", "merges", "tokenizer", "spiece")) or (out / name).read_bytes() == content
    if model not in ("llama", "t5_v11"):  # these need the sentencepiece library
        assert transformers.AutoTokenizer.from_pretrained(out)("a b").input_ids


def test_a_classic_name_for_a_model_on_megatron_core(out):
    assert_computes_as_nemo(made(saved("gpt_mcore", 2, 2), out, to="hf"), "gpt_mcore")


@pytest.mark.parametrize("model", ["gpt", "llama", "t5_v11", "bert"])
def test_from_hugging_face_and_back(model, tmp_path):
    source = nemo.fixture(f"hf/{model}")
    archive = made(source, tmp_path / "x.nemo", tp=2, vocab_multiple=8)
    assert_same_weights(opened(archive), opened(saved(model, 2, 1)), extra_state=False)
    back = made(made(archive, tmp_path / "y.nemo", tp=4), tmp_path / "back", to="hf")
    assert_same_tensors(weights(back), weights(source))
    found, expected = snapshot(back), snapshot(source)
    assert json.loads(found.pop("config.json")) == json.loads(expected.pop("config.json"))
    found = {name: found[name] for name in expected}  # a bare tokenizer.model is also converted
    assert found | {"model.safetensors": None} == expected | {"model.safetensors": None}


def test_more_rows_than_tokens_survive(tmp_path):
    source = with_config("t5_v11", tmp_path / "t5", vocab_size=333)
    tables = {name: torch.randn(333, 16) for name in ("shared.weight", "lm_head.weight")}
    save_file(weights(source) | tables, source / "model.safetensors")
    archive = made(source, tmp_path / "x.nemo", to="nemo", tp=2)
    assert opened(archive).config["make_vocab_size_divisible_by"] == 167
    assert_same_tensors(
        weights(made(made(archive, tmp_path / "y.nemo", tp=4), tmp_path / "back", to="hf")), weights(source)
    )


def test_the_note_on_the_vocabulary_is_read_as_it_was_first_written(tmp_path, out):
    note = (STORED / "nemo-vocabulary-v1.json").read_text()
    source = edited(saved("gpt"), tmp_path / "x.nemo", lambda fields: fields.update(json.loads(note)))
    assert weights(made(source, out, to="hf"))["transformer.wte.weight"].shape == (70, 16)


@pytest.mark.parametrize("to", ["nemo2", "megatron", "megatron-ranks"])
def test_an_old_llama_goes_to_megatron_and_back(to, tmp_path):
    output = made(saved("llama", 2, 2), tmp_path / to, to=to, tp=2)
    assert_same_tensors(weights(made(output, tmp_path / "hf", to="hf")), weights(nemo.fixture("hf/llama")))
    archive = made(output, tmp_path / "x.nemo", to="nemo", tp=4, vocab_multiple=8)
    assert_same_weights(opened(archive), opened(saved("llama", 4, 1)), extra_state=False)


def test_a_carried_config_that_nemo_contradicts_is_left_out(tmp_path, out):
    archive = made(nemo.fixture("hf/llama"), tmp_path / "x.nemo", to="nemo")
    source = edited(archive, tmp_path / "y.nemo", lambda fields: fields.update(rotary_base=5000))
    assert "rope_theta = 10000.0 (5000.0)" in str(run(source, out, to="hf").report.warnings)
    assert json.loads((out / "config.json").read_text())["rope_theta"] == 5000


@pytest.mark.parametrize(
    ("model", "message"),
    [("t5", "encoder.bias"), ("bart", "bart"), ("nmt", "nmt"), ("retro", "retro"), ("gpt_bf16", "closest family")],
)
def test_models_that_only_nemo_has_are_refused(model, message, out):
    refuses(f"--to nemo.*{message}", saved(model), out, to="hf")


@pytest.mark.parametrize(
    ("model", "changed", "message"),
    [
        ("bert", {"model_type": "bert"}, "plain BERT"),
        ("bert", {"hidden_act": "relu"}, "hidden_act"),
        ("t5_v11", {"feed_forward_proj": "relu"}, "feed_forward_proj"),
        ("t5_v11", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {"model_type": "mistral", "architectures": None, "sliding_window": 4}, "sliding_window"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling"),
    ],
)
def test_models_that_nemo_lacks_are_refused(model, changed, message, tmp_path, out):
    refuses(message, with_config(model, tmp_path / "source", **changed), out, to="nemo")


def test_nemo_needs_a_tokenizer_and_any_format_takes_one(tmp_path, out):
    source = with_config("llama", tmp_path / "source")
    (source / "tokenizer.model").unlink()
    bare = tmp_path / "bare.nemo"
    assert "has no tokenizer. Give one with --tokenizer" in str(run(source, bare, to="nemo", tp=2).report.warnings)
    assert_same_tensors(weights(made(bare, tmp_path / "back", to="hf")), weights(source))
    (tmp_path / "tokenizer.json").write_text('{"model": {"type": "Unigram", "vocab": [["a", 0]]}}')
    for origin in (source, bare):
        refuses("NeMo needs.*tokenizer.json", origin, out, to="nemo", tokenizer=tmp_path / "tokenizer.json")
    made(source, out, to="nemo", tokenizer=nemo.fixture("hf/gpt"))
    assert opened(out / "model.nemo").config["tokenizer"]["type"] == "GPT2BPETokenizer"
    for origin in (nemo.fixture("hf/llama"), saved("llama")):
        swapped = made(
            origin, tmp_path / f"swapped-{origin.stem}", to="hf", tokenizer=nemo.fixture("hf/gpt/vocab.json")
        )
        assert {"vocab.json", "merges.txt", "tokenizer.model"} & snapshot(swapped).keys() == {
            "vocab.json",
            "merges.txt",
        }


def test_a_vocabulary_is_taken_from_tokenizer_json(tmp_path):
    transformers.AutoTokenizer.from_pretrained(nemo.fixture("hf/gpt")).backend_tokenizer.save(
        str(tmp_path / "tokenizer.json")
    )
    archive = made(saved("llama"), tmp_path / "x.nemo", tokenizer=tmp_path / "tokenizer.json")
    found, expected = (opened(path).config["tokenizer"] for path in (archive, saved("gpt")))
    assert json.loads(found["vocab_file"]) == json.loads(expected["vocab_file"])
    assert found["merge_file"].splitlines()[1:] == expected["merge_file"].splitlines()[1:]


@pytest.mark.parametrize("model", ["llama", "t5_v11", "bert"])
def test_logits_validation_in_both_directions(model, tmp_path):
    there = run(nemo.fixture(f"hf/{model}"), tmp_path / "x.nemo", to="nemo", tp=2, validate="logits")
    back = run(saved(model, 2, 1), tmp_path / "hf", to="hf", validate="logits")
    assert all("logits" in [check.name for check in result.report.checks] for result in (there, back))


def test_inspect_and_diff(tmp_path):
    def compared(*paths):
        return difference.diff(Storage(tmp_path), [*map(str, paths)], SourceOptions(), None, Progress())

    found = json.loads(command("inspect", saved("retro", 2, 1), "--json").stdout)
    assert (found["format"], found["family"], found["tp"], found["layers"]) == ("nemo", "nemo-retro", 2, 3)
    assert found["allowed"] == {"tp": [1, 2], "pp": [1], "ep": [1]}
    for model in WITH_HUGGING_FACE:
        assert compared(saved(model, 2, 1), nemo.fixture(f"hf/{model}")).equal
    legacy = edited(saved("nmt"), tmp_path / "x.nemo", lambda fields: fields["decoder"].update(megatron_legacy=True))
    assert [*compared(saved("nmt"), legacy).config] == ["decoder.megatron_legacy"]
    assert compared(saved("nmt", 2, 2), nemo.fixture("lightning/nmt_tp1_pp1")).equal
    assert command("diff", saved("nmt"), saved("bart")).returncode == 1


def test_an_exported_sentencepiece_model_gives_the_ids_that_nemo_had(out):
    text, file = "the quick brown fox", made(saved("llama", 2, 1), out, to="hf") / "tokenizer.model"
    ids = transformers.AutoTokenizer.from_pretrained(out).encode(text, add_special_tokens=False)
    assert ids == sentencepiece.SentencePieceProcessor(model_file=str(file)).encode(text)


def test_a_vocabulary_that_nemo_would_split_otherwise_is_refused(llama, out):
    words = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    words.train_from_iterator(["ab"], special_tokens=["<|endoftext|>"], show_progress=False)
    words.save(str(llama / "tokenizer.json"))
    refuses("GPT-2's rules.*--allow tokenizer-mismatch", llama, out, to="nemo")
