"""Vision-language models as they were released, as trainers save them, and with what Megatron cannot express."""

import json
import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import save_file

import ckptflow
from ckptflow.cli.app import run as cli
from support import current
from support.current import case
from support.jobs import made, refuses, run
from support.models import assert_same_weights, edit_json, edit_weights, read_json, weights
from support.mutations import fails, skip_bytes, tamper
from support.oracles import largest_difference
from support.ranks import load_rank

TIED = "tie_word_embeddings"
IN_MEMORY = {
    r"^language_model\.model": "model.language_model",
    r"^language_model\.": "",
    "^(vision|multi)": r"model.\1",
}
SPELLINGS = {
    "gemma3-release": ("gemma3", {r"^vision_tower\.": "vision_tower.vision_model."}),
    "gemma3-in-memory": ("gemma3", IN_MEMORY),
    "mistral3-in-memory": ("mistral3", IN_MEMORY),
    "qwen2_5_vl-in-memory": ("qwen2_5_vl", {r"^model\.": "model.language_model.", "^visual": "model.visual"}),
}


def variant(name, folder, change=lambda _config: None):
    shutil.copytree(case(name) / "hf", folder := folder / "source")
    change(config := read_json(folder / "config.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def stating(path, value):
    def change(config):
        *parts, name = path.split(".")
        for part in parts:
            config = config[part]
        config[name] = value

    return change


def through_bridge(source, folder, is_carried=True, **options):
    there = made(source, folder / "there", to="bridge", **options)
    if not is_carried:
        shutil.rmtree(there / "huggingface")
    return made(there, folder / "back", to="hf")


def stays_as_it_is(source, folder):
    assert run(source, folder / "same", to="hf").report.warnings == []
    assert_same_weights(folder / "same", source)


def run_config(folder):
    return yaml.safe_load((folder / "iter_0000000" / "run_config.yaml").read_text())["model"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_stay_within_hugging_face_and_else_become_the_usual(tmp_path, spelling):
    name, changes = SPELLINGS[spelling]
    tensors = weights(source := variant(name, tmp_path))
    for old, new in changes.items():
        tensors = {re.sub(old, new, key): tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    stays_as_it_is(source, tmp_path)
    assert_same_weights(through_bridge(source, tmp_path), case(name) / "hf")
    assert cli(["diff", str(source), str(case(name) / "checkpoint")]) == 0


def test_qwen_2_5_as_released_has_a_flat_config(tmp_path):
    def flatten(config):
        text, vision = config.pop("text_config"), config["vision_config"]
        rope = text.pop("rope_parameters")
        del text["layer_types"], vision["rope_parameters"], vision["model_type"]
        config |= text | {"model_type": "qwen2_5_vl", "sliding_window": 32768, "rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}

    stays_as_it_is(source := variant("qwen2_5_vl", tmp_path, flatten), tmp_path)
    cut = through_bridge(source, tmp_path, layers=1)
    assert run_config(tmp_path / "there")["mrope_section"] == [2, 1, 1]
    right = current.logits(made(case("qwen2_5_vl") / "hf", tmp_path / "right", layers=1))
    assert largest_difference(current.logits(cut), right) == 0


@pytest.mark.parametrize("width", [10, 12, 24], ids=["oblong", "square-gate-and-up", "square-down"])
def test_qwen_3s_released_experts_are_transposed(tmp_path, width):
    narrow = variant("qwen3_vl_moe", tmp_path, stating("text_config.moe_intermediate_size", width))
    right = weights(source := made(narrow, tmp_path / "filled", fill="random"))
    right = {name: tensor.clone() for name, tensor in right.items()}
    edit_weights(source, {name: own.mT.contiguous() for name, own in right.items() if ".experts." in name})
    stays_as_it_is(source, tmp_path)
    assert_same_weights(through_bridge(source, tmp_path, tp=2, ep=2), right)


@pytest.mark.parametrize(
    ("name", "outer", "inner", "is_tied"),
    [
        ("mistral3", None, None, False),  # Mistral Small 3.1
        ("mistral3", True, False, False),  # the same, saved again by transformers 5
        ("mistral3", None, True, True),
        ("qwen2_5_vl", False, True, True),
        ("qwen3_vl", None, True, True),
        ("qwen3_5", True, False, True),
    ],
)
def test_the_tensors_say_whether_the_head_is_tied_where_the_configs_differ(tmp_path, name, outer, inner, is_tied):
    def state(config):
        for part, value in ((config, outer), (config["text_config"], inner)):
            part.pop(TIED, None)
            part |= {} if value is None else {TIED: value}

    source = variant(name, tmp_path, state)
    edit_weights(source, {key: None for key in weights(source) if is_tied and "lm_head" in key})
    stays_as_it_is(source, tmp_path)
    back = through_bridge(source, tmp_path)
    assert run_config(tmp_path / "there")["share_embeddings_and_output_weights"] is is_tied
    given = made(tmp_path / "there", tmp_path / "given", to="hf", config=source / "config.json")
    for folder in (back, given):
        assert_same_weights(folder, source)
        assert current.load(folder).config.tie_word_embeddings is is_tied


@pytest.mark.parametrize("name", current.TOWER_CASES)
def test_a_derived_config_has_all_that_the_towers_read(tmp_path, name):
    source = case(name) / "hf"
    derived, right = (current.load(own).config for own in (through_bridge(source, tmp_path, False), source))
    outer = [key for key in right.to_dict() if key not in ("text_config", "_name_or_path", "transformers_version")]
    for config in (derived, right):
        for tower in filter(None, (getattr(config, key) for key in outer if key.endswith("_config"))):
            tower.dtype = None
    assert {key: derived.to_dict().get(key) for key in outer} == {key: right.to_dict()[key] for key in outer}
    ropes = [config.text_config.rope_parameters for config in (derived, right)]
    for key in ("mrope_section", "llama_4_scaling_beta"):
        assert ropes[0].get(key) == ropes[1].get(key)


def test_gemma_4s_attention_within_an_image_is_derived(tmp_path):
    source = variant("gemma4_vl", tmp_path, stating("text_config.use_bidirectional_attention", "vision"))
    config = read_json(through_bridge(source, tmp_path, False) / "config.json")
    assert config["text_config"]["use_bidirectional_attention"] == "vision"


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("qwen3_vl", "vision_config.hidden_act", "relu"),
        ("qwen3_5", "vision_config.rope_parameters.rope_theta", 100.0),
        ("qwen3_vl_moe", "text_config.norm_topk_prob", False),
        ("mistral3", "text_config.model_type", "llama"),
        ("exaone4_5", "vision_config.window_size", 56),
        ("muse_spark", TIED, True),
        ("muse_glimmer", "projector_hidden_act", "relu"),
        ("minimax_m3_vl", "text_config.swiglu_alpha", 1.5),
        ("gemma3", "text_config.final_logit_softcapping", 30.0),
        ("gemma3", "vision_config.hidden_act", "${oc.env:HOME}"),
    ],
)
def test_what_megatron_cannot_express_is_refused_by_name(tmp_path, out, name, field, value):
    stays_as_it_is(source := variant(name, tmp_path, stating(field, value)), tmp_path)
    refuses(re.escape(str(value)), source, out, to="bridge")


@pytest.mark.parametrize("to", ["meta", "mindspore", "nemo", "nemo2"])
def test_a_format_without_towers_refuses_them(tmp_path, out, to):
    plain = {"model_type": "mistral", "rope_parameters": None, "head_dim": 6}
    source = variant("mistral3", tmp_path, lambda config: config["text_config"].update(plain))
    refuses("tower|Mistral Small", source, out, to=to, fill="random")


def test_a_config_cannot_name_a_class_for_bridge_to_call(tmp_path, out):
    planted = {"_target_": "builtins.print", "more": [{"_target_": "builtins.print"}]}
    made(variant("qwen2_5_vl", tmp_path, lambda config: config["vision_config"].update(planted)), out, to="bridge")
    assert "builtins" not in str(run_config(out))


def test_a_given_config_must_have_the_checkpoints_tower(tmp_path, out):
    other = variant("qwen2_5_vl", tmp_path, stating("vision_config.window_size", 16)) / "config.json"
    refuses("vision_config.window_size is 16", case("qwen2_5_vl") / "checkpoint", out, to="hf", config=other)


def test_diff_shows_the_token_ids_that_bridges_import_of_gemma_3_loses_and_a_config_restores_them(capsys, tmp_path):
    hf, imported = case("gemma3") / "hf", case("gemma3") / "checkpoint"
    assert cli(["diff", str(hf), str(made(imported, tmp_path / "plain", to="hf"))]) == 1
    assert "boi_token_index: 98 in A, 255999 in B" in capsys.readouterr().out
    assert cli(["diff", str(hf), str(made(imported, tmp_path / "given", to="hf", config=hf / "config.json"))]) == 0


def test_qwen_3s_mergers_follow_a_cut_and_need_the_first_stage(tmp_path, out):
    deep = variant("qwen3_vl", tmp_path, stating("vision_config.deepstack_visual_indexes", [0, 1]))
    source = made(deep, tmp_path / "filled", fill="random")
    assert ckptflow.inspect(source).allowed["pp"] == [1]
    refuses("needs all 2 layers in one pipeline stage. This model allows --pp 1", source, out, to="bridge", pp=2)
    longer = variant("qwen3_vl", tmp_path / "longer", stating("text_config.num_hidden_layers", 3))
    edit_json(longer / "config.json", vision_config=read_json(deep / "config.json")["vision_config"])
    cause = "needs 2 layers in the first pipeline stage, which would have 1"
    refuses(cause, longer, out, to="bridge", pp=3, fill="random")
    cut = through_bridge(source, tmp_path, layers=1, validate="logits")
    assert current.load(cut).config.vision_config.deepstack_visual_indexes == [0]


def test_qwen_3s_rank_files_have_the_grouped_experts_that_bridge_always_builds(out):
    saved = load_rank(made(case("qwen3_vl_moe") / "hf", out, to="megatron-ranks"), "00")
    experts = {name.partition(".mlp.experts.")[2] for name in saved["model"]}
    assert {"linear_fc1.weight0", "linear_fc2.weight1"} <= experts
    assert (saved["args"].moe_grouped_gemm, [name for name in experts if "local_experts" in name]) == (True, [])


def test_without_mergers_there_are_still_no_more_stages_than_layers(tmp_path, out):
    shallow = variant("qwen3_vl", tmp_path, stating("vision_config.deepstack_visual_indexes", []))
    refuses("PP 3 does not divide the 2 layers", shallow, out, to="bridge", pp=3, fill="random")


def test_mergers_out_of_order_cannot_follow_a_cut(tmp_path, out):
    deep = variant("qwen3_vl", tmp_path, stating("vision_config.deepstack_visual_indexes", [1, 0]))
    refuses("feed 2 layers, and Bridge would have only 1", deep, out, to="bridge", layers=1, fill="random")


def test_gemma3_as_a_model_type_still_names_the_language_model_of_a_checkpoint_without_a_tower(tmp_path, out):
    made(case("gemma3") / "checkpoint", tmp_path / "whole", to="hf", model_type="gemma3")
    text = read_json(tmp_path / "whole" / "config.json")["text_config"]
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "config.json").write_text(json.dumps(text))
    made(made(tmp_path / "text", tmp_path / "there", to="bridge", fill="random"), out, to="hf", model_type="gemma3")
    assert read_json(out / "config.json")["model_type"] == "gemma3_text"


def test_muse_sparks_experts_stay_whole(out):
    refuses("ETP 2 would cut experts of this family", case("muse_spark") / "hf", out, to="bridge", tp=2, etp=2)


def test_minimax_m3s_indexers_matter_beyond_their_reach(tmp_path, out):
    source = variant("minimax_m3_vl", tmp_path, stating("text_config.max_position_embeddings", 65))
    refuses("up to 64 tokens", source, out, to="bridge")


def test_minimax_m3_cut_to_layers_without_an_indexer_has_a_config_that_loads(tmp_path):
    cut = through_bridge(case("minimax_m3_vl") / "hf", tmp_path, False, layers=1)
    assert current.load(cut).config.text_config.layer_types == ["full_attention"]


def test_glm_45v_has_no_place_for_its_prediction_layer(tmp_path):
    source = variant("glm4v_moe", tmp_path, stating("text_config.num_nextn_predict_layers", 1))
    edit_weights(source, {"model.language_model.layers.2.enorm.weight": torch.ones(24)})
    back = through_bridge(source, tmp_path)
    assert_same_weights(back, case("glm4v_moe") / "hf")
    assert read_json(back / "config.json")["text_config"]["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(("parts", "rows"), [(3, [10, 10, 8]), (None, [28])])
def test_an_ngram_table_is_read_in_uneven_shards_or_whole(tmp_path, parts, rows):
    source = variant("qwen4_exp_text", tmp_path, stating("split_ngram_parts", parts or 1))
    tensors, stem = weights(source), "model.layers.0.ple.ple_embedding.ngram_embedding."
    table = torch.cat([tensors.pop(f"{stem}shard_{row}.weight") for row in range(sum(rows))])
    shards = {f"{stem}shard_{number}.weight": own.clone() for number, own in enumerate(table.split(rows))}
    save_file(tensors | (shards if parts else {f"{stem}weight": table}), source / "model.safetensors", {"format": "pt"})
    ranks = made(source, tmp_path / "ranks", to="megatron-ranks", tp=2)
    assert_same_weights(made(ranks, tmp_path / "back", to="hf"), tensors | shards)


def test_the_processors_files_travel(tmp_path):
    source, names = variant("qwen3_vl", tmp_path), ("preprocessor", "video_preprocessor", "processor")
    files = {f"{name}_config.json": json.dumps({"size": name}) for name in names}
    files["chat_template.json"] = json.dumps({"chat_template": "{{ messages }}"})
    for name, text in files.items():
        (source / name).write_text(text)
    back = through_bridge(source, tmp_path)
    assert {name: (back / name).read_text() for name in files} == files


@pytest.mark.parametrize("name", ["gemma3", "gemma4_vl", "mistral3", "qwen3_vl"])  # one for each layout of pixels
def test_a_wrong_tensor_of_a_tower_fails_the_logits(out, monkeypatch, name):
    tensors = weights(source := case(name) / "hf")
    wrong = next(key for key in tensors if re.search(r"vis.*\.1\..*(fc1|up_proj).*weight", key))
    skip_bytes(monkeypatch)
    tamper(monkeypatch, lambda folder: edit_weights(folder, {wrong: tensors[wrong].flip(0)}))
    fails(r"On an image.* layer 1 \(model\.vis", source, out, validate="logits")


def test_a_sound_tower_is_run_whole(out):
    report = run(case("qwen2_5_vl") / "checkpoint", out, to="hf", validate="logits").report
    assert "image" in [check.name for check in report.checks]
    assert not [text for text in report.not_checked if "did not use" in text]
