"""Every family goes to every Megatron format and back. tests/slow runs the results in the frameworks."""

import shutil
from unittest.mock import patch

import pytest
import torch
import transformers

from ckptflow.families.common.registry import MODEL_TYPES, model_of
from ckptflow.formats.megatron.blocks import entries
from ckptflow.model.blocks.attention import Attention
from support import current, families
from support.families import MODELS, WITH_EXPERTS, allowed_for, family_of
from support.jobs import made, refuses, run
from support.models import IDS, assert_same_weights, edit_json, edit_weights, logits, read_json, weights
from support.oracles import largest_difference
from support.ranks import edit_args, load, load_rank

FORMATS = ["megatron", "megatron-ranks", "bridge", "nemo2"]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return families.Shelf(tmp_path_factory.mktemp("families"))


@pytest.fixture
def copy_of(shelf, tmp_path):
    return lambda name: shutil.copytree(shelf[name].folder, tmp_path / name)


def exported_weights(tiny):
    """All that is not derived from the config. Baichuan2's head is compared by its logits."""
    return {name: tensor for name, tensor in weights(tiny).items() if "inv_freq" not in name}


def test_every_family_has_a_model_here():
    assert {*map(family_of, MODELS), *map(current.model_type, current.CASES)} == set(MODEL_TYPES)


@pytest.mark.parametrize("name", MODELS)
def test_through_every_format_and_back(shelf, tmp_path, out, name):
    folder = source = shelf[name].folder
    for to, layout in zip(FORMATS, [{"tp": 2}, {"tp": 2, "pp": 2}, {"pp": 2}, {"tp": 2}], strict=True):
        folder = made(
            folder, tmp_path / to, to=to, ep=2 if name in WITH_EXPERTS else 1, allow=allowed_for(name, to), **layout
        )
    back, expected = weights(made(folder, out, to="hf")), exported_weights(source)
    if name == "baichuan":
        head = torch.nn.functional.normalize(expected.pop("lm_head.weight"))
        torch.testing.assert_close(back.pop("lm_head.weight"), head, rtol=3e-7, atol=0)
    assert_same_weights(back, expected)
    assert read_json(out / "config.json") == read_json(source / "config.json")


@pytest.mark.parametrize("to", ["megatron", "bridge", "nemo2"])
@pytest.mark.parametrize("name", MODELS)
def test_a_formats_own_settings_say_all_that_the_config_does(shelf, tmp_path, out, name, to):
    there = made(shelf[name].folder, tmp_path / "there", to=to, validate="none", allow=allowed_for(name, to))
    shutil.rmtree(there / "huggingface")
    run(
        there,
        out,
        to="hf",
        validate="none",
        model_type=family_of(name) if to != "nemo2" else None,
        allow=allowed_for(name, to),
    )
    source, derived = (model_of(read_json(path / "config.json")).facts for path in (shelf[name].folder, out))
    is_moved = (name, to) == ("gemma2", "nemo2")
    assert source.differences(derived) == ({"sliding_layers": ((0, 2), (1, 3))} if is_moved else {})
    if to == "megatron" and name not in families.REPACK:  # transformers must read the derived config as we do
        model = transformers.AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager")
        assert largest_difference(model(torch.tensor([IDS])).logits[0], shelf[name].logits) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes", "plainest"),
    [
        ("mistral", {"sliding_window": None}, "llama"),
        ("phi3", {"sliding_window": None, "partial_rotary_factor": 1.0}, "llama"),
        ("phi3", {"partial_rotary_factor": 1.0}, "mistral"),
        ("baichuan", {}, "llama"),
        ("qwen2", {}, "qwen2"),
        ("qwen3_moe", {}, "qwen3_moe"),
        ("deepseek_v3", {}, "deepseek_v3"),
    ],
    ids=str,
)
def test_args_give_the_plainest_family_that_computes_the_same(tmp_path, out, name, changes, plainest):
    tiny = families.make(name, tmp_path / "source", **changes)
    there = made(tiny.folder, tmp_path / "there", to="megatron-ranks")
    shutil.rmtree(there / "huggingface")
    assert read_json(made(there, out, to="hf") / "config.json")["model_type"] == plainest
    assert largest_difference(logits(out), tiny.logits) < 1e-5


def test_model_type_overrides_the_family_but_not_the_arithmetic(shelf, tmp_path, out):
    there = made(shelf["mistral"].folder, tmp_path / "there", to="megatron")
    assert "model.layers.0.self_attn.qkv_proj.weight" in weights(made(there, out, to="hf", model_type="phi3"))
    assert largest_difference(logits(out), shelf["mistral"].logits) < 1e-5
    other = tmp_path / "other"
    refuses("llama does not fit.*sliding_window = 3 .window_size", there, other, to="hf", model_type="llama")
    refuses("falcon is no family.*baichuan.*llama.*mistral", there, other, to="hf", model_type="falcon")
    config = shelf["mistral"].folder / "config.json"
    refuses("--model-type is phi3, but --config is of mistral", there, other, model_type="phi3", config=config)


def test_an_unknown_family_is_refused_with_the_known_ones(copy_of, out):
    edit_json((source := copy_of("llama")) / "config.json", model_type="olmo")
    refuses(f"'olmo'.*{', '.join(MODEL_TYPES)}", source, out, to="nemo2")


def test_baichuans_head_is_normalised_and_the_report_says_so(copy_of, tmp_path, out):
    head = weights(source := copy_of("baichuan"))["lm_head.weight"].bfloat16()
    head[7] = 0
    edit_weights(source, {"lm_head.weight": head})
    result = run(source, out, to="megatron-ranks", dtype="fp32", memory="20KB")
    assert any("lm_head.weight is normalised" in text and "cannot be undone" in text for text in result.report.warnings)
    expected = torch.nn.functional.normalize(head.float())
    torch.testing.assert_close(load_rank(out, "00")["model"]["output_layer.weight"][:101], expected, rtol=3e-7, atol=0)
    (out / "release").rename(out / "iter_0000010")
    (out / "latest_checkpointed_iteration.txt").write_text("10")
    refuses("trained the head without that.*--model-type llama", out, tmp_path / "new" / "back", to="hf")
    assert_same_weights(made(source, tmp_path / "same", to="hf"), source)


def test_gemma2s_four_norms_keep_their_places(shelf, out):
    source, model = weights(shelf["gemma2"].folder), made(shelf["gemma2"].folder, out, to="megatron-ranks")
    for theirs, ours in {
        "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
        "post_attention_layernorm.weight": "self_attention.linear_proj.post_layernorm.weight",
        "pre_feedforward_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
        "post_feedforward_layernorm.weight": "mlp.linear_fc2.post_layernorm.weight",
    }.items():
        assert torch.equal(
            load_rank(model, "00")["model"][f"decoder.layers.1.{ours}"], source[f"model.layers.1.{theirs}"]
        )


def test_gpt2_as_it_was_released_has_no_prefix_and_stores_its_masks(shelf, copy_of, tmp_path, out):
    stored = weights(source := copy_of("gpt2"))
    bare = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    edit_weights(source, dict.fromkeys(stored) | bare | {"h.0.attn.bias": torch.ones(1, 1, 96, 96)})
    result = run(source, tmp_path / "there", to="megatron", tp=2)
    assert result.report.dropped == {"buffer that is derived from the config": ["transformer.h.0.attn.bias"]}
    assert_same_weights(made(tmp_path / "there", out, to="hf"), shelf["gpt2"].folder)
    assert_same_weights(made(source, tmp_path / "same", to="hf"), source)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_experts_that_transformers_stacks_are_taken_apart(shelf, tmp_path, out, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(shelf[name].folder)
    model.save_pretrained(stacked := tmp_path / "stacked", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in weights(stacked)
    assert_same_weights(made(made(stacked, tmp_path / "there", to="megatron", ep=2), out, to="hf"), shelf[name].folder)


def test_a_prediction_layer_that_is_incomplete_is_dropped_and_its_router_bias_keeps_its_bits(copy_of, tmp_path, out):
    bias = weights(source := copy_of("deepseek_v3"))["model.layers.2.mlp.gate.e_score_correction_bias"]
    edit_weights(source, {"model.layers.4.eh_proj.weight": torch.ones(48, 96)})
    result = run(source, there := tmp_path / "there", to="megatron", dtype="bf16", ep=2)
    assert result.report.dropped["multi-token prediction layer"] == ["model.layers.4.eh_proj.weight"]
    assert "A prediction layer lacks model.layers.4.enorm.weight" in " ".join(result.report.warnings)
    assert torch.equal(weights(made(there, out, to="hf"))["model.layers.2.mlp.gate.e_score_correction_bias"], bias)
    assert read_json(out / "config.json")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(
    ("name", "to", "change", "cause"),
    [
        ("phi3", "megatron", {"rope_scaling": {"type": "longrope", "short_factor": [1] * 3}}, "longrope"),
        ("qwen3", "nemo2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ("mistral", "nemo2", {"rope_scaling": {"rope_type": "llama3", **families.LLAMA3}}, "MistralConfig7B"),
        ("mistral", "megatron", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "layer_types"),
        ("gemma", "megatron", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma2", "nemo2", {"layer_types": ["sliding_attention"] * 4}, "layer_types.*regular pattern"),
        ("gemma3_text", "bridge", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gpt2", "megatron", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", "megatron", {"activation_function": "relu"}, "activation_function"),
        ("deepseek_v3", "megatron", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek_v3", "megatron", {"rope_interleave": False}, "rope_interleave"),
        ("mixtral", "megatron", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("chatglm", "nemo2", {"rope_ratio": 16}, "rope_ratio"),
        ("chatglm", "nemo2", {"multi_query_attention": False}, "multi_query_attention"),
        ("baichuan", "nemo2", {"hidden_size": 5120}, "ALiBi"),
        ("baichuan", "nemo2", {"architectures": ["BaiChuanForCausalLM"]}, "first Baichuan"),
    ],
    ids=str,
)
def test_what_the_target_cannot_compute_is_refused_by_name(copy_of, out, name, to, change, cause):
    edit_json((source := copy_of(name)) / "config.json", **change)
    refuses(cause, source, out, to=to)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ["--num-layers 4", "--kv-channels 8", "--num-query-groups 2", "--swiglu", "--norm-epsilon 0.0001"]),
        ("qwen2-sliding", ["--add-qkv-bias", "--window-size 2,0", '--window-attn-skip-freq "[0]*1+[1]*3"']),
        ("nemotron", ["--squared-relu", "--apply-layernorm-1p", "--rotary-percent 0.5", "--disable-bias-linear"]),
        ("deepseek_v3", ['--moe-layer-freq "[0]*1+[1]*3"', "--qk-head-dim 6", "--mscale 0.8", "--num-experts 8"]),
        ("gemma", ["Megatron-LM cannot express Gemma"]),
        ("gemma3_text", ["Megatron-LM cannot express Gemma 3"]),
    ],
)
def test_the_summary_gives_the_flags_or_says_that_there_are_none(shelf, out, name, flags):
    how_to_load = run(shelf[name].folder, out, to="megatron").how_to_load
    assert [flag for flag in flags if flag not in how_to_load] == []
    assert load(out / "release" / "common.pt")["args"].num_layers == 4


def test_a_setting_without_a_flag_is_never_left_out_of_the_line(shelf, out):
    with patch.dict(entries()[Attention].flags) as flags:  # unlike monkeypatch, it restores their order
        del flags["window_size"]
        assert "it has no flag for window_size" in run(shelf["mistral"].folder, out, to="megatron").how_to_load
    assert not hasattr(load(out / "release" / "common.pt")["args"], "no_persist_layer_norm")  # which Bridge needs


@pytest.mark.parametrize("name", ["gemma", "gemma2", "nemotron"])
def test_a_family_that_bridge_has_removed_says_so_when_it_is_planned(shelf, out, name):
    assert "Bridge 0.7 removed" in " ".join(run(shelf[name].folder, out, to="bridge", dry_run=True).report.warnings)


def test_yarn_is_read_from_the_args_that_megatron_lm_has_for_it(shelf, tmp_path, out):
    shutil.rmtree((ranks := made(shelf["llama"].folder, tmp_path / "ranks", to="megatron-ranks")) / "huggingface")
    flags = {"rotary_scaling_factor": 3.0, "mscale": 1.0, "mscale_all_dim": 0.0, "yarn_beta_fast": None}
    edit_args(ranks, position_embedding_type="yarn", rope_scaling_factor=8.0, **flags)
    scaling = read_json(made(ranks, out, to="hf") / "config.json")["rope_scaling"]
    assert (scaling["factor"], scaling["original_max_position_embeddings"]) == (3, 4096)
