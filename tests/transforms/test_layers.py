"""--layers on real architectures, judged by transformers, and on configs that no library knows."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from support.cuts import assert_cut, assert_generates
from support.jobs import made, refuses, run, snapshot
from support.models import assert_same_weights, edit_json, edit_weights, load_strictly, make_llama, read_json, weights
from support.tiny import save_tiny

SEQUENCE = transformers.AutoModelForSeq2SeqLM
VISION = transformers.AutoModelForImageTextToText


def config_of(folder):
    """Without the second spelling of the base, which an edit adds."""
    config = read_json(folder / "config.json")
    return {name: value for name, value in config.items() if name != "rope_theta" or "rope_parameters" not in config}


@pytest.mark.parametrize("through", ["hf", "hf-bin", "megatron", "megatron-ranks"])
@pytest.mark.parametrize(("selection", "kept"), [(2, [0, 1]), ("1,10-11", [1, 10, 11])])
def test_kept_layers_are_renumbered(tmp_path, out, through, selection, kept):
    llama = make_llama(tmp_path / "twelve", num_hidden_layers=12)
    cut = made(made(llama, tmp_path / "whole", to=through), tmp_path / "cut", layers=selection)
    model = load_strictly(llama)
    model.model.layers = torch.nn.ModuleList(model.model.layers[layer] for layer in kept)
    assert_same_weights(load_strictly(made(cut, out, to="hf")).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("model_type", "model_class"),
    [
        *(
            (name, transformers.AutoModelForCausalLM)
            for name in ("gpt2", "deepseek_v3", "qwen3_moe", "gemma3", "jamba")
        ),
        ("t5", SEQUENCE),
        ("bart", SEQUENCE),
        ("bert", transformers.AutoModelForMaskedLM),
        ("mllama", VISION),
    ],
)
def test_kept_layers_compute_as_before(tmp_path, out, model_type, model_class):
    source = save_tiny(model_type, tmp_path / "source", model_class)
    assert_cut(load_strictly(source, model_class), made(source, out, layers="1,4-5"), [1, 4, 5], model_class)


def test_the_judge_sees_a_layer_of_the_wrong_kind(tmp_path, out):
    source = save_tiny("gemma2", tmp_path / "source")
    edit_json(made(source, out, layers="1,4-5") / "config.json", remove=["layer_types"])
    with pytest.raises(AssertionError, match="not close"):
        assert_cut(load_strictly(source), out, [1, 4, 5])


def test_kinds_of_layer_that_an_older_config_leaves_unsaid_are_written_out(tmp_path, out):
    source = save_tiny("gemma3_text", tmp_path / "source", fields={"sliding_window_pattern": 3})
    edit_json(source / "config.json", remove=["layer_types"], sliding_window_pattern=3)
    assert_cut(load_strictly(source), made(source, out, layers="2-3,5"), [2, 3, 5])
    assert config_of(out)["layer_types"] == ["full_attention", "sliding_attention", "full_attention"]


def test_a_cut_imports_neither_torch_nor_transformers(llama, tmp_path):
    edit_json(llama / "config.json", model_type="gemma2")
    script = (
        "import sys, ckptflow; from ckptflow.pipeline import job; from ckptflow.pipeline.run import direct;"
        "recipe = ckptflow.Recipe(source=sys.argv[1], destination=sys.argv[2], layers=2, to='hf-bin');"
        "direct.run(job.Job(recipe, job.find_cache_dir())); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, llama, tmp_path / "cut"], check=True)


def test_stacks_of_unequal_depth_and_whispers_alignment_heads(tmp_path, out):
    speech = transformers.AutoModelForSpeechSeq2Seq
    source = save_tiny("whisper", tmp_path / "source", speech, {"decoder_layers": 3})
    edit_json(source / "generation_config.json", alignment_heads=[[1, 0], [2, 3]], _from_model_config=False)
    assert_cut(load_strictly(source, speech), made(source, out, layers="0,2,6"), [0, 2, 6], speech, depths=(3, 8))
    assert read_json(out / "generation_config.json")["alignment_heads"] == [[1, 3]]
    refuses("none of the 3 layers of the decoder", source, out, layers="5-6", overwrite=True)


def test_a_t5_that_states_one_count_has_both_stacks_cut(tmp_path, out):
    source = save_tiny("t5", tmp_path / "source", SEQUENCE)
    edit_json(source / "config.json", remove=["num_decoder_layers"])
    assert_cut(load_strictly(source, SEQUENCE), made(source, out, layers=2), [0, 1], SEQUENCE)


def test_only_the_language_model_of_a_vision_model_is_cut(tmp_path, out):
    source = save_tiny("llava", tmp_path / "llava", VISION)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (source / name).write_text(f'{{"name": "{name}"}}')
    text_config = config_of(source)["text_config"]
    del text_config["num_hidden_layers"]  # as when it equals the default
    edit_json(source / "config.json", text_config=text_config, image_grid_pinpoints=[[4, 4]] * 8)
    assert "LlavaForConditionalGeneration.from_pretrained" in run(source, out, layers=1).how_to_load
    config = load_strictly(out, VISION).config
    assert (config.text_config.num_hidden_layers, config.vision_config.num_hidden_layers) == (1, 2)
    assert len(config.image_grid_pinpoints) == 8
    assert all(snapshot(out)[name] == snapshot(source)[name] for name in snapshot(source) if "processor" in name)


def test_a_hybrid_without_attention_still_generates_and_gets_a_warning(tmp_path, out):
    source = save_tiny("qwen3_next", tmp_path / "source")
    assert "--layers 4 keeps one" in run(source, out, layers=2).report.warnings[0]
    assert_generates(assert_cut(load_strictly(source), out, [0, 1]))


@pytest.fixture
def unknown(llama):
    """A model that only its own code could build."""
    edit_json(llama / "config.json", model_type="own", architectures=["Own"], auto_map={"AutoConfig": "own.Config"})
    (llama / "own.py").write_text("raise SystemExit('remote code was run')")
    return llama


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"first_k_dense_replace": 3, "max_window_layers": 1}, {"first_k_dense_replace": 2, "max_window_layers": 1}),
        ({"hybrid_override_pattern": "M-*E"}, {"hybrid_override_pattern": "M*E"}),
        ({"compress_ratios": [0, 4, 8, 16, 0]}, {"compress_ratios": [0, 8, 16]}),
        ({"moe_layers": [0, 1, 2, 3], "mlp_only_layers": [1, 3]}, {"moe_layers": [0, 1, 2], "mlp_only_layers": [2]}),
        ({"dense_layer_ids": [0, 1, 3]}, {"dense_layer_ids": [0, 2]}),
        ({"pruned_heads": {"1": [0], "3": [2]}}, {"pruned_heads": {"2": [2]}}),
        ({"layer_widths": [5, 6, 7, 8]}, {"layer_widths": [5, 7, 8]}),
        ({"per_layer_config": {"1": {"a": 1}, "03": {"a": 3}}}, {"per_layer_config": {"2": {"a": 3}}}),
        ({"kv_source_layers": [0, 1, 2, 2]}, {"kv_source_layers": [0, 1, 1]}),
        (
            {"moe_layer_start_index": 2, "moe_layer_end_index": 3},
            {"moe_layer_start_index": 1, "moe_layer_end_index": 2},
        ),
        ({"decoder_sparse_step": 2}, {"decoder_sparse_step": 1, "mlp_only_layers": [0, 1]}),
        (
            {"linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4]}},
            {"linear_attn_config": {"kda_layers": [1, 2], "full_attn_layers": [3]}},
        ),
        ({"eos_token_id": [1, 2, 3, 4], "mrope_section": [1, 2, 3, 4], "architectures": [*"abcd"]}, None),
    ],
    ids=lambda fields: next(iter(fields or "-")),
)
def test_the_config_follows(unknown, out, before, after):
    edit_json(unknown / "config.json", **before)
    expected = config_of(unknown) | (after or {}) | {"num_hidden_layers": 3}
    assert config_of(made(unknown, out, layers="0,2-3")) == expected
    assert snapshot(out)["own.py"] == snapshot(unknown)["own.py"]


@pytest.mark.parametrize(
    ("fields", "layers"), [({"dense_layer_ids": [1, 3]}, "0,2-3"), ({"early_layer": 3}, 2)], ids=["list", "number"]
)
def test_a_field_that_can_only_be_guessed_is_a_hazard(unknown, out, fields, layers):
    edit_json(unknown / "config.json", **fields)
    refuses(f"{next(iter(fields))}.*--allow guessed-setting", unknown, out, layers=layers)
    assert run(unknown, out, layers=layers, allow="guessed-setting").report.allowed == ["guessed-setting"]


def test_images_do_not_go_to_other_layers_unasked(unknown, out):
    fields = {"text_config": {"num_hidden_layers": 4}, "deepstack_layer_map": [[-1, 0], [-2, 2]]}
    edit_json(unknown / "config.json", ["num_hidden_layers"], **fields)
    refuses("deepstack_layer_map.*--allow config-mismatch", unknown, out, layers="0,2")
    assert not run(unknown, out, layers=2).report.allowed


def test_generation_settings_that_name_layers_follow(llama, out):
    edit_json(llama / "generation_config.json", dola_layers=[1, 2], assistant_early_exit=3, eos_token_id=[1, 2])
    generation = read_json(made(llama, out, layers="0,2-3") / "generation_config.json")
    assert [generation[name] for name in ("dola_layers", "assistant_early_exit", "eos_token_id")] == [[1], 2, [1, 2]]


def test_whisper_still_times_its_tokens_without_any_layer_of_its_alignment_heads(tmp_path, out):
    speech = transformers.AutoModelForSpeechSeq2Seq
    source = save_tiny("whisper", tmp_path / "source", speech, {"is_decoder": False, "decoder_start_token_id": 1})
    fields = {"alignment_heads": [[5, 1], [7, 0]], "begin_suppress_tokens": None, "_from_model_config": False}
    edit_json(source / "generation_config.json", **fields)
    model = load_strictly(made(source, out, layers=2), speech)
    assert model.generation_config.alignment_heads == [[1, head] for head in range(4)]
    timed = model.generate(torch.randn(1, 4, 16), return_token_timestamps=True, max_new_tokens=4, min_new_tokens=4)
    assert timed["token_timestamps"].shape == timed["sequences"].shape


@pytest.mark.parametrize("count", ["n_layer", "n_layers", "num_layers", "num_transformer_layers", "n_blocks"])
def test_the_count_keeps_its_spelling(unknown, out, count):
    edit_json(unknown / "config.json", remove=["num_hidden_layers"], **{count: 4})
    assert config_of(made(unknown, out, layers=2)) == config_of(unknown) | {count: 2}


def test_every_copy_of_a_nested_count_follows(unknown, out):
    nested = {"thinker_config": {"text_config": {"num_hidden_layers": 4}, "audio_config": {"num_hidden_layers": 4}}}
    edit_json(unknown / "config.json", **nested)
    config = config_of(made(unknown, out, layers=2))
    assert [
        config["num_hidden_layers"],
        *(part["num_hidden_layers"] for part in config["thinker_config"].values()),
    ] == [2, 2, 4]


@pytest.mark.parametrize(
    "change",
    [
        {"num_kv_shared_layers": 2, "layer_types": ["a", "b", "a", "b"]},
        {"kv_source_layers": [0, 1, 1, 1]},
        {"indexer_types": ["full", "full", "shared", "shared"]},
        {"widths": [1, 2, 3, 4]},
        {"layer_types": ["a", "b"]},
        {"num_blocks": 4},
        {"n_layer": 3},
        {"num_nextn_predict_layers": "1"},
        {"scale_attn_by_inverse_layer_idx": True},
        {"moe_layer_interval": 2},
        {"sliding_window_pattern": 2},
        {"cross_attention_every": 2},
        {"exit_layer": 2},
        {"per_layer_config": {"first": {}}},
    ],
    ids=str,
)
def test_a_selection_that_the_config_cannot_express_is_refused_by_name(unknown, out, change):
    edit_json(unknown / "config.json", **change)
    refuses(next(iter(change)), unknown, out, layers="0,2-3")


def test_layers_that_differ_for_no_stated_reason_do_not_move(unknown, out):
    edit_weights(unknown, {"model.layers.0.first_norm.weight": torch.ones(2)})
    refuses("only one of them has first_norm.weight", unknown, out, layers="1-2")
    assert "model.layers.0.first_norm.weight" in weights(made(unknown, out, layers="0,2"))


@pytest.mark.parametrize("prefix", ["model.cross_layers", "model.gates"])
def test_a_second_list_that_may_follow_the_layers_is_refused(unknown, out, prefix):
    edit_weights(unknown, {f"{prefix}.{layer}.weight": torch.ones(2) for layer in range(4)})
    refuses(prefix, unknown, out, layers=2)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"num_nextn_predict_layers": 0}, "model.layers.4.eh_proj.weight"),
        ({"num_nextn_predict_layers": 1}, "model.layers.4.mlp.weight"),
        ({"num_nextn_predict_layers": 1}, "mtp.layers.0.mlp.weight"),
    ],
)
def test_an_unknown_familys_prediction_layers_go_and_the_config_agrees(unknown, out, fields, name):
    edit_json(unknown / "config.json", **fields)
    edit_weights(unknown, {name: torch.ones(2)})
    assert run(unknown, out, layers=2).report.dropped["multi-token prediction layer"] == [name]
    assert (config_of(out)["num_hidden_layers"], config_of(out)["num_nextn_predict_layers"]) == (2, 0)
    assert name not in weights(out)


def test_a_known_familys_prediction_layer_follows_the_last_layer(unknown, out):
    edit_json(unknown / "config.json", model_type="deepseek_v3")
    edit_weights(unknown, {"model.layers.4.eh_proj.weight": torch.ones(2)})
    assert not run(unknown, out, layers=2).report.dropped.get("multi-token prediction layer")
    assert [name for name in weights(out) if "eh_proj" in name] == ["model.layers.2.eh_proj.weight"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("model.layers.3.mlp.gate", ["model.layers.1.mlp.gate"]),
        ("model.layers.1.mlp.gate", []),
        ("model.layers.4", []),
        ("model.language_model.layers.3", ["model.language_model.layers.1"]),
        ("model.layers.3*", ["model.layers.1.*"]),
        (r"re:model\.layers\.3\..*", [r"re:model\.layers\.1\..*"]),
        (r"re:.*layers\.[1-3]\.mlp", [r"re:.*layers\.(?:1)\.mlp"]),
        (r"re:.*layers\.(0|3)\.mlp", [r"re:.*layers\.(?:0|1)\.mlp"]),
        *((entry, [entry]) for entry in ("lm_head", "vision_tower.encoder.layers.3.fc", r"re:.*layers\.\d+\.mlp")),
    ],
)
def test_the_modules_that_a_quantised_model_lists_follow(unknown, out, entry, expected):
    def listing(entries):
        groups = {"group_0": {"targets": entries}}
        return {"modules_to_not_convert": entries, "config_groups": groups, "dynamic": dict.fromkeys(entries, 4)}

    edit_weights(unknown, {"model.packed.qweight": torch.ones(2, 2, dtype=torch.int32)})
    edit_json(unknown / "config.json", quantization_config=listing([entry]))
    (unknown / "quantize_config.json").write_text(json.dumps(listing([entry])))
    run(unknown, out, layers="0,3")
    assert config_of(out)["quantization_config"] == read_json(out / "quantize_config.json") == listing(expected)


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        ("gptq", {"qweight": (5, 56), "qzeros": (1, 7), "g_idx": (40,)}),
        ("awq", {"qweight": (40, 7), "qzeros": (1, 7)}),
    ],
)
def test_packed_weights_move_with_their_scales(llama, out, method, parts):
    def packed(layer, place):
        module = f"model.layers.{place}.mlp.up_proj"
        integers = {f"{module}.{name}": torch.full(shape, layer, dtype=torch.int32) for name, shape in parts.items()}
        return integers | {f"{module}.scales": torch.full((1, 56), layer / 8).half()}

    for layer in range(4):
        edit_weights(llama, packed(layer, layer) | {f"model.layers.{layer}.mlp.up_proj.weight": None})
    edit_json(llama / "config.json", quantization_config={"quant_method": method, "bits": 4, "group_size": -1})
    kept = weights(made(llama, out, layers="1,3", max_shard_size="30KB"))
    assert_same_weights({name: kept[name] for name in kept if "up_proj" in name}, packed(1, 0) | packed(3, 1))
    index = read_json(out / "model.safetensors.index.json")
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in kept.values())
    assert set(index["weight_map"].values()) == {file.name for file in out.glob("*.safetensors")}
    assert config_of(out)["quantization_config"] == config_of(llama)["quantization_config"]
