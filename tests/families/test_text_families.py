"""What the text families' releases state in spellings of their own, and what cannot be carried."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file
from torch.distributed.checkpoint import FileSystemReader

from ckptflow.families.common.registry import model_of, portable_model
from support.current import case
from support.jobs import made, refuses, run
from support.models import edit_json, read_json, weights


def changed(name, folder, **fields):
    shutil.copytree(case(name) / "hf", folder)
    edit_json(folder / "config.json", **fields)
    return folder


def with_settings(name, folder, **fields):
    shutil.copytree(case(name) / "checkpoint", folder)
    content = yaml.safe_load((file := folder / "iter_0000000" / "run_config.yaml").read_text())
    content["model"].get("transformer", content["model"]).update(fields)
    file.write_text(yaml.safe_dump(content))
    return folder


YARN = {
    "type": "deepseek_yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "mscale": 1,
    "mscale_all_dim": 1,
}
RELEASED = {
    "sarvam_mla": {"rope_scaling": YARN, "head_dim": 576, "num_experts": 16, "num_shared_experts": 2},
    "sarvam_moe": {"num_experts": 16, "num_shared_experts": 2, "use_qkv_bias": True, "rope_theta": 8e6},
    "mimo_v2_flash": {"sliding_window": 128, "sliding_window_size": 128, "attention_chunk_size": 128},
    "ernie4_5_moe": {"moe_layer_interval": 3, "moe_layer_start_index": 4, "moe_layer_end_index": 20},
    "falcon_h1": {"mamba_d_ssm": None, "mamba_expand": 3},
}


@pytest.mark.parametrize("model_type", RELEASED)
def test_a_releases_spelling_is_read_as_transformers_reads_it(model_type):
    saved = transformers.AutoConfig.for_model(model_type, **RELEASED[model_type]).to_dict()
    ours = portable_model({"model_type": model_type} | RELEASED[model_type]).facts
    assert ours.differences(model_of(saved).facts) == {}
    assert ours.differences(model_of({"model_type": model_type}).facts) or ours.sliding_window == 129


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("exaone_moe", {"swiglu_limits": [0, 7, 0, 0]}, "swiglu_limits"),
        ("exaone_moe", {"sliding_windows": [4, 0, 6, 0]}, "sliding_windows"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias"),
        ("hy_v3", {"route_norm": False}, "route_norm"),
        ("beam", {"rope_parameters": {"sliding_attention": None, "full_attention": {"rope_theta": 9}}}, "rope_param"),
        ("mimo_v2_flash", {"hybrid_layer_pattern": [0, 1, 1, 0]}, "layer_types and hybrid_layer_pattern differ"),
        ("mimo_v2_flash", {"swa_head_dim": 8}, "another head_dim"),
        ("falcon_h1", {"projectors_bias": True}, "projectors_bias"),
    ],
)
def test_a_field_that_cannot_be_carried_is_named(tmp_path, out, name, fields, cause):
    refuses(cause, changed(name, tmp_path / "source", **fields), out, to="bridge")


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("beam", {"depth_scaled_residual": False}, "lack depth_scaled_residual"),
        ("exaone_moe", {"swiglu_limits": [0.0, 7.0, 0.0, 0.0]}, "swiglu_limits"),
        ("falcon_h1", {"use_attention": False}, "use_attention = False"),
        ("hy_v3", {}, "several families.*hy_v3"),
        ("sarvam_mla", {}, "several families.*sarvam_mla"),
    ],
)
def test_settings_that_do_not_give_the_family_are_refused(tmp_path, out, name, fields, cause):
    refuses(cause, with_settings(name, tmp_path / "source", **fields), out, to="hf")


def test_mimos_window_as_bridge_imports_it_gives_way_to_the_config(tmp_path, out):
    source = with_settings("mimo_v2_flash", tmp_path / "source", window_size=3)
    made(source, out, to="hf", config=case("mimo_v2_flash") / "hf" / "config.json")
    assert model_of(read_json(out / "config.json")).facts.sliding_window == 4


def test_another_epsilon_in_mambas_norm_is_reported(tmp_path, out):
    result = run(changed("falcon_h1", tmp_path / "source", rms_norm_eps=1e-6), out, to="bridge")
    assert "Mamba's norm is 1e-5" in str(result.report.warnings)


def test_a_tied_head_after_a_hybrid_stack_has_the_state_that_core_asks_for(out):
    def states(folder):
        keys = FileSystemReader(folder / "iter_0000000").read_metadata().state_dict_metadata
        return {key for key in keys if "_extra_state" in key}

    theirs = states(case("falcon_h1_plain") / "checkpoint")
    assert any(key.startswith("output_layer.") for key in theirs)
    assert theirs <= states(made(case("falcon_h1_plain") / "hf", out, to="bridge"))


def test_fill_leaves_the_sources_prediction_layer_behind(out):
    filled = weights(made(source := case("exaone_moe") / "hf", out, fill="random"))
    assert filled.keys() == {name for name in weights(source) if not name.startswith("mtp.")}
    assert read_json(out / "config.json")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(("module", "rows"), [("self_attn.v_proj", 32), ("attention.query_key_value", 128)])
def test_an_adapter_may_name_a_fused_matrix_or_a_part_of_it(tmp_path, out, module, rows):
    (adapter := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [module.partition(".")[2]]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    factors = {"A": torch.full((1, 24), 0.125), "B": torch.full((rows, 1), 0.125)}
    prefixes = [f"base_model.model.model.layers.{layer}.{module}" for layer in (0, 1)]
    stored = {f"{prefix}.lora_{side}.weight": own.clone() for prefix in prefixes for side, own in factors.items()}
    save_file(stored, adapter / "adapter_model.safetensors")
    base = weights(source := case("sarvam_moe") / "hf")
    merged = weights(made(source, out, lora=adapter, dtype="bf16"))
    right = base[name := "model.layers.1.attention.query_key_value.weight"].clone()
    right[-rows:] += 0.125**2
    assert merged.keys() == base.keys()
    assert torch.equal(merged[name], right.bfloat16())


def test_rank_files_keep_a_shared_index_within_its_stage(out):
    refuses("start at layer 1", case("glm_moe_dsa_mtp") / "hf", out, to="megatron-ranks", pp=4)


@pytest.mark.parametrize("name", ["exaone4", "exaone4_5", "gemma3", "gemma4_moe"])
def test_another_epsilon_in_the_norm_after_a_block_is_reported(tmp_path, out, name):
    source = shutil.copytree(case(name) / "hf", tmp_path / "source")
    config = read_json(source / "config.json")
    for epsilon in (1e-5, 1e-6):
        config.get("text_config", config)["rms_norm_eps"] = epsilon
        edit_json(source / "config.json", **config)
        warnings = run(source, out, to="bridge", dry_run=True).report.warnings
        assert ("after a block is 1e-5" in str(warnings)) == (epsilon != 1e-5)
