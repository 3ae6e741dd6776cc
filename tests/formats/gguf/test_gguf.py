"""--to gguf gives what llama.cpp's converter gives, and refuses what llama.cpp would compute otherwise."""

import os

import gguf
import numpy as np
import pytest
import torch

from ckptflow import BadInputError
from ckptflow.families.common.llama_cpp import CONFIRMED
from support import current
from support.fp8 import quantise
from support.gguf_models import CONVERTED, FAMILIES, case, contents, make, values
from support.jobs import After, command, interrupt, made, refuses, run
from support.llama_formats import copy_of, other_family
from support.models import edit_json, edit_weights, weights

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture
def source(tmp_path):
    return copy_of(case("qwen3_moe") / "hf", tmp_path)


def test_llama_cpp_runs_every_family_that_is_written():
    assert {*CONFIRMED} == FAMILIES.keys()


@pytest.mark.parametrize("name", CONVERTED)
def test_the_tensors_and_keys_are_the_converters(out, name):
    keys, tensors = contents(made(case(name) / "hf", out, to="gguf", dtype="fp32"))
    their_keys, theirs = contents(case(name) / "model.gguf")
    if table := theirs.pop("rope_freqs.weight", None):
        assert np.allclose(*(np.frombuffer(own[2], "f4") for own in (tensors.pop("rope_freqs.weight"), table)), 1e-6)
    assert tensors == theirs
    # Scores are ranks, and the converter guesses the kind of a token from its look.
    apart = {"general.name", "general.size_label", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"}
    different = {key for key in their_keys.keys() - apart if keys.get(key) != their_keys[key]}
    assert different <= {"tokenizer.ggml.add_sep_token"}
    assert sorted(path.name for path in out.iterdir()) == ["ckptflow.json", "model.gguf"]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("name", CONVERTED)
def test_quantised_bytes_are_the_packages(tmp_path, name, kind):
    result = run(case(name) / "hf", file := tmp_path / "small.gguf", quantize=kind, unit_size=9000, memory="200KB")
    ours = contents(file)[1]
    for own in gguf.GGUFReader(case(name) / "model.gguf").tensors:
        is_matrix = own.data.ndim > 1 and "gate_inp" not in own.name
        stored = "F32" if not is_matrix else "F16" if own.data.shape[-1] % 32 else kind
        if own.name != "rope_freqs.weight":
            theirs = gguf.quantize(own.data, gguf.GGMLQuantizationType[stored])
            assert ours[own.name] == (stored, own.shape.tolist(), theirs.tobytes()), own.name
    assert ("rows do not divide by 32" in str(result.report.warnings)) == (name == "gemma3_text")
    assert (result.dtype, values(file)["general.file_type"]) == (kind.lower(), {"Q8_0": 7, "Q4_0": 2}[kind])


@pytest.mark.parametrize(("dtype", "kind"), [(None, "F32"), ("bf16", "BF16"), ("fp16", "F16")])
def test_vectors_and_routers_are_float32_and_never_rounded(source, out, dtype, kind):
    edit_weights(source, exact := {name: own.float() * 1.0001 for name, own in weights(source).items()})
    tensors = contents(made(source, out, to="gguf", dtype=dtype))[1]
    assert tensors["blk.0.ffn_up_exps.weight"][0] == tensors["token_embd.weight"][0] == kind
    for ours, theirs in {"attn_norm": "input_layernorm", "ffn_gate_inp": "mlp.gate"}.items():
        assert tensors[f"blk.1.{ours}.weight"][2] == exact[f"model.layers.1.{theirs}.weight"].numpy().tobytes()


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "gemma3_text", "phi3"])
def test_from_megatron_and_back_in_transformers(tmp_path, model_type):
    source = make(model_type, tmp_path / "source")
    direct = made(source, tmp_path / "direct.gguf", validate="logits")
    core = made(source, tmp_path / "core", to="bridge", tp=2)
    assert made(core, tmp_path / "back.gguf").read_bytes() == direct.read_bytes()
    if model_type == "deepseek_v3":
        report = run(core, tmp_path / "q.gguf", quantize="q8_0", validate="logits").report
        assert "That step itself moves them" in str(report)


def test_quantised_sources(source, tmp_path):
    quantise(source)
    refuses("Dequantise it with --dtype", source, tmp_path / "model.gguf")
    for number, (folder, options) in enumerate(
        [(source, {}), (current.case("gpt_oss_mxfp4") / "hf", {"exclude": "tok*"})]
    ):
        plain = made(folder, tmp_path / f"plain{number}", dtype="bf16")
        files = [made(own, tmp_path / f"{own.name}.gguf", quantize="q4_0", **options) for own in (folder, plain)]
        assert contents(files[0]) == contents(files[1])


def test_a_prediction_layer_is_left_out(tmp_path):
    source = make("deepseek_v3", tmp_path / "source")
    plain, stored = made(source, tmp_path / "plain.gguf"), weights(source)
    last = {name.replace("layers.1.", "layers.2."): own for name, own in stored.items() if "layers.1." in name}
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), stored["model.norm.weight"])
    own |= {"embed_tokens": stored["model.embed_tokens.weight"], "shared_head.head": stored["lm_head.weight"]}
    own["eh_proj"] = torch.ones(64, 128).bfloat16()
    edit_weights(source, last | {f"model.layers.2.{name}.weight": tensor for name, tensor in own.items()})
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    assert "eh_proj" in str(run(source, file := tmp_path / "model.gguf").report.dropped["multi-token prediction layer"])
    assert file.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize(
    ("model_type", "fields", "match"),
    [
        ("mistral", {"sliding_window": 4}, "sliding_window = 4.*--allow different-arithmetic"),
        ("phi3", {"sliding_window": 4}, "sliding_window = 4"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "dense layers"),
        ("qwen3", {"attention_bias": True}, "attention_bias = True"),
        ("qwen2", {"head_dim": 32}, "head_dim = 32"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling = dynamic"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rope_parameters": YARN}, "mscale"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "dense layers after"),
        ("gemma3_text", {"query_pre_attn_scalar": 24}, "query_pre_attn_scalar = 24, for which it takes 16"),
        ("gemma3_text", {"layer_types": [FULL, SLIDING] * 3}, "layer_types that do not repeat"),
        ("gemma3_text", {"num_hidden_layers": 2}, "none is full_attention"),
        ("gpt_oss", {"layer_types": [FULL] * 2}, "none is sliding_attention"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit = 5"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, out, model_type, fields, match):
    refuses(match, make(model_type, tmp_path / "source", **fields), out, to="gguf")


@pytest.mark.parametrize(
    ("name", "fields", "match"),
    [
        ("gemma3_text", {"num_hidden_layers": 62, "layer_types": None}, "for which it takes 8"),
        ("deepseek_v3", {"num_hidden_layers": 27}, "q_lora_rank with just 27 layers"),
    ],
)
def test_a_depth_that_llama_cpp_takes_for_another_model(tmp_path, out, name, fields, match):
    source = copy_of(case(name) / "hf", tmp_path) if name in CONVERTED else make(name, tmp_path / "source")
    edit_json(source / "config.json", **fields)
    refuses(match, source, out, to="gguf", fill="constant")


def test_other_refusals(source, tmp_path, out):
    refuses("'gemma', and GGUF is written only for .*qwen3", other_family(tmp_path / "gemma", "gemma"), out, to="gguf")
    refuses("--quantize fp8 does not apply to gguf. It is for --to hf", source, out, to="gguf", quantize="fp8")
    refuses("--quantize q8_0 does not apply to hf. It is for --to gguf", source, out, quantize="q8_0")
    refuses("--tp does not apply to gguf", source, out, to="gguf", tp=2)
    refuses("--validate native", source, out, to="gguf", validate="native")
    for written in (made(source, tmp_path / "model.gguf"), made(source, tmp_path / "folder", to="gguf")):
        with pytest.raises(BadInputError, match="a GGUF model, which ckptflow does not read"):
            run(written, out)


def test_a_killed_job_resumes_and_another_process_finds_it_up_to_date(source, tmp_path):
    (source / "additional_chat_templates").mkdir()
    for name in "abcdef":
        (source / "additional_chat_templates" / f"{name}.jinja").write_text(name)
    options, file = {"quantize": "q8_0", "unit_size": 20_000}, tmp_path / "served" / "small.gguf"
    with pytest.raises(KeyboardInterrupt):
        run(source, file, progress=After(100_000, interrupt), **options)
    assert not file.exists()
    assert run(source, file, **options).bytes_reused > 40_000
    assert sorted(path.name for path in file.parent.iterdir()) == ["small.gguf", "small.gguf.ckptflow.json"]
    assert file.read_bytes() == made(source, tmp_path / "whole.gguf", quantize="q8_0").read_bytes()
    again = command("convert", source, file, "--quantize", "Q8_0", "--direct", env=os.environ | {"PYTHONHASHSEED": "1"})
    assert "is up to date" in again.stdout


@pytest.mark.s3
def test_to_s3_and_the_hub(source, tmp_path, s3, hub):
    (source / "LICENSE").write_text("A licence.")
    whole = made(source, tmp_path / "whole.gguf", quantize="q4_0").read_bytes()
    run(source, s3.url("source"))
    for destination in (s3.url("models/small.gguf"), "hf://org/small"):
        options = {"to": "gguf", "quantize": "q4_0", "stream": True, "unit_size": 30_000}
        run(s3.url("source"), destination, **options)
        assert run(s3.url("source"), destination, **options).up_to_date
    assert s3.snapshot("models")["small.gguf"] == whole
    published = hub.files("org/small")
    assert published["model.gguf"] == whole
    assert b"--quantize q4_0" in published["README.md"]
    assert published["LICENSE"] == b"A licence."
