"""What downloads, earlier saves and training wrappers leave in a checkpoint: the clean result, or the cause."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from support import nemo
from support.jobs import snapshot
from support.llama_formats import other_family, plain_llama
from support.models import assert_same_weights, edit_json, edit_weights, logits, read_json, weights
from support.untidy import FORMATS, POINTER, Cli, clean, copy, weight_file

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WORK = [("--layers", 1, "--dtype", "bf16", "--max-shard-size", "60 KB"), ("--to", "megatron", "--tp", 2)]


@pytest.fixture
def cli(capsys, tmp_path):
    return Cli(capsys, tmp_path)


@pytest.fixture
def source(tmp_path):
    return copy("hf", tmp_path / "source")


def assert_as_clean(cli, untidy, tidy=None):
    for options in WORK:
        assert cli.convert(tidy or clean(), *options) == cli.convert(untidy, *options)
    assert cli("diff", tidy or clean(), untidy)["equal"]
    assert cli("inspect", untidy)["obstacle"] is None


DAMAGE = {
    "Git LFS pointer": lambda file: file.write_bytes(POINTER),
    "empty": lambda file: file.write_bytes(b""),
    "only zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "cut off": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "interrupted": lambda file: file.rename(f"{file}.incomplete"),
    "aria2 shows": lambda file: file.with_name(f"{file.name}.aria2").write_bytes(b"\0\1"),
    "dangling link": lambda file: (file.unlink(), file.symlink_to("../../blobs/gone")),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_weight_file_that_did_not_arrive(cli, tmp_path, kind, cause):
    source = copy(kind, tmp_path / "source")
    DAMAGE[cause](file := weight_file(kind, source))
    is_partly_read = (kind, cause) == ("meta", "interrupted")  # nothing says how many files there are
    messages = [cli.refusal(source), cli("inspect", source)["obstacle"]] if is_partly_read else cli.objections(source)
    for message in messages:
        assert cause in message.replace(str(tmp_path), "")
        assert file.name in message


@pytest.mark.parametrize("path", ["lightning/gpt_tp1_pp1", "lightning/gpt_tp2_pp1"])
def test_pointers_in_a_training_run(cli, tmp_path, path):
    source = shutil.copytree(nemo.fixture(path), tmp_path / "source")
    for file in source.rglob("*.ckpt"):
        file.write_bytes(POINTER)
    assert "Git LFS pointer" in cli.refusal(source, "--config", source / "hparams.yaml")


def test_pointers_that_were_uploaded(cli, source, hub, s3):
    (source / "model.safetensors").write_bytes(POINTER)
    hub.publish("acme/tiny", source)
    for remote in ("hf://acme/tiny", s3.publish("model", source)):
        assert "Git LFS pointer" in cli.refusal(remote)


def test_a_pointer_in_place_of_the_tokenizer_is_not_copied(cli, source):
    (source / "tokenizer.model").write_bytes(POINTER)
    assert "tokenizer.model is a Git LFS pointer" in cli.refusal(source)
    assert "tokenizer.model is a Git LFS pointer" in cli("inspect", source)["obstacle"]
    assert "tokenizer.model is a Git LFS pointer" in cli.refusal(clean(), "--tokenizer", source)
    assert cli.convert(source, "--tokenizer", clean()) == cli.convert(clean(), "--tokenizer", clean())


def test_the_remains_of_downloads_stay_behind(cli, source):
    endings = (".incomplete", ".part", ".crdownload", ".1", ".bak", ".3fA9c0De", ".0a1b2c3d.partial")
    for name in (*(f"model.safetensors{ending}" for ending in endings), "._model.safetensors", "q4.gguf"):
        (source / name).write_bytes(b"x")
    assert_as_clean(cli, source)


def test_a_stale_index_or_leftover_shards_beside_one_file(cli, source):
    shutil.copy(clean("hf-shards") / INDEX, source)
    assert torch.equal(logits(source), logits(clean()))  # transformers does not look at it
    assert_as_clean(cli, source)
    assert "is stale" in cli.warnings
    shutil.copy(weight_file("hf-shards", clean("hf-shards")), source)
    assert "Remove the one that is stale" in cli.refusal(source)
    (source / INDEX).unlink()
    assert_as_clean(cli, source)
    assert "Left over and unread: model-00002" in cli.warnings


def test_shards_of_an_earlier_save_and_their_index(cli, tmp_path):
    source = copy("hf-shards", tmp_path / "source")
    old = plain_llama(tmp_path / "old", num_hidden_layers=2, vocab_size=1000, seed=1, max_shard_size="300KB")
    leftovers = [source / shutil.copy(shard, source) for shard in old.glob("model-*")]
    assert_as_clean(cli, source)
    (source / INDEX).unlink()
    assert "Give the path of the file that holds the model" in cli.refusal(source)
    for shard in leftovers:
        shard.unlink()
    shutil.copy(old / INDEX, source)
    assert "The index is stale, or a download was interrupted" in cli.refusal(source)
    (source / INDEX).unlink()
    assert_as_clean(cli, source)

    first, second = sorted(source.glob("model-*"))[:2]
    shutil.copy(first, second)
    assert "and so does an earlier shard" in cli.refusal(source)
    second.unlink()
    assert f"{second.name} is missing" in cli.refusal(source)


def test_shards_that_count_from_zero_are_whole_only_with_the_one_that_has_their_count(cli, tmp_path):
    source = copy("hf-shards", tmp_path / "source")
    (source / INDEX).unlink()
    shards = sorted(source.glob("model-*"))
    last = len(shards) - 1
    renamed = [shard.rename(source / f"model-{n:05}-of-{last:05}.safetensors") for n, shard in enumerate(shards)]
    assert_as_clean(cli, source)
    renamed[-1].unlink()
    assert f"{renamed[-1].name} is missing" in cli.refusal(source)


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_or_a_gguf_file_alone(cli, tmp_path, with_config):
    (folder := tmp_path / "source").mkdir()
    if with_config:
        shutil.copy(clean() / "config.json", folder)
        assert "but no weights" in cli.refusal(folder)
    (quantised := folder / "tiny-Q4_K_M.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(64))
    assert all("a GGUF model" in message for place in (folder, quantised) for message in cli.objections(place))
    quantised.unlink()
    save_file(
        {"base_model.model.lm_head.lora_A.weight": torch.ones(2, 48)}, file := folder / "adapter_model.safetensors"
    )
    for message in (*cli.objections(folder), *cli.objections(file)):
        assert "adapter_config.json is missing" in message


@pytest.mark.parametrize(
    ("index", "first", "second"),
    [
        (INDEX, "model.safetensors", "model_mtp.safetensors"),
        (INDEX, "./a.safetensors", "parts/b.safetensors"),
        (INDEX, "model.safetensors", "rest.bin"),
        ("weights.safetensors.index.json", "a.safetensors", "b.safetensors"),
        ("weights.bin.index.json", "a.bin", "b.bin"),
    ],
)
def test_an_index_that_agrees_with_its_files_is_read_whatever_they_are_called(cli, source, index, first, second):
    tensors = weights(source)
    weight_map = {name: second if "layers.1." in name else first for name in tensors}
    (source / "parts").mkdir()
    (source / "model.safetensors").unlink()
    for file in (first, second):
        save = torch.save if file.endswith(".bin") else save_file
        save({name: tensor.clone() for name, tensor in tensors.items() if weight_map[name] == file}, source / file)
    (source / index).write_text(json.dumps({"weight_map": weight_map}))
    assert cli.convert(source, "--to", "hf") == cli.convert(clean())
    (source / second).unlink()
    assert f"{second} is missing" in cli.refusal(source)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("num_hidden_layers", 1, "counts 1 layers, but the tensors under model.layers. have 2"),
        ("num_hidden_layers", 3, "lacks model.layers.2"),
        ("vocab_size", 90, "embed_tokens.weight has the shape [100, 48], but the config calls for [90, 48]"),
        ("num_key_value_heads", 4, "k_proj.weight has the shape [24, 48]"),
        ("intermediate_size", 64, "gate_proj.weight has the shape [56, 48]"),
    ],
)
def test_a_config_that_contradicts_the_tensors(cli, tmp_path, family, field, value, cause):
    source = other_family(tmp_path / "source", family)
    edit_json(source / "config.json", remove=["layer_types"], **{field: value})
    assert cause in cli("inspect", source)["obstacle"]
    assert all(cause in cli.refusal(source, *options) for options in ((), *WORK))


@pytest.mark.parametrize("fields", [{"model_type": ["llama"]}, {"text_config": {"model_type": {}}}])
def test_a_model_type_that_is_no_name(cli, source, fields):
    edit_json(source / "config.json", **fields)
    assert all("should be a valid string" in text for text in (cli.refusal(source), cli.error("inspect", source)))


def test_what_may_just_be_unusual_gives_a_warning(cli, source, tmp_path):
    edit_weights(source, {"model.layers.0.self_attn.q_proj.bias": torch.ones(48)})
    cli.convert(source)
    assert "does not use model.layers.0.self_attn.q_proj.bias" in cli.warnings
    assert "has no place for" in cli.refusal(source, "--to", "megatron")
    edit_json(source / "config.json", model_type="own", num_hidden_layers=3)
    assert "counts 3 layers" in cli.refusal(source)
    cli.convert(source, "--allow", "config-mismatch")


@pytest.fixture
def tied(tmp_path):
    tidy = plain_llama(tmp_path / "tied", num_hidden_layers=2, vocab_size=1000, tie_word_embeddings=True)
    return tidy, shutil.copytree(tidy, tmp_path / "stored"), weights(tidy)[EMBEDDING]


def test_a_tied_head_that_is_stored_and_equal(cli, tied):
    tidy, stored, embedding = tied
    edit_weights(stored, {HEAD: embedding})
    assert_as_clean(cli, stored, tidy)


@pytest.mark.parametrize("change", [1.0, 1e-3])
def test_a_tied_head_that_is_stored_and_differs(cli, tied, change):
    tidy, stored, embedding = tied
    edit_weights(stored, {HEAD: embedding + change * torch.randn_like(embedding)})
    assert not torch.equal(logits(stored), logits(tidy))  # transformers uses it
    cli.convert(stored, "--max-shard-size", "200KB")
    assert torch.equal(logits(cli.last), logits(stored))
    assert "Both are kept" in cli.warnings
    assert read_json(cli.last / "config.json")["tie_word_embeddings"] is False
    assert cli("diff", tidy, stored, status=1)["findings"]
    for target in ("megatron", "meta", "mindspore", "nemo"):
        assert "set tie_word_embeddings to false" in cli.refusal(stored, "--to", target, "--dry-run")


def test_a_difference_that_the_samples_miss_is_still_found(cli, tied, monkeypatch):
    monkeypatch.setattr("ckptflow.transforms.ties.SAMPLE", 64)
    _, stored, embedding = tied
    edit_weights(stored, {HEAD: embedding.index_fill(0, torch.tensor([7]), 3.0)})
    assert "is not equal to lm_head.weight" in cli.refusal(stored, "--validate", "none")


def test_rotary_frequencies_are_dropped(cli, source):
    edit_weights(source, {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.rand(3) for n in range(2)})
    assert torch.equal(logits(source), logits(clean()))  # transformers does not read them
    assert_as_clean(cli, source)


WRAPPED = {
    "ddp": lambda name: f"module.{name}",
    "compiled": lambda name: f"_orig_mod.{name}",
    "both": lambda name: f"module._orig_mod.module.{name}",
    "by layer": lambda name: name.replace("layers.1.", "layers.1._checkpoint_wrapped_module._orig_mod."),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
@pytest.mark.parametrize("kind", ["hf", "hf-bin", "meta"])
def test_the_prefixes_of_wrappers(cli, tmp_path, kind, wrapper):
    source, wrap = copy(kind, tmp_path / "source"), WRAPPED[wrapper]
    if kind == "hf":
        save_file({wrap(name): tensor for name, tensor in weights(source).items()}, source / "model.safetensors")
    for file in (*source.glob("*.bin"), *source.glob("*.pth")):
        torch.save({wrap(name): tensor for name, tensor in torch.load(file).items()}, file)
    assert_as_clean(cli, source, clean(kind))


def test_a_tensor_with_and_without_a_prefix_is_ambiguous(cli, source):
    edit_weights(source, {f"_orig_mod.{HEAD}": torch.zeros(1000, 48)})
    assert all("which are one tensor" in message for message in cli.objections(source))


@pytest.mark.parametrize("target", ["hf", "hf-bin", "megatron", "megatron-ranks", "nemo", "meta", "mindspore"])
def test_mixed_dtypes_keep_their_bits(cli, source, target):
    edit_weights(source, {name: t.bfloat16() for name, t in weights(source).items() if "norm" not in name})
    cli.convert(source, "--to", target)
    cli.convert(cli.last, "--to", "hf")
    assert_same_weights(cli.last, source)


def test_dtypes_that_cannot_be_fused_need_a_choice(cli, source):
    edit_weights(source, {name: t.half() for name, t in weights(source).items() if "k_proj" in name})
    assert "Choose one with --dtype" in cli.refusal(source, "--to", "megatron")
    cli.convert(source, "--to", "megatron", "--dtype", "float32")
    assert cli("diff", source, cli.last, "--atol", 0)["equal"]


@pytest.mark.parametrize("kind", FORMATS)
def test_rows_beyond_the_tokenizer_stay(cli, kind):
    cli.convert(clean(kind), "--to", "hf", "--tokenizer", clean() / "tokenizer.model")
    assert read_json(cli.last / "config.json")["vocab_size"] == 1000
    assert_same_weights(cli.last, clean())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_windows_saved(cli, tmp_path, encoding):
    tidy = copy("hf-shards", tmp_path / "tidy")
    edit_json(tidy / "config.json", note="réglé", limit=[0.0, float("inf"), 1.0], other={"__float__": "Infinity"})
    edit_json(tidy / "generation_config.json", eos_token_id=[7, 9])
    source = shutil.copytree(tidy, tmp_path / "source")
    for name in ("config.json", INDEX):
        text = json.dumps(read_json(source / name), indent=1, ensure_ascii=False).replace("0.0001", "1E-4")
        (source / name).write_text(text, encoding, newline="\r\n")
    (source / "generation_config.json").write_text((tidy / "generation_config.json").read_text(), encoding)
    assert_as_clean(cli, source, tidy)
    cli.convert(source)
    config = transformers.AutoConfig.from_pretrained(cli.last)
    assert (config.note, config.limit[1], config.other) == ("réglé", float("inf"), float("inf"))
    assert transformers.GenerationConfig.from_pretrained(cli.last).eos_token_id == [7, 9]
    (source / "config.json").write_text('{\n"note": "réglé"}', "cp1252")
    assert "line 2 is not in UTF-8. Save the file as UTF-8" in cli.refusal(source)


def test_configs_of_transformers_4_and_5_are_one_model(cli, source):
    config = read_json(source / "config.json")
    older = {
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "rope_scaling": None,
        "torch_dtype": config["dtype"],
    }
    edit_json(source / "config.json", remove=["rope_parameters", "dtype"], **older)
    assert cli("diff", source, clean())["equal"]
    for target in ("megatron", "meta"):
        new, old = (cli.convert(folder, "--to", target) for folder in (clean(), source))
        assert [name for name in new if new[name] != old[name]] == ["huggingface/config.json"]


def test_a_job_file_as_people_write_it(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    copy("hf", tmp_path / "mon modèle")
    text = """# réglages
defaults: {source: ~/mon modèle/model.safetensors, destination: "~/made/{name}-{dtype}/", max-shard-size: 5e9}
matrix: {dtype: [BFloat16, FP16], to: [HF]}
exclude: [{dtype: float16}]
"""
    (tmp_path / "jobs.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    cli("run", "~/jobs.yaml", "--direct")
    assert [path.name for path in (tmp_path / "made").iterdir()] == ["mon modèle-bf16"]
    assert snapshot(tmp_path / "made" / "mon modèle-bf16") == cli.convert(clean(), "--dtype", "bf16")
    for right, wrong in {"max-shard-size": "max_shard_sise", "matrix": "Matrx", "dtype:": "dtpye:"}.items():
        (tmp_path / "jobs.yaml").write_text(text.replace(right, wrong))
        assert f"Did you mean {right.replace('-', '_').rstrip(':')}?" in cli.error("run", "~/jobs.yaml", "--direct")
    (tmp_path / "jobs.yaml").write_text(text, "cp1252")
    assert "Save the file as UTF-8" in cli.error("run", "~/jobs.yaml", "--direct")
