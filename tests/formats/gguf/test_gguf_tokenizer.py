"""The tokenizer and the chat template in a GGUF file. llama.cpp's ids are compared in tests/slow."""

import pytest
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Whitespace

from ckptflow.families.common.llama_cpp import SPLITTERS
from support.gguf_models import case, make, values
from support.jobs import made, refuses, run
from support.llama_formats import copy_of
from support.models import edit_json, read_json
from support.splitters import PRE_TOKENIZERS, retrain, splitting

KEY = "tokenizer.ggml."


@pytest.fixture
def source(tmp_path):
    return copy_of(case("qwen3_moe") / "hf", tmp_path)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "made" / "model.gguf"


def add_tokens(source, *tokens):
    edit_json(source / "tokenizer.json", added_tokens=[*read_json(source / "tokenizer.json")["added_tokens"], *tokens])


@pytest.mark.parametrize("name", SPLITTERS)
def test_the_pre_tokenizer_is_told_from_its_structure(source, file, name):
    assert values(made(retrain(source, PRE_TOKENIZERS[name], SPLITTERS[name][1]), file))[f"{KEY}pre"] == name


@pytest.mark.parametrize(
    "other", [splitting(r"\p{N}{1,2}"), ByteLevel(add_prefix_space=True), Whitespace(), splitting()]
)
def test_an_unknown_pre_tokenizer_is_refused(source, file, other):
    refuses("nothing like the pre-tokenizer .*--tokenizer", retrain(source, other), file)


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizer .*Lowercase"),
        ({"model": {"type": "Unigram", "vocab": []}}, "model .*Unigram"),
        ({"post_processor": {"type": "BertProcessing"}}, "post_processor"),
        ({"added_tokens": [{"id": 441, "content": "a"}]}, "two ids for 'a'"),
        ({"model": "é"}, "malformed"),
    ],
)
def test_other_tokenizers_are_refused(source, file, fields, match):
    edit_json(source / "tokenizer.json", **fields)
    refuses(match, source, file)


def test_without_a_tokenizer_the_file_takes_ids(source, file):
    Tokenizer.from_file(f"{source}/tokenizer.json").model.save(str(source))  # vocab.json and merges.txt say no rule
    assert "takes only token ids" in str(run(source, file, exclude="tokenizer*").report.warnings)
    assert (values(file)[f"{KEY}model"], values(file)["qwen3moe.vocab_size"]) == ("none", 448)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path, file):
    refuses("has 440 tokens, but the model only 400", make("qwen2", tmp_path / "small", vocab_size=400), file)


def test_kinds_of_tokens_and_stops(source, file):
    add_tokens(source, {"id": 442, "content": "<done>", "special": True}, {"id": 448, "content": "<image>"})
    edit_json(source / "generation_config.json", eos_token_id=[0, 442, 2])
    assert "no rows for the added tokens <image>" in str(run(source, file).report.warnings)
    keys = values(file)
    assert keys[f"{KEY}token_type"][:4] + keys[f"{KEY}token_type"][439:444] == [3, 3, 3, 1, 1, 4, 5, 3, 5]
    assert [keys[f"{KEY}{name}"] for name in ("eos_token_id", "eom_token_id", "add_bos_token")] == [2, 442, False]


def test_chat_templates(source, file, tmp_path):
    listed = [{"name": "tool use", "template": "b"}, {"name": "default", "template": "a"}]
    edit_json(source / "tokenizer_config.json", chat_template=listed)
    (source / "chat_template.jinja").write_text("é\r\n{{ x }}", encoding="utf-16")
    assert values(made(source, file))["tokenizer.chat_template"] == "é\n{{ x }}"
    (source / "chat_template.jinja").unlink()
    keys = values(made(source, tmp_path / "listed.gguf"))
    assert [keys[f"tokenizer.chat_template{name}"] for name in ("", ".tool_use", "s")] == ["a", "b", ["tool_use"]]


def test_tokens_that_strip_spaces_get_the_name_under_which_llama_cpp_does(tmp_path, file):
    source = make("phi3", tmp_path / "source")
    assert "general.name" not in values(made(source, tmp_path / "plain.gguf"))
    added = enumerate(["<|endoftext|>", "<|user|>", "<|end|>"], 440)
    add_tokens(source, *({"id": at, "content": text, "special": True, "rstrip": at > 440} for at, text in added))
    assert values(made(source, file))["general.name"] == "phi3"
