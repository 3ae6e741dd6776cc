"""--dtype on an FP8 source gives what torch gives, in every scheme and into every format."""

import json
import re
import shutil

import pytest
import torch
import transformers

from ckptflow import BadInputError
from support import families
from support.fp8 import BLOCK, blocked, compressed, quantise, rounded
from support.jobs import made, refuses, run, snapshot
from support.llama_formats import plain_llama
from support.models import assert_same_weights, edit_json, edit_weights, make_llama, read_json, weights
from support.tiny import save_tiny

UP = "model.layers.1.mlp.up_proj.weight"
ROWS, WHOLE = (1, None), (None, None)
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
MODELOPT_BLOCKS = MODELOPT | {"quant_algo": "fp8_pb_wo"}
PACKED = {"model.layers.0.mlp.up_proj.weight": torch.ones(56, 40, dtype=torch.uint8)}


def with_gaps(scale):
    return scale[:, None, :, None]


def exponents(scale):
    return (scale.log2().ceil() + 127).byte()


SCHEMES = {
    "block": {},
    "bf16 scales": {"store": torch.Tensor.bfloat16},
    "ue8m0 as floats": {"config": blocked(scale_fmt="ue8m0"), "store": lambda scale: scale.log2().ceil().exp2()},
    "ue8m0": {"config": blocked(scale_fmt="ue8m0"), "store": lambda s: exponents(s).view(torch.float8_e8m0fnu)},
    "mxfp8": {"config": {"quant_method": "mxfp8"}, "block": (1, 32), "store": exponents},
    "usual block": {"config": {"quant_method": "fp8"}, "block": (128, 128)},
    "tensor": {"config": {"quant_method": "fp8"}, "block": WHOLE, "suffix": "_scale", "store": torch.squeeze},
    "no block": {"config": blocked() | {"weight_block_size": None}, "block": WHOLE, "store": torch.squeeze},
    "fbgemm": {"config": {"quant_method": "fbgemm_fp8"}, "block": ROWS, "suffix": "_scale"},
    "channel": {"config": compressed("channel"), "block": ROWS, "suffix": "_scale", "store": torch.Tensor.half},
    "flat channel": {"config": compressed("channel"), "block": ROWS, "suffix": "_scale", "store": torch.flatten},
    "compressed tensor": {"config": compressed("tensor"), "block": WHOLE, "suffix": "_scale", "store": torch.flatten},
    "compressed block": {"config": compressed("block", block_structure=list(BLOCK)), "suffix": "_scale"},
    "compressed group": {"config": compressed("group", group_size=8), "block": (1, 8), "suffix": "_scale"},
    "modelopt": {"config": MODELOPT, "block": WHOLE, "suffix": "_scale", "store": torch.squeeze},
    "modelopt, even blocks": {"config": MODELOPT_BLOCKS, "block": (4, 8), "suffix": "_scale", "store": with_gaps},
    "modelopt, mx": {"config": MODELOPT | {"quant_algo": "MXFP8"}, "block": (1, 32), "store": exponents},
    "modelopt, mixed": {"config": MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "block": ROWS, "suffix": "_scale"},
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_gives_torchs_bits(llama, out, scheme):
    config = read_json(llama / "config.json")
    restored = quantise(llama, **SCHEMES[scheme])
    assert_same_weights(made(llama, out, dtype="bf16"), rounded(restored))
    assert read_json(out / "config.json") == config | {"dtype": "bfloat16", "rope_theta": 5000.0}


@pytest.mark.parametrize("config", [MODELOPT_BLOCKS, None], ids=["modelopt", "no config"])
def test_blocks_of_128_need_no_stated_size(tmp_path, out, config):
    source = make_llama(tmp_path / "source", hidden_size=136, intermediate_size=256, num_hidden_layers=1)
    restored = quantise(source, block=(128, 128), suffix="_scale", store=with_gaps if config else torch.clone)
    edit_json(source / "config.json", quantization_config=config)
    assert_same_weights(made(source, out, dtype="bf16", validate="logits"), rounded(restored))


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("fp32", torch.float32)])
def test_other_dtypes(llama, out, name, dtype):
    restored = quantise(llama)
    assert_same_weights(made(llama, out, dtype=name), rounded(restored, dtype))


def test_transformers_dequantises_to_the_same_bits(tmp_path, out):
    source = save_tiny("qwen3_moe", tmp_path / "source", fields={"moe_intermediate_size": 32, "num_hidden_layers": 2})
    quantise(source, block=(16, 16))
    theirs, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
        for folder in (source, made(source, out, dtype="bf16"))
    )
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"to": "hf-bin"},
        {"to": "megatron"},
        {"to": "megatron-ranks", "tp": 4, "pp": 2, "memory": "64KB"},
        {"to": "bridge"},
        {"to": "nemo2"},
        {"to": "nemo", "tp": 2},
        {"to": "meta", "tp": 2},
        {"to": "mindspore", "layers": "1,3", "unit_size": 20_000},
    ],
    ids=lambda options: options["to"],
)
def test_every_format_gets_the_files_of_the_dequantised_twin(tmp_path, options):
    source = plain_llama(tmp_path / "source")
    twin = shutil.copytree(source, tmp_path / "twin")
    edit_weights(twin, quantise(source))
    ours, theirs = (
        made(folder, tmp_path / f"from-{folder.name}" / "out", dtype="bf16", **options) for folder in (source, twin)
    )
    assert snapshot(ours.parent).keys() == snapshot(theirs.parent).keys()
    assert [n for n, content in snapshot(ours.parent).items() if content != snapshot(theirs.parent)[n]] in (
        [],
        ["out.ckptflow.json"],
    )


def test_deepseek_with_its_prediction_layer(tmp_path, out):
    source = families.make("deepseek_v3", tmp_path / "source").folder
    last = {name.replace("layers.3.", "layers.4."): t for name, t in weights(source).items() if "layers.3." in name}
    edit_weights(source, last | {"model.layers.4.eh_proj.weight": torch.randn(48, 96)})
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    exact = quantise(source, chosen=lambda name, _: "_proj" in name and "eh_proj" not in name)
    restored, routers = rounded(exact), {name: tensor for name, tensor in exact.items() if ".gate." in name}
    assert_same_weights(made(source, out, dtype="bf16", max_shard_size="20KB"), restored | routers)
    ranks = made(source, tmp_path / "ranks", to="megatron-ranks", dtype="bf16", tp=2, ep=2)
    back = made(ranks, tmp_path / "back", to="hf")
    assert_same_weights(back, {name: tensor for name, tensor in restored.items() if "layers.4." not in name})
    cut = {"experts": 4, "layers": "0,2"}
    assert_same_weights(made(source, tmp_path / "cut", dtype="bf16", **cut), made(out, tmp_path / "twin", **cut))


@pytest.mark.parametrize("scheme", ["block", "fbgemm", "tensor"])
def test_stacked_experts(tmp_path, out, scheme):
    source = save_tiny(
        "qwen3_moe",
        tmp_path / "source",
        fields={"num_hidden_layers": 2, "mlp_only_layers": []},
        save_original_format=False,
    )
    restored = rounded(quantise(source, **SCHEMES[scheme]))
    assert restored["model.layers.1.mlp.experts.gate_up_proj"].dim() == 3
    kept = {name: t[:3] if re.search(r"experts\.|gate\.", name) else t for name, t in restored.items()}
    assert_same_weights(made(source, out, dtype="bf16", experts=3), kept)


def test_all_that_belongs_to_the_scheme_goes_by_a_named_rule(llama, out):
    restored = quantise(llama, **SCHEMES["modelopt"])
    extra = [
        "mlp.up_proj.input_scale",
        "mlp.down_proj.activation_scale",
        "self_attn.k_proj.k_scale",
        "self_attn.v_scale",
    ]
    edit_weights(llama, {f"model.layers.0.{name}": torch.tensor(0.5) for name in extra})
    edit_json(llama / "config.json", ["quantization_config"], inner={"quantization_config": MODELOPT, "kept": 1})
    (llama / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    dropped = str(run(llama, out, dtype="bf16").report.dropped)
    assert_same_weights(out, rounded(restored))
    assert all(words in dropped for words in ("FP8 weight scale", "activations or of the KV cache", "hf_quant_config"))
    assert read_json(out / "config.json")["inner"] == {"kept": 1}
    assert not (out / "hf_quant_config.json").exists()


def test_a_part_with_a_quantiser_of_its_own_is_cast(llama, out):
    edit_json(llama / "config.json", codec_config={"quantization_config": {"codebooks": 8}})
    assert read_json(made(llama, out, dtype="bf16") / "config.json")["codec_config"]["quantization_config"]


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"layers": 2}, {}, {"to": "megatron"}], ids=str)
@pytest.mark.parametrize(
    "stale", [blocked(), {"quant_method": "bitsandbytes", "load_in_4bit": True}], ids=["fp8", "bnb"]
)
def test_a_config_left_over_from_a_quantised_model_goes(llama, tmp_path, out, stale, options):
    clean = made(llama, tmp_path / "clean", **options)
    edit_json(llama / "config.json", quantization_config=stale)
    (llama / "hf_quant_config.json").write_text("{}")
    assert "quantization_config, hf_quant_config.json is stale" in str(run(llama, out, **options).report.warnings)
    assert snapshot(out) == snapshot(clean)


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        ({"quant_method": "bitnet", "quantization_mode": "online"}, {}),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, {}),
        (compressed("channel", "dense"), {f"{UP}_scale": torch.ones(56, 1)}),
        ({"quant_method": "bitsandbytes"}, {UP: torch.ones(560, 1).bfloat16(), f"{UP}.absmax": torch.ones(35)}),
    ],
    ids=["online", "cache", "fake", "packed in floats"],
)
def test_a_config_that_is_true_of_floats_stays(llama, out, config, tensors):
    edit_weights(llama, tensors)
    edit_json(llama / "config.json", quantization_config=config)
    assert read_json(made(llama, out, layers=2) / "config.json")["quantization_config"] == config


def test_fp8_in_an_unknown_scheme_is_not_called_something_else(llama, out):
    quantise(llama, {"quant_method": "quark"})
    refuses("weights are FP8, but its quantization_config describes quark", llama, out, dtype="bf16")


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({f"{UP}_scale_inv": None}, f"{UP} is FP8, but has no scale"),
        ({UP: None}, f"{UP}_scale_inv, which is neither an FP8 weight nor the scale of one"),
        ({UP: torch.ones(56, 40)}, "dequantised already"),
        ({UP: torch.ones(56, 20, dtype=torch.int8)}, "packed FP4"),
        ({UP: torch.ones(56, 20, dtype=torch.int8), f"{UP}_scale_inv": None}, f"{UP}, which is neither"),
        ({f"{UP}_scale": torch.ones(1)}, "more than one scale"),
        ({f"{UP}_zero_point": torch.ones(1)}, f"{UP}_zero_point"),
        ({f"{UP}_scale_inv": torch.ones(3, 4)}, r"shape \[3, 4\].*calls for \[4, 4\] for blocks of \[16, 12\]"),
        ({f"{UP}_scale_inv": torch.ones(1, 1)}, r"shape \[1, 1\]"),
        ({f"{UP}_scale_inv": torch.ones(56, 1)}, r"shape \[56, 1\]"),
        ({f"{UP}_scale_inv": torch.ones(4, 4, dtype=torch.int32)}, "is int32"),
    ],
)
def test_a_missing_spare_or_misshapen_scale_is_refused(llama, out, changes, match):
    quantise(llama)
    edit_weights(llama, changes)
    refuses(match, llama, out, dtype="bf16")


def test_other_schemes_are_refused_by_name(llama, out):
    schemes = [
        ("GPTQ", {"quant_method": "gptq"}),
        ("AWQ", {"quant_method": "awq"}),
        ("bitsandbytes", {"quant_method": "bitsandbytes"}),
        ("bitsandbytes", {"load_in_4bit": True}),
        ("quark", {"quant_method": "quark"}),
        ("fp4 experts", blocked(expert_dtype="fp4")),
        ("ModelOpt's NVFP4", MODELOPT | {"quant_algo": "NVFP4"}),
        ("nvfp4-pack-quantized", compressed("group", "nvfp4-pack-quantized", num_bits=4)),
        ("int8", compressed("channel", "naive-quantized", type="int")),
        ("asymmetric", compressed("channel", symmetric=False)),
        ("transform_config", compressed("channel") | {"transform_config": {"config_groups": {"R1": {}}}}),
        ("sparse-24", compressed("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}),
        ("weight_block_size", blocked((0, 4))),
    ]
    edit_weights(llama, PACKED)
    refuses("a scheme that its config does not name .*up_proj.weight is uint8", llama, out, dtype="bf16")
    for name, config in schemes:
        edit_json(llama / "config.json", quantization_config=config)
        refuses(name, llama, out, dtype="bf16")
        refuses(name, llama, out, to="megatron")
    edit_json(llama / "config.json", ["quantization_config"], text_config={"quantization_config": schemes[0][1]})
    refuses("GPTQ", llama, out, dtype="bf16")


@pytest.mark.parametrize("to", ["megatron", "nemo"])
def test_another_format_needs_a_dtype(llama, out, to):
    quantise(llama)
    refuses("FP8.*Dequantise it with --dtype bf16", llama, out, to=to)


def test_overflow_to_fp16_names_the_weight_and_publishes_nothing(tmp_path, out):
    source = make_llama(tmp_path / "source")
    quantise(source)
    edit_weights(source, {f"{UP}_scale_inv": torch.full((4, 4), 5000.0)})
    with pytest.raises(BadInputError, match=f"{UP} would hold .* overflow"):
        run(source, out, dtype="fp16")
    assert not out.exists()


def test_a_derived_buffer_goes_as_from_a_plain_source(llama, out):
    restored = quantise(llama)
    edit_weights(llama, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)})
    assert_same_weights(made(llama, out, dtype="bf16"), rounded(restored))
