"""Releases that depart from their family's plain form: in their tensors, their side files or their tokenizer."""

import json
import shutil

import pytest
import torch

from support import families, nemo
from support.jobs import made, refuses, run, snapshot
from support.llama_formats import other_family, plain_llama
from support.models import assert_same_weights, edit_json, edit_weights, read_json, weights
from support.ranks import edit_args, load

PARAMS = {"dim": 48, "n_layers": 2, "n_heads": 4, "multiple_of": 8, "norm_eps": 1e-5, "vocab_size": -1}
QUANTISED = {"quantization": {"quant_algo": "NVFP4"}}


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def warnings_of(source, destination, **options):
    return " ".join(run(source, destination, **options).report.warnings)


def test_a_config_may_state_the_window_that_an_old_bridge_gave_gemma_3(tmp_path, out):
    source = families.make("gemma3_text", tmp_path / "source", sliding_window=512).folder
    made(source, out, to="bridge")
    edit_json(config := source / "config.json", sliding_window=513)
    assert read_json(made(out, tmp_path / "given", to="hf", config=config) / "config.json")["sliding_window"] == 513
    edit_json(config, sliding_window=256)
    refuses("sliding_window is 256", out, tmp_path / "wrong", to="hf", config=config)


def test_an_embedding_model_is_cut_and_cast_but_keeps_its_format(tmp_path, out):
    source = other_family(tmp_path / "source", "qwen3", head_dim=8, tie_word_embeddings=False)
    body = {name.removeprefix("model."): tensor for name, tensor in weights(source).items() if "lm_head" not in name}
    edit_weights(source, dict.fromkeys(weights(source)) | body)
    assert "lacks lm_head.weight" in warnings_of(source, out, layers=1, dtype="bf16", max_shard_size="10KB")
    assert_same_weights(weights(out), {name: t.bfloat16() for name, t in body.items() if "layers.1." not in name})
    refuses("lacks lm_head.weight", source, tmp_path / "megatron", to="megatron")


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_model_that_only_a_side_file_calls_quantised_is_cut_but_keeps_its_format(tmp_path, out, family):
    source = write_files(other_family(tmp_path / "source", family, head_dim=8), {"hf_quant_config.json": QUANTISED})
    packed = {name: t[:, ::2].mul(100).abs().byte() for name, t in weights(source).items() if "proj" in name}
    edit_weights(source, packed)
    kept = {name: tensor for name, tensor in weights(source).items() if "layers.1." not in name}
    assert_same_weights(weights(made(source, out, layers=1)), kept)
    refuses("NVFP4.*Start from another release", source, tmp_path / "megatron", to="megatron")


def test_no_option_is_recommended_for_a_quantised_source(llama, out):
    edit_json(llama / "config.json", quantization_config={"quant_method": "awq"})
    edit_weights(llama, {"model.layers.0.mlp.up_proj.qweight": torch.ones(2, 2, dtype=torch.int32)})
    refuses("AWQ.*Start from another release", llama, out, to="megatron", dtype="bf16")


def test_filled_weights_lose_every_statement_of_quantisation(llama, out):
    names = ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"]
    edit_json(write_files(llama, dict.fromkeys(names, QUANTISED)) / "config.json", quantization={"bits": 4})
    assert "unquantised" in warnings_of(llama, out, fill="constant")
    assert not set(names) & snapshot(out).keys()
    assert "quantization" not in read_json(out / "config.json")


@pytest.mark.parametrize(
    ("files", "stays"),
    [
        ({"params.json": {}, "consolidated.safetensors": ""}, False),
        ({"params.json": PARAMS}, False),
        ({"params.json": {"temperature": 1}}, True),
    ],
)
def test_the_params_of_other_weights_are_left_behind(llama, out, files, stays):
    assert (made(write_files(llama, files), out, layers=2) / "params.json").exists() == stays


def test_a_given_tokenizer_replaces_that_of_a_training_runs_args(llama, tmp_path, out):
    ranks = made(llama, tmp_path / "ranks", to="megatron-ranks")
    edit_args(ranks, tokenizer_type="Llama2Tokenizer", tokenizer_model="/old/tokenizer.model", hidden_dropout=0.25)
    given = write_files(tmp_path / "given", {"tokenizer.json": {"model": {"vocab": {"a": 3}}}})
    args = vars(load(made(ranks, out, to="megatron", tokenizer=given) / "release" / "common.pt")["args"])
    assert (args["tokenizer_type"], args.get("tokenizer_model")) == ("HuggingFaceTokenizer", None)
    assert args["hidden_dropout"] == 0.25


def test_only_added_tokens_may_lie_beyond_the_rows(llama, tmp_path, out):
    content = {"model": {"vocab": {"a": 100, "<image>": 101}}, "added_tokens": [{"id": 101}, {"id": 102}]}
    given = write_files(tmp_path / "given", {"tokenizer.json": content})
    assert "103 tokens, but the model has embeddings for only 101" in warnings_of(
        llama, out, tokenizer=given, allow="tokenizer-mismatch"
    )
    assert read_json(out / "tokenizer.json") == content
    edit_json(given / "tokenizer.json", added_tokens=[{"id": 102}])
    refuses("embeddings for only 101", llama, tmp_path / "other", tokenizer=given)


@pytest.mark.parametrize("to", ["hf", "megatron", "bridge", "nemo2"])
def test_a_raw_tokenizer_is_carried_but_not_named_as_hugging_faces(llama, out, to):
    (llama / "tokenizer.json").rename(llama / "tokenizer.model")
    (llama / "tokenizer_config.json").unlink()
    result = run(llama, out, to=to, allow="no-tokenizer")
    assert "give one with --tokenizer" in " ".join(result.report.warnings)
    files = snapshot(out)
    assert any(name.endswith("tokenizer.model") for name in files)
    written = b"".join([*files.values(), result.how_to_load.encode()])
    assert b"HuggingFaceTokenizer" not in written
    assert b"AutoTokenizer" not in written


def test_params_alone_are_enough_to_fill(tmp_path, out):
    source = write_files(tmp_path / "source", {"params.json": PARAMS})
    refuses("does not state vocab_size", source, out, fill="constant")
    shutil.copy(nemo.fixture("hf/llama/tokenizer.model"), source)
    tensors = load(made(source, out, fill="random") / "consolidated.00.pth")
    assert read_json(out / "params.json")["vocab_size"] == -1
    assert tensors["layers.1.feed_forward.w1.weight"].shape == (128, 48)
    assert tensors["output.weight"].dtype == torch.bfloat16

    given = write_files(tmp_path / "given", {"params.json": PARAMS | {"vocab_size": 1000, "rope_theta": 5e5}})
    other = made(source, tmp_path / "hf", fill="random", to="hf", config=given / "params.json")
    assert weights(other)["lm_head.weight"].shape == (1000, 48)


@pytest.mark.parametrize("to", ["meta", "mindspore", "megatron"])
@pytest.mark.parametrize("is_given", [False, True])
def test_baichuan_comes_back_as_the_llama_that_the_warning_recommends(tmp_path, out, to, is_given):
    twin = plain_llama(tmp_path / "twin", num_key_value_heads=8, rope_theta=10000.0)
    source = made(twin, tmp_path / "there", to=to)
    config = {"model_type": "baichuan", "architectures": ["BaichuanForCausalLM"]}
    edit_json(path := next(source.rglob("config.json")), **config)
    options = {"to": "hf", "config": path if is_given else None}
    assert "--model-type llama" in warnings_of(source, tmp_path / "same", **options)
    assert_same_weights(weights(made(source, out, model_type="llama", **options)), weights(twin))
    assert read_json(out / "config.json")["architectures"] == ["LlamaForCausalLM"]


def test_chatglms_spare_head_must_be_a_copy(tmp_path, out):
    source = families.make("chatglm", tmp_path / "source").folder
    plain, head = made(source, tmp_path / "plain", to="megatron"), weights(source)["transformer.output_layer.weight"]
    edit_weights(source, {"lm_head.weight": head.clone()})
    assert snapshot(made(source, out, to="megatron")) == snapshot(plain)
    edit_weights(source, {"lm_head.weight": head + 1})
    refuses("its copy lm_head.weight", source, tmp_path / "other", to="megatron")
