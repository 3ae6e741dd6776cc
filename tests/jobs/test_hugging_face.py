"""Hugging Face to Hugging Face: re-splitting, casting, cutting and side files, judged by transformers."""

import json
import os
import shutil

import pytest
import torch
import transformers

from support.jobs import made, refuses, run, snapshot
from support.models import (
    IDS,
    SIZES,
    assert_same_weights,
    edit_json,
    edit_weights,
    load_strictly,
    logits,
    make_llama,
    read_json,
    save_random,
    weights,
)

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


def test_an_overflow_names_the_tensor_and_publishes_nothing(llama, out):
    out.parent.mkdir()
    edit_weights(llama, {"model.layers.2.mlp.up_proj.weight": torch.full((56, 40), 1e6)})
    refuses(
        r"model\.layers\.2\.mlp\.up_proj\.weight .*overflow", llama, out, to="megatron", dtype="fp16", unit_size=9000
    )


def test_a_quantised_model_is_not_cast(llama, out):
    edit_weights(llama, {"model.layers.0.mlp.up_proj.weight": torch.ones(56, 40).to(torch.float8_e4m3fn)})
    refuses("up_proj.weight is FP8", llama, out, dtype="bf16")


@pytest.mark.parametrize("through", ["hf", "megatron", "megatron-ranks"])
@pytest.mark.parametrize(("selection", "kept"), [(2, [0, 1]), ("1,10-11", [1, 10, 11])])
def test_kept_layers_are_renumbered(tmp_path, out, through, selection, kept):
    llama = make_llama(tmp_path / "twelve", num_hidden_layers=12)
    cut = made(made(llama, tmp_path / "whole", to=through), tmp_path / "cut", layers=selection)
    model = load_strictly(llama)
    model.model.layers = torch.nn.ModuleList(model.model.layers[layer] for layer in kept)
    assert_same_weights(load_strictly(made(cut, out, to="hf")).state_dict(), model.state_dict())


SMALL = {name: SIZES[name] for name in ("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers")}
OTHER_FAMILIES = {
    "gpt2": {"n_layer": 4, "n_embd": 40, "n_head": 4, "vocab_size": 101},
    "gpt_neox": SMALL | {"num_attention_heads": 5},
    "qwen2": SIZES | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "gemma2": SIZES | {"sliding_window": 3},
    "qwen3_moe": SIZES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0, 3]},
}


@pytest.mark.parametrize("family", OTHER_FAMILIES)
@torch.no_grad()
def test_the_first_layers_of_other_families_compute_as_before(tmp_path, out, family):
    source = save_random(transformers.AutoConfig.for_model(family, **OTHER_FAMILIES[family]), tmp_path / "source")
    run(source, out, layers=3)
    whole, cut = (load_strictly(f)(torch.tensor([IDS]), output_hidden_states=True).hidden_states for f in (source, out))
    assert len(cut) == 4
    assert torch.equal(cut[2], whole[2])
    refuses("Only the first layers", source, out, layers="0,2", overwrite=True)


def test_the_prediction_layer_is_found_from_the_count(llama, out):
    edit_json(llama / "config.json", model_type="deepseek_v3", first_k_dense_replace=3)
    edit_weights(llama, {"model.layers.4.eh_proj.weight": torch.ones(2)})
    result = run(llama, out, layers=2)
    config = read_json(out / "config.json")
    assert (config["num_hidden_layers"], config["num_nextn_predict_layers"], config["first_k_dense_replace"]) == (
        2,
        0,
        2,
    )
    assert {name.split(".")[2] for name in weights(out) if ".layers." in name} == {"0", "1"}
    assert result.report.dropped["multi-token prediction layer"] == ["model.layers.4.eh_proj.weight"]


def test_only_the_language_model_of_a_vision_model_is_cut(tmp_path, out):
    vision = {"model_type": "clip_vision_model", **SMALL, "num_attention_heads": 4, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config={"model_type": "llama", **SIZES})
    model_class = transformers.AutoModelForImageTextToText
    source = save_random(config, tmp_path / "llava", model_class=model_class)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (source / name).write_text(f'{{"name": "{name}"}}')
    text_config = read_json(source / "config.json")["text_config"]
    del text_config["num_hidden_layers"]  # as when it equals the default
    edit_json(source / "config.json", text_config=text_config)
    assert "LlavaForConditionalGeneration.from_pretrained" in run(source, out, layers=1).how_to_load
    model = load_strictly(out, model_class)
    assert (model.config.text_config.num_hidden_layers, model.config.vision_config.num_hidden_layers) == (1, 4)
    assert all(
        snapshot(out)[name] == snapshot(source)[name] for name in ("preprocessor_config.json", "processor_config.json")
    )


@pytest.mark.parametrize(
    "change",
    [
        {"num_kv_shared_layers": 2},
        {"widths": [1, 2, 3, 4]},
        {"scale_depth": 1.4},
        {"num_blocks": 4},
        {"out_indices": [4]},
        {"model_type": "esm"},
        {"num_nextn_predict_layers": "1"},
    ],
    ids=str,
)
def test_a_cut_that_the_config_cannot_follow_is_refused(llama, out, change):
    edit_json(llama / "config.json", **change)
    refuses(next(iter(change)), llama, out, layers=2)


def test_a_hybrid_that_is_cut_before_its_first_attention_layer_gets_a_warning(llama, out):
    edit_json(
        llama / "config.json", model_type="qwen3_next", layer_types=["linear_attention"] * 2 + ["full_attention"] * 2
    )
    assert "--layers 3 keeps one" in run(llama, out, layers=2, dry_run=True).report.warnings[0]
    assert run(llama, out, layers=3).report.warnings == []


def test_other_weights_and_training_state_stay_behind_and_are_listed(llama, out):
    expected = snapshot(llama)
    left = ["optimizer.pt", "trainer_state.json", "consolidated.safetensors", "original/params.json", "original/a.pth"]
    for name in [*left, ".env", ".git/config"]:
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_text("x")
    (llama / "dangling").symlink_to("nowhere")
    listed = {name for names in run(llama, out).report.dropped.values() for name in names}
    assert snapshot(out) == expected
    assert listed == {*left[:3], "original/", "dangling"}


def test_the_links_of_a_hub_snapshot_arrive_as_files(llama, tmp_path, out):
    links = shutil.copytree(llama, tmp_path / "snapshot", copy_function=os.symlink)
    assert snapshot(made(links, out)) == snapshot(llama)
    assert not any(path.is_symlink() for path in out.rglob("*"))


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
    "architectures must be a list": lambda folder: edit_json(folder / "config.json", architectures=5),
    "no weight_map": lambda folder: edit_json(folder / INDEX, remove=["weight_map"]),
    "neither model.safetensors nor": lambda folder: (folder / INDEX).unlink(),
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
    refuses("--tp does not apply to hf", llama, out, tp=2)
    refuses("Cannot read the config", llama, out, config=llama / "absent.json")
