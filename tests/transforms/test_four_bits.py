"""--dtype on MXFP4 and INT4 sources gives what transformers and compressed-tensors give, into every format."""

import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ckptflow import BadInputError
from support import current, families
from support.adapters import assert_same_merge, train
from support.jobs import made, refuses, run, snapshot
from support.llama_formats import copy_of
from support.models import assert_same_weights, edit_json, edit_weights, make_llama, read_json, weights

DOWN, UP = "model.layers.0.mlp.experts.down_proj", "model.layers.1.mlp.up_proj.weight"


def int4_config(**fields):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "symmetric": True} | fields}
    stated = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    return stated | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def pack(folder, dtype=torch.bfloat16, **fields):
    """With compressed-tensors, in place. Returns the weights as it unpacks them."""
    config, restored, changes = int4_config(**fields), weights(folder), {}
    scheme, generator = QuantizationScheme(**config["config_groups"]["group_0"]), torch.Generator().manual_seed(0)
    for name, weight in restored.items():
        if "_proj" in name and name.endswith(".weight"):
            groups = -(-weight.shape[1] // fields.get("group_size", weight.shape[1]))
            scale = (1 + torch.rand(len(weight), groups, generator=generator)) * weight.abs().max() / 12
            packed = PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scale.to(dtype)}, scheme)
            changes |= {name: None} | {name.removesuffix("weight") + part: own for part, own in packed.items()}
            restored[name] = PackedQuantizationCompressor.decompress(packed, scheme)["weight"]
    edit_weights(folder, changes)
    edit_json(folder / "config.json", quantization_config=config)
    return restored


def plain_twin(source, tensors):
    twin = shutil.copytree(source, source.with_name("twin"))
    edit_weights(twin, dict.fromkeys(weights(twin)) | tensors)
    edit_json(twin / "config.json", ["quantization_config"])
    return twin


def weight_files(folder):
    return {name: content for name, content in snapshot(folder).items() if not name.endswith(".json")}


@pytest.fixture
def mxfp4(tmp_path):
    return copy_of(current.case("gpt_oss_mxfp4") / "hf", tmp_path)


@pytest.fixture(params=["mxfp4", "int4"])
def pair(request, tmp_path):
    """A mixture of experts in four bits, and the same as the scheme's own library unpacks it."""
    if request.param == "int4":
        source = families.make("deepseek_v3", tmp_path / "source").folder
        return source, plain_twin(source, pack(source, torch.float32, strategy="group", group_size=2))
    source = request.getfixturevalue("mxfp4")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    return source, plain_twin(source, {name: own.contiguous() for name, own in loaded.state_dict().items()})


def test_every_target_and_cut_gives_the_files_of_the_unpacked_twin(pair, tmp_path):
    cases = [
        {},
        {"to": "hf-bin", "layers": 1, "memory": "64KB"},
        {"to": "bridge", "experts": 2, "unit_size": 20_000},
        {"to": "bridge", "tp": 2, "ep": 2},
        {"layers": "1", "experts": 2, "validate": "logits"},
    ]
    for number, options in enumerate(cases):
        ours, theirs = (made(own, tmp_path / f"{own.name}{number}", dtype="bf16", **options) for own in pair)
        if options.get("to"):
            assert weight_files(ours) == weight_files(theirs) != {}, options
        else:
            assert_same_weights(ours, theirs)
            assert "quantization_config" not in read_json(ours / "config.json")


def test_an_adapter_merges_into_the_unpacked_weights(pair, out):
    source, twin = pair
    stacked = {"target_parameters": ["mlp.experts.down_proj"]}
    trained = train(twin, target_modules=["o_proj"], **stacked)
    run(source, out, lora=trained.adapter, dtype="fp32", validate="logits")
    assert_same_merge(weights(out), weights(trained.merged))


def test_another_format_needs_a_dtype(pair, out):
    refuses("quantised to (MXFP4|INT4) .*Dequantise it with --dtype bf16", pair[0], out, to="bridge")


def test_mxfp4_gives_what_bridge_imported(mxfp4, tmp_path, out):
    theirs = made(current.case("gpt_oss_mxfp4") / "checkpoint", tmp_path / "theirs", to="hf", dtype="bf16")
    assert_same_weights(made(mxfp4, out, dtype="bf16"), theirs)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_every_mxfp4_code_and_scale(mxfp4, out, name, dtype):
    stored = weights(mxfp4)
    blocks, scales = (stored[f"{DOWN}_{part}"] for part in ("blocks", "scales"))
    blocks, scales = (
        (torch.arange(own.numel()) % most).byte().view(own.shape) for own, most in ((blocks, 256), (scales, 253))
    )
    edit_weights(mxfp4, {f"{DOWN}_blocks": blocks, f"{DOWN}_scales": scales})
    ours = weights(made(mxfp4, out, dtype=name))
    assert_same_weights({DOWN: ours[DOWN]}, {DOWN: convert_moe_packed_tensors(blocks, scales, dtype=dtype)})


@pytest.mark.parametrize(("byte", "match"), [(150, f"{DOWN} would hold .* overflow"), (255, "NaN or infinity")])
def test_an_mxfp4_scale_that_gives_no_number_publishes_nothing(mxfp4, out, byte, match):
    edit_weights(mxfp4, {f"{DOWN}_scales": torch.full_like(weights(mxfp4)[f"{DOWN}_scales"], byte)})
    with pytest.raises(BadInputError, match=match):
        run(mxfp4, out, dtype="fp16")
    assert not out.exists()


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({f"{DOWN}_scales": None}, f"{DOWN}_scales is missing"),
        ({f"{DOWN}_blocks": None}, f"{DOWN}_scales, which is neither"),
        ({f"{DOWN}_scales": torch.ones(4, 96, 1)}, "is float32 .*calls for uint8"),
        ({f"{DOWN}_blocks": torch.ones(4, 96, 2, 8).byte()}, "MXFP4 is uint8"),
        ({DOWN: torch.ones(4, 32, 96)}, "has both"),
        ({"model.layers.0.self_attn.o_proj_blocks": torch.ones(96, 2, 16).byte()}, "o_proj_blocks, which is neither"),
    ],
)
def test_mxfp4_that_is_not_understood_is_refused(mxfp4, out, changes, match):
    edit_weights(mxfp4, changes)
    refuses(match, mxfp4, out, dtype="bf16")


@pytest.mark.parametrize(
    ("name", "dtype", "fields"),
    [
        ("bf16", torch.bfloat16, {"strategy": "group", "group_size": 4}),
        ("fp16", torch.float16, {"strategy": "channel"}),
        ("fp32", torch.float32, {"strategy": "group", "group_size": 3, "actorder": "weight"}),
    ],
)
def test_int4_in_rows_that_end_within_a_word(tmp_path, out, name, dtype, fields):
    source = make_llama(tmp_path / "source", hidden_size=24, intermediate_size=60, num_hidden_layers=1)
    restored = {own: weight.to(dtype) for own, weight in pack(source, dtype, **fields).items()}
    assert_same_weights(made(source, out, dtype=name, validate="logits"), restored)
    ranks = made(source, tmp_path / "ranks", dtype=name, to="megatron-ranks", tp=4, memory="8KB")
    assert_same_weights(made(ranks, tmp_path / "back", to="hf"), restored)


def test_int4_that_is_not_understood_is_refused(llama, out):
    pack(llama, strategy="channel")
    stored = weights(llama)
    for match, changes in {
        "weight_scale is missing": {f"{UP}_scale": None},
        r"\[56, 5\], which does not fit": {f"{UP}_scale": torch.ones(56, 5)},
        "weight_shape is missing, or is not": {f"{UP}_shape": torch.tensor([56, 80])},
        "a matrix of int32": {f"{UP}_packed": torch.ones(56, 20).byte()},
        "weight_g_idx, which is neither": {f"{UP}_g_idx": torch.arange(40).int()},
        "weight_zero_point, which is neither": {f"{UP}_zero_point": torch.ones(7, 1).int()},
    }.items():
        edit_weights(llama, dict.fromkeys(weights(llama)) | stored | changes)
        refuses(match, llama, out, dtype="bf16")
    for match, config in {
        "asymmetric packed int4": int4_config(strategy="channel", symmetric=False),
        "packed int8": int4_config(strategy="channel", num_bits=8),
        "actorder group": int4_config(strategy="group", group_size=8, actorder="group"),
        "strategy tensor": int4_config(strategy="tensor"),
        "unpacked int4": int4_config(strategy="channel") | {"format": "naive-quantized"},
        "marlin-24": int4_config(strategy="channel") | {"format": "marlin-24"},
    }.items():
        edit_json(llama / "config.json", quantization_config=config)
        refuses(match, llama, out, dtype="bf16")
