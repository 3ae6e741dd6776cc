"""--lora agrees with peft, on adapters that peft saved."""

import pytest
import torch
import transformers

from support import families
from support.adapters import LOADING, assert_same_merge, edit_adapter, outputs, train
from support.fp8 import quantise, rounded
from support.jobs import made, run
from support.models import assert_same_weights, edit_json, edit_weights, load_strictly, make_llama, read_json, weights
from support.tiny import save_tiny

TWO = {"num_hidden_layers": 2}
KINDS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"q_proj": 2, "^model.layers.1.mlp.up_proj": 7},
        "alpha_pattern": {r"layers\.0\..*": 1.5, "proj": 99, "v_proj": 11},
    },
    "some layers": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
    "dora": {"use_dora": True},
    "all biases": {"target_modules": ["q_proj"], "bias": "all"},
    "lora bias": {"bias": "lora_only", "lora_bias": True},
    "saved modules": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm", "input_layernorm"]},
    "trained tokens": {"trainable_token_indices": [33, 5, 6, 100]},
    "pickled": {"saving": {"safe_serialization": False}},
}


def computes_as_trained(folder, trained, auto=transformers.AutoModelForCausalLM):
    load_strictly(folder, auto)
    return torch.allclose(outputs(auto.from_pretrained(folder, **LOADING)), trained.logits, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, torch.float32) for kind in KINDS]
    + [(kind, dtype) for kind in ("plain", "dora", "lora bias") for dtype in (torch.bfloat16, torch.float16)],
)
def test_each_kind_equals_pefts_merge(tmp_path, out, kind, dtype):
    base = make_llama(tmp_path / "base", dtype, attention_bias=True, mlp_bias=True, **TWO)
    trained = train(base, dtype, **KINDS[kind])
    report = run(base, out, lora=trained.adapter).report
    assert_same_merge(weights(out), weights(trained.merged))
    assert read_json(out / "config.json") == read_json(base / "config.json")
    assert "after the job's own arithmetic" in str(report.checks)
    assert ("alpha_pattern match none of its modules: proj." in str(report.warnings)) == (kind == "patterns")


def test_a_wider_dtype_keeps_what_the_sources_would_round_away(tmp_path, out):
    base = make_llama(tmp_path / "base", torch.bfloat16, **TWO)
    trained = train(base, modules_to_save=["norm"])
    assert_same_merge(weights(made(base, out, lora=trained.adapter, dtype="fp32")), weights(trained.merged))


def test_an_fp8_base_is_dequantised_first(llama, tmp_path, out):
    adapter = train(llama).adapter
    twin = made(llama, tmp_path / "twin", dtype="bf16")
    edit_weights(twin, rounded(quantise(llama)))
    assert_same_weights(made(llama, out, lora=adapter, dtype="bf16"), made(twin, tmp_path / "both", lora=adapter))


@pytest.mark.parametrize(
    ("tied", "fields", "stays_tied"),
    [
        (False, {"target_modules": ["embed_tokens", "lm_head"]}, False),
        (False, {"vocabulary": 110}, False),
        (False, {"vocabulary": 110, "target_modules": ["embed_tokens", "lm_head"]}, False),
        (True, {}, True),
        (True, {"target_modules": ["embed_tokens"]}, False),
        (True, {"target_modules": ["lm_head"], "use_dora": True}, False),
        (True, {"target_modules": ["embed_tokens", "lm_head"], "vocabulary": 90}, False),
        (True, {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, True),
        (True, {"modules_to_save": ["lm_head"]}, False),
        (True, {"modules_to_save": ["embed_tokens"], "vocabulary": 110}, False),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        (True, {"vocabulary": 110}, True),
        (True, {"trainable_token_indices": {"embed_tokens": [5, 9]}}, True),
        (
            True,
            {"vocabulary": 110, "trainable_token_indices": [105, 9], "saving": {"save_embedding_layers": True}},
            True,
        ),
    ],
    ids=str,
)
def test_embeddings_and_heads_compute_as_they_were_trained(tmp_path, out, tied, fields, stays_tied):
    base = make_llama(tmp_path / "base", tie_word_embeddings=tied, **TWO)
    trained = train(base, **fields)
    assert computes_as_trained(made(base, out, lora=trained.adapter), trained)
    assert read_json(out / "config.json")["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" in weights(out)) != stays_tied


@pytest.mark.parametrize(
    "fields", [{}, {"use_dora": True}, {"target_modules": ["c_proj", "lm_head", "wpe"]}], ids=["plain", "dora", "mixed"]
)
def test_gpt2s_transposed_weights_without_their_prefix(tmp_path, out, fields):
    base = families.make("gpt2", tmp_path / "base", **TWO).folder
    trained = train(base, **fields)
    stored = weights(base)
    edit_weights(base, dict.fromkeys(stored) | {name.removeprefix("transformer."): t for name, t in stored.items()})
    assert computes_as_trained(made(base, out, lora=trained.adapter), trained)


@pytest.mark.parametrize(
    ("model_type", "stacked", "fields"),
    [
        ("mixtral", False, {}),
        ("mixtral", True, {"use_rslora": True}),
        ("qwen3_moe", False, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("deepseek_v3", False, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("gpt_oss", True, {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}),
        ("gpt_oss", True, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_experts(tmp_path, out, model_type, stacked, fields):
    sizes = TWO | ({"intermediate_size": 64} if model_type == "gpt_oss" else {})  # which makes down_proj square
    sizes |= {"deepseek_v3": {"first_k_dense_replace": 1}, "qwen3_moe": {"mlp_only_layers": []}}.get(model_type, {})
    base = save_tiny(model_type, tmp_path / "base", fields=sizes, save_original_format=not stacked)
    trained = train(base, **fields)
    assert computes_as_trained(made(base, out, lora=trained.adapter, memory="100KB"), trained)
    assert weights(out).keys() == weights(base).keys()


@pytest.mark.parametrize("stacked", [False, True])
def test_older_spellings_of_the_experts_factors(tmp_path, out, stacked):
    base = save_tiny("mixtral", tmp_path / "base", fields=TWO, save_original_format=not stacked)
    trained = train(base, target_modules=[], target_parameters=["experts.down_proj"])

    def pairs(tensors):
        for name in [name for name in tensors if "lora_A" in name]:
            down, up = tensors[name].unflatten(0, (8, 3)), tensors[name.replace("_A", "_B")].unflatten(1, (3, 8))
            yield name, down, up.permute(2, 0, 1)

    def as_in_peft_018(tensors):
        for name, down, up in pairs(tensors):
            tensors |= {name: up.mT.flatten(0, 1), name.replace("_A", "_B"): down.permute(2, 1, 0).flatten(1)}
        return tensors

    def as_in_transformers_4(tensors):
        return {
            name.replace("mlp.experts.lora_A", f"block_sparse_moe.experts.{expert}.w2.lora_{part}"): factor[expert].T
            for name, down, up in pairs(tensors)
            for part, factor in (("A", up), ("B", down))
            for expert in range(8)
        }

    for respell in (as_in_peft_018, as_in_transformers_4):
        edit_adapter(trained.adapter, respell)
        assert computes_as_trained(made(base, out, lora=trained.adapter, overwrite=True), trained)


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen2_vl"])
def test_multimodal_models_whose_names_change_on_loading(tmp_path, out, model_type):
    auto = transformers.AutoModelForImageTextToText
    base = save_tiny(model_type, tmp_path / "base", auto)
    trained = train(base, auto=auto, target_modules=["q_proj", "fc1"], modules_to_save=["lm_head"])
    assert computes_as_trained(made(base, out, lora=trained.adapter), trained, auto)
    ours, theirs = (load_strictly(folder, auto).state_dict() for folder in (out, trained.merged))
    assert_same_merge(ours, theirs)


def test_transformers_is_asked_for_names_that_follow_no_common_rule(tmp_path, out):
    base = save_tiny("exaone", tmp_path / "base", fields=TWO)
    assert "transformer.h.0.mlp.c_proj.weight" in weights(base)
    trained = train(base)
    assert_same_merge(weights(made(base, out, lora=trained.adapter)), weights(trained.merged))


def test_an_encoder_decoder(tmp_path, out):
    base = save_tiny("t5", tmp_path / "base", transformers.AutoModelForSeq2SeqLM, {"num_layers": 2})
    trained = train(base, auto=transformers.AutoModelForSeq2SeqLM, target_modules=["q", "v", "wo"])
    assert_same_merge(weights(made(base, out, lora=trained.adapter)), weights(trained.merged))


def test_fan_in_fan_out_is_ignored_for_linear_layers_as_peft_does(tmp_path, out):
    base = make_llama(tmp_path / "base", hidden_size=48, **TWO)
    trained = train(base, target_modules=["q_proj"])
    edit_json(trained.adapter / "adapter_config.json", fan_in_fan_out=True, unheard_of=None, runtime_config={"a": 1})
    assert_same_merge(weights(made(base, out, lora=trained.adapter)), weights(trained.merged))
