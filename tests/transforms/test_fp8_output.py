"""--quantize fp8 and fp8-channel give torch's bits, which transformers loads, and validation holds to the bound."""

import re

import pytest
import torch
import transformers

from ckptflow import CheckFailedError
from ckptflow.formats.hf import serving
from ckptflow.pipeline.run import validation
from ckptflow.tensors import DType, Zeros
from ckptflow.tensors.operations import ggml_blocks, to_fp8
from support import current, fp8, gguf_models
from support.jobs import After, flip_bit, interrupt, made, refuses, run, snapshot
from support.llama_formats import other_family
from support.models import assert_same_weights, load_strictly, make_llama, read_json, weights

SCHEMES = {"fp8": ("_scale_inv", "modules_to_not_convert"), "fp8-channel": ("_scale", "ignore")}
either = pytest.mark.parametrize("scheme", SCHEMES)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    return make_llama(folder, torch.bfloat16, hidden_size=192, intermediate_size=320, num_hidden_layers=2)


def by_torch(folder, scheme):
    expected = weights(folder)
    for name, weight in weights(folder).items():
        if name.endswith("proj.weight"):
            block = (128, 128) if scheme == "fp8" else (1, weight.shape[1])
            expected[name], expected[name + SCHEMES[scheme][0]] = fp8.to_fp8(weight, block)
    return expected


@either
def test_partial_blocks_from_any_source_and_in_any_shards(uneven, tmp_path, out, scheme):
    result = run(uneven, out, quantize=scheme)
    assert_same_weights(out, by_torch(uneven, scheme))
    assert (
        ("last block is partial" in str(result.report.warnings))
        == ("cannot serve" in result.serving)
        == (scheme == "fp8")
    )
    core = made(uneven, tmp_path / "core", to="megatron-ranks", tp=2)
    options = {"to": "hf", "max_shard_size": "200KB", "unit_size": 50_000, "memory": "100KB", "validate": "logits"}
    assert_same_weights(made(core, shards := tmp_path / "shards", quantize=scheme, **options), out)
    files = read_json(shards / "model.safetensors.index.json")["weight_map"]
    assert all(files[name] == files[name.removesuffix(SCHEMES[scheme][0])] for name in files)


@either
@pytest.mark.parametrize(
    ("model_type", "is_stacked"), [("qwen2", False), ("deepseek_v3", False), ("mixtral", True), ("gpt_oss", False)]
)
def test_transformers_loads_it_within_the_bound(tmp_path, out, model_type, is_stacked, scheme):
    sizes = {"qk_nope_head_dim": 56, "v_head_dim": 8} if model_type == "deepseek_v3" else {"intermediate_size": 256}
    source = gguf_models.make(model_type, tmp_path / "source", **sizes)
    theirs = (model := load_strictly(source)).state_dict()
    if is_stacked:
        model.save_pretrained(source, save_original_format=False)
    run(source, out, quantize=scheme)
    unpacking = (
        {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if scheme != "fp8" else {}
    )
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, dtype=torch.float32, output_loading_info=True, **unpacking
    )
    assert not any(report.values())
    for name, ours in loaded.state_dict().items():
        error = (ours - theirs[name]).abs()
        assert (error <= torch.maximum(theirs[name].abs() / 16.99, theirs[name].abs().max() / 448 / 1024)).all(), name
        assert error.any() == bool(
            re.search(r"proj(_with_mqa)?\.weight" if model_type == "gpt_oss" else "proj(?!.bias)", name)
        )
    left_out = {
        "qwen2": [],
        "deepseek_v3": ["model.layers.1.mlp.gate"],
        "mixtral": [f"model.layers.{layer}.block_sparse_moe.gate" for layer in (0, 1)],
        "gpt_oss": [f"model.layers.{layer}.mlp.{name}" for layer in (0, 1) for name in ("experts", "router")],
    }
    assert read_json(out / "config.json")["quantization_config"][SCHEMES[scheme][1]] == [
        "lm_head",
        *left_out[model_type],
    ]


@pytest.mark.parametrize("name", ["nemotron_h", "gemma3", "minimax_m3_vl", "muse_glimmer"])
def test_transformers_looks_for_no_scale_of_a_module_that_it_renames(out, name):
    made(current.case(name) / "hf", out, quantize="fp8-channel")
    model_class = getattr(transformers, read_json(out / "config.json")["architectures"][0])
    assert not model_class.from_pretrained(out, output_loading_info=True)[1]["missing_keys"]


@either
def test_a_matrix_that_transformers_splits_is_loaded_as_it_was(out, scheme):
    made(source := current.case("sarvam_moe") / "hf", out, quantize=scheme)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    attention = loaded.model.layers[1].self_attn
    joined = torch.cat([own.weight for own in (attention.q_proj, attention.k_proj, attention.v_proj)])
    assert joined.equal(weights(source)["model.layers.1.attention.query_key_value.weight"])


def test_one_scheme_becomes_the_other(uneven, tmp_path, out):
    blocks = made(uneven, tmp_path / "blocks", quantize="fp8")
    plain = made(blocks, tmp_path / "plain", dtype="bf16")
    assert_same_weights(made(blocks, out, quantize="fp8-channel"), by_torch(plain, "fp8-channel"))


def test_refusals(uneven, tmp_path, out):
    for to in ("hf-bin", "megatron"):
        refuses(f"--quantize fp8 does not apply to {to}. It is for --to hf", uneven, out, to=to, quantize="fp8")
    refuses("--validate native cannot judge", uneven, out, quantize="fp8", validate="native")
    refuses("finds no projection", other_family(tmp_path / "gpt2", "gpt2"), out, quantize="fp8")


@pytest.mark.parametrize(
    ("heads", "groups", "shapes", "said"),
    [
        (12, 12, {"up_proj": (768, 64), "down_proj": (64, 768)}, "at TP 1, 2, 3, 6. For"),
        (32, 2, {"q_proj": (4096, 64), "k_proj": (256, 64), "o_proj": (64, 4096)}, "at TP 1, 2, 4, 8, 16, 32. For"),
        (32, 8, {"qkv_proj": (3072, 64)}, "at TP 1, 2, 4. For"),
        (4, 4, {"q_a_proj": (128, 64), "kv_a_proj_with_mqa": (576, 64), "q_b_proj": (768, 128)}, "at TP 1, 2. For"),
        (9, 3, {"q_proj": (576, 576)}, "cannot serve it: layers.0.q_proj .*Use --quantize fp8-channel"),
    ],
)
def test_the_sizes_at_which_blocks_can_be_served(heads, groups, shapes, said):
    matrices = {f"layers.0.{name}.weight": Zeros(DType.BF16, shape) for name, shape in shapes.items()}
    assert re.search(
        said, serving.verdict(matrices, {"num_attention_heads": heads, "num_key_value_heads": groups}, 128)
    )


def test_the_report_gives_the_largest_and_the_mean_error(uneven, out):
    (detail,) = (
        check.detail for check in run(uneven, out, quantize="fp8-channel").report.checks if "quant" in check.name
    )
    stored = weights(out)
    pairs = (
        (own, stored[name].float() * stored[f"{name}_scale"]) for name, own in weights(uneven).items() if "proj" in name
    )
    errors = torch.cat([(own - decoded).abs().flatten() for own, decoded in pairs])
    assert f"the largest error is {errors.max():.3g} and the mean error {errors.mean():.3g}" in detail


@pytest.mark.parametrize(
    ("options", "module", "name", "wrong"),
    [
        ({"quantize": "fp8"}, to_fp8, "START", to_fp8.START + 1),
        ({"quantize": "fp8-channel"}, to_fp8, "scales_for", lambda largest: largest * 0 + 1e4),
        ({"quantize": "q8_0", "to": "gguf"}, ggml_blocks, "BELOW_HALF", 0),
        ({"quantize": "q4_0", "to": "gguf"}, ggml_blocks, "LOW_BITS", 0),
    ],
)
def test_wrong_arithmetic_fails_the_bound(monkeypatch, out, options, module, name, wrong):
    monkeypatch.setattr(module, name, wrong)
    with pytest.raises(CheckFailedError, match=f"times what {options['quantize']} allows"):
        run(gguf_models.case("llama") / "hf", out, **options)
    assert not out.exists()


def test_damage_within_the_bound_is_found_too(monkeypatch, uneven, out):
    def damaging(job, work, *rest, check=validation._check_output):
        file = next(work.staging.files.glob("*.safetensors"))
        flip_bit(file, -sum(own.numel() for name, own in weights(uneven).items() if "proj" in name) - 4)
        return check(job, work, *rest)

    monkeypatch.setattr(validation, "_check_output", damaging)
    with pytest.raises(CheckFailedError, match="has changed in the output"):
        run(uneven, out, quantize="fp8")


def test_a_killed_job_resumes(uneven, tmp_path, out):
    with pytest.raises(KeyboardInterrupt):
        run(uneven, out, quantize="fp8", unit_size=50_000, progress=After(350_000, interrupt))
    assert run(uneven, out, quantize="fp8", unit_size=50_000).bytes_reused > 150_000
    assert snapshot(out) == snapshot(made(uneven, tmp_path / "whole", quantize="fp8"))


@pytest.mark.s3
def test_a_streamed_source_is_read_once(tmp_path, s3, hub):
    source = make_llama(tmp_path / "source", hidden_size=1024, intermediate_size=512, num_hidden_layers=1)
    run(source, s3.url("source"))
    options = {"quantize": "fp8", "stream": True, "unit_size": 1_000_000}
    result = run(s3.url("source"), s3.url("fp8"), validate="none", **options)
    assert result.bytes_downloaded < 1.1 * (source / "model.safetensors").stat().st_size
    run(s3.url("source"), "hf://org/fp8", **options)
    whole = (made(source, tmp_path / "whole", quantize="fp8") / "model.safetensors").read_bytes()
    assert s3.snapshot("fp8")["model.safetensors"] == hub.files("org/fp8")["model.safetensors"] == whole
