"""Hugging Face to Hugging Face: re-splitting, casting, cutting and side files, judged by transformers."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers

from ckptflow.families.common.registry import all_families
from ckptflow.tensors import DType
from ckptflow.transforms.float32 import kept_in_float32
from ckptflow.transforms.in_transformers import loaded_names
from support import families
from support.jobs import made, refuses, run, snapshot
from support.models import (
    assert_same_weights,
    edit_json,
    edit_weights,
    logits,
    make_llama,
    read_json,
    weights,
)
from support.tiny import save_tiny, tiny_config

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return make_llama(tmp_path / "sharded", max_shard_size="100KB")


def test_shards_keep_to_the_limit_and_load(llama, tmp_path, out):
    run(llama, out, max_shard_size="40KB")
    shards = sorted(out.glob("*.safetensors"))
    assert [shard.name for shard in shards] == [
        f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))
    ]
    assert max(shard.stat().st_size for shard in shards) <= 40_000
    assert read_json(out / INDEX)["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights(llama).values())
    assert torch.equal(logits(out), logits(llama))
    assert snapshot(made(out, tmp_path / "joined")) == snapshot(llama)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_cast_spares_integers_and_float32_router_biases(llama, out, name, dtype):
    spared = {
        "model.layers.0.mlp.gate.e_score_correction_bias": torch.tensor([7.0001, 7.0002]),
        "model.layers.0.mlp.router.expert_bias": torch.tensor([7.0001]),
        "model.layers.0.mlp.router.balancing_biases": torch.tensor([7.0001]),
        "model.position_ids": torch.tensor([70001]),
        "model.mask": torch.tensor([True]),
    }
    expected = {key: tensor.to(dtype) for key, tensor in weights(llama).items()} | spared
    edit_weights(llama, spared)
    assert_same_weights(made(llama, out, dtype=name), expected)
    assert transformers.AutoConfig.from_pretrained(out).dtype == dtype


def test_float16_spares_what_transformers_keeps_in_float32(tmp_path, out):
    sequence = transformers.AutoModelForSeq2SeqLM
    source = save_tiny("t5", tmp_path / "t5", sequence)
    ours, theirs = (sequence.from_pretrained(f, dtype=torch.float16) for f in (made(source, out, dtype="fp16"), source))
    assert_same_weights(ours.state_dict(), theirs.state_dict())
    assert {name.split(".")[-2] for name, tensor in weights(out).items() if tensor.dtype != torch.float16} == {"wo"}


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "deepseek_v3", "gpt_oss"])
def test_a_cast_loads_to_the_same_bits_as_its_source(tmp_path, out, model_type, name):
    source = save_tiny(model_type, tmp_path / "source", fields={"num_hidden_layers": 4})
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name]
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=dtype)
    ours, theirs = load(made(source, out, dtype=name)).state_dict(), load(source).state_dict()
    assert_same_weights(ours, theirs)
    wide = [sum(t.dtype != dtype for key, t in side.items() if "bias" not in key) for side in (weights(out), theirs)]
    assert wide[0] == wide[1]


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16], ids=str)
@pytest.mark.parametrize(
    "model_type",
    [each.model_type for each in all_families() if each.float32 is not None and not (each.needs_code or each.runs_as)],
)
def test_the_known_families_spare_what_transformers_does(model_type, dtype):
    config = tiny_config(model_type).to_dict()
    loaded, is_kept = loaded_names.load(config, dtype), kept_in_float32(config, dtype)
    assert [*filter(is_kept, loaded.shapes)] == [*filter(loaded.is_float32, loaded.shapes)]


def test_routers_are_spared_on_the_way_from_megatron_and_in_a_model_that_cannot_be_built(tmp_path, out):
    source = families.make("deepseek_v3", tmp_path / "source").folder
    direct = made(source, tmp_path / "direct", dtype="bf16")
    assert_same_weights(made(made(source, tmp_path / "core", to="megatron"), out, to="hf", dtype="bf16"), direct)
    edit_json(source / "config.json", model_type="own")
    assert_same_weights(made(source, tmp_path / "own", dtype="bf16"), direct)


def test_an_overflow_names_the_tensor_and_publishes_nothing(llama, out):
    out.parent.mkdir()
    edit_weights(llama, {"model.layers.2.mlp.up_proj.weight": torch.full((56, 40), 1e6)})
    refuses(
        r"model\.layers\.2\.mlp\.up_proj\.weight .*overflow", llama, out, to="megatron", dtype="fp16", unit_size=9000
    )


def test_a_quantised_model_is_not_cast(llama, out):
    edit_weights(llama, {"model.layers.0.mlp.up_proj.weight": torch.ones(56, 40).to(torch.float8_e4m3fn)})
    refuses("up_proj.weight is FP8", llama, out, dtype="bf16")


def test_other_weights_and_training_state_stay_behind_and_are_listed(llama, out):
    expected = snapshot(llama)
    left = ["optimizer.pt", "trainer_state.json", "consolidated.safetensors", "original/params.json", "original/a.pth"]
    for name in [*left, ".env", ".git/config"]:
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_text("x")
    (llama / "dangling").symlink_to("nowhere")
    listed = {name for names in run(llama, out).report.dropped.values() for name in names}
    assert snapshot(out) == expected
    assert listed == {*left[:3], "original/", "dangling", ".env"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(llama, out, encoding):
    config = read_json(llama / "config.json")
    (llama / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    assert read_json(made(llama, out) / "config.json") == config


def repoint(folder, name, shard):
    weight_map = read_json(folder / INDEX)["weight_map"] | {name: shard}
    edit_json(folder / INDEX, weight_map={key: value for key, value in weight_map.items() if value})


def shard(folder, number):
    return sorted(folder.glob("model-*.safetensors"))[number]


FAULTS = {
    r"model-00002-of-\d+.safetensors is missing, but model.safetensors.index.json": lambda f: shard(f, 1).unlink(),
    r"model-00001-of-\d+.safetensors is cut off": lambda f: shard(f, 0).write_bytes(shard(f, 0).read_bytes()[:-1]),
    "puts ghost in": lambda folder: repoint(folder, "ghost", shard(folder, 0).name),
    "holds model.norm.weight, which .* does not list": lambda folder: repoint(folder, "model.norm.weight", None),
    "outside its folder": lambda folder: repoint(folder, "model.norm.weight", "../llama/model.safetensors"),
    "architectures is 5, but should be a valid list": lambda folder: edit_json(folder / "config.json", architectures=5),
    "no weight_map": lambda folder: edit_json(folder / INDEX, remove=["weight_map"]),
    "stale": lambda folder: shutil.copy(shard(folder, 0), folder / "model.safetensors"),
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text('{"a": 1,}'),
    "gives 'vocab_size' twice": lambda f: (f / "config.json").write_text('{"vocab_size": 1, "vocab_size": 2}'),
    "lacks model.layers.4": lambda folder: edit_json(folder / "config.json", num_hidden_layers=5),
    r"k_proj.weight has the shape \[12, 40\]": lambda folder: edit_json(folder / "config.json", num_key_value_heads=4),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_broken_folder_is_refused(sharded, out, cause):
    FAULTS[cause](sharded)
    refuses(cause, sharded, out)


def test_an_untied_model_without_a_head_is_refused(llama, out):
    edit_weights(llama, {"lm_head.weight": None})
    refuses("lacks lm_head.weight", llama, out)


def test_options_that_make_no_sense_are_refused(llama, out):
    refuses("--layers 5 asks for more than the model has: it has 4 layers", llama, out, layers=5)
    refuses("it has 4 layers", llama, out, layers="0,4")
    refuses("--model-type is gemma, but the config's model_type is 'llama'", llama, out, model_type="gemma")
    refuses("--tp does not apply to hf", llama, out, tp=2)
    refuses("Cannot read the config", llama, out, config=llama / "absent.json")


def test_a_known_family_may_lack_its_head_but_nothing_else(tmp_path, out):
    source = families.make("qwen3", tmp_path / "source", tie_word_embeddings=False).folder
    edit_weights(source, {"lm_head.weight": None})
    assert not run(source, tmp_path / "headless").report.allowed
    edit_weights(source, {"model.norm.weight": None})
    refuses("lacks model.norm.weight.*--allow config-mismatch", source, out)
