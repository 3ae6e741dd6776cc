"""What is written for Megatron, as torch reads it. tests/slow runs it in Megatron-Core itself."""

import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint

from support.jobs import made, refuses, run, snapshot
from support.models import (
    SIDE_FILES,
    assert_same_weights,
    edit_json,
    edit_weights,
    logits,
    make_llama,
    read_json,
    weights,
)
from support.ranks import load, load_rank

BOTH = ["megatron", "megatron-ranks"]
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def real_weights(model):
    return {name: value for name, value in model.items() if "_extra_state" not in name}


def test_rank_files_equal_those_of_the_fixture(fixtures, out):
    case = fixtures / "llama-ranks-tp2-pp2"
    run(case / "hf", out, to="megatron-ranks", tp=2, pp=2, vocab_multiple=64)
    for rank in ("00_000", "00_001", "01_000", "01_001"):
        path = case / f"checkpoint/iter_0000010/mp_rank_{rank}/model_optim_rng.pt"
        theirs, ours = load(path), load_rank(out, rank)
        assert ours["model"].keys() == theirs["model"].keys()
        assert_same_weights(real_weights(ours["model"]), real_weights(theirs["model"]))
        ours, theirs = vars(ours["args"]), vars(theirs["args"])
        assert ours.keys() - theirs.keys() == {"norm_epsilon", "apply_layernorm_1p"}  # older spellings
        differing = {name for name in ours if ours[name] != theirs.get(name, ours[name])}
        assert differing == {"tokenizer_type", "bias_swiglu_fusion"}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_dist_equals_what_megatron_saved(fixtures, out):
    def read(folder):
        entries = torch.distributed.checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {key: torch.full(entry.size, torch.nan) for key, entry in entries.items() if hasattr(entry, "size")}
        torch.distributed.checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)
        return tensors, {key: {(c.offsets, c.sizes) for c in getattr(e, "chunks", ())} for key, e in entries.items()}

    case = fixtures / "llama-tied-dist-tp2-pp2"
    run(case / "hf", out, to="megatron", tp=2, pp=2, vocab_multiple=64)
    (ours, our_chunks), (theirs, their_chunks) = read(out / "release"), read(case / "checkpoint/iter_0000010")
    assert_same_weights(ours, theirs)
    assert {key: our_chunks[key] for key in their_chunks} == their_chunks


def test_fewer_key_value_heads_than_ranks(llama, tmp_path, out):
    source = weights(llama)
    q, k, v = (source[f"model.layers.1.self_attn.{name}_proj.weight"] for name in "qkv")
    run(llama, out, to="megatron-ranks", tp=4)
    shards = [
        load_rank(out, f"0{rank}")["model"]["decoder.layers.1.self_attention.linear_qkv.weight"] for rank in range(4)
    ]
    assert torch.equal(torch.cat(shards), torch.cat([q[:24], k[:6], v[:6], q[24:], k[6:], v[6:]]))
    assert_same_weights(made(out, tmp_path / "back", to="hf"), llama)


@pytest.mark.parametrize("parameter", ["weight", "bias"])
def test_each_rank_holds_its_half_of_gate_then_its_half_of_up(tmp_path, out, parameter):
    llama = make_llama(tmp_path / "biased", attention_bias=True, mlp_bias=True)
    gate, up = (weights(llama)[f"model.layers.0.mlp.{name}_proj.{parameter}"] for name in ("gate", "up"))
    one = made(llama, tmp_path / "one", to="megatron-ranks")
    run(one, out, tp=2)
    name = f"decoder.layers.0.mlp.linear_fc1.{parameter}"
    assert torch.equal(load_rank(out, "01")["model"][name], torch.cat([gate[28:], up[28:]]))
    merged = made(out, tmp_path / "merged", tp=1)
    assert torch.equal(load_rank(merged, "00")["model"][name], torch.cat([gate, up]))
    assert snapshot(merged) == snapshot(one)


def test_each_stage_counts_its_layers_from_zero(llama, out):
    second = load_rank(made(llama, out, to="megatron-ranks", pp=2), "00_001")["model"]
    assert {name.split(".")[2] for name in second if ".layers." in name} == {"0", "1"}
    for local, layer in enumerate((2, 3)):
        expected = weights(llama)[f"model.layers.{layer}.mlp.down_proj.weight"]
        assert torch.equal(second[f"decoder.layers.{local}.mlp.linear_fc2.weight"], expected)


@pytest.mark.parametrize("to", BOTH)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "layout", [{}, {"tp": 2, "pp": 2}, {"tp": 8, "pp": 4}, {"pp": 2, "first_stage_layers": 1}], ids=str
)
def test_the_way_back_needs_no_config_and_loses_nothing(tmp_path, out, to, tied, layout):
    llama = make_llama(tmp_path / "llama", torch.bfloat16, tie_word_embeddings=tied)
    edit_weights(
        llama, {"model.norm.weight": torch.full((40,), 1e30, dtype=torch.bfloat16)}
    )  # float16 has no such value
    run(made(llama, tmp_path / "there", to=to, **layout), out, to="hf")
    assert snapshot(out) == snapshot(llama)
    assert SIDE_FILES.keys() < snapshot(out).keys()


@pytest.mark.parametrize("to", BOTH)
def test_the_bytes_depend_on_neither_memory_nor_units_nor_source_shards(llama, tmp_path, out, to):
    expected = snapshot(made(llama, tmp_path / "plain", to=to, tp=2, pp=2))
    sharded = make_llama(tmp_path / "sharded", max_shard_size="30KB")
    assert snapshot(made(sharded, out, to=to, tp=2, pp=2, memory="20KB", unit_size=7000)) == expected
    for archive in out.rglob("*.pt"):
        assert zipfile.ZipFile(archive).testzip() is None


@pytest.mark.parametrize(
    ("scaling", "args", "flags"),
    [
        ({"type": "linear", "factor": 4.0}, {"rotary_seq_len_interpolation_factor": 4}, "interpolation-factor 4"),
        ({"rope_type": "llama3", **LLAMA3}, {"use_rope_scaling": True, "rope_scaling_factor": 32}, "scaling-factor 32"),
    ],
)
def test_rope_scaling_goes_there_and_back(llama, tmp_path, out, scaling, args, flags):
    edit_json(llama / "config.json", rope_parameters={"rope_theta": 500000.0}, max_position_embeddings=131072)
    unscaled = logits(llama)
    edit_json(llama / "config.json", remove=["rope_parameters"], rope_theta=500000.0, rope_scaling=scaling)
    assert not torch.equal(logits(llama), unscaled)
    there = tmp_path / "there"
    assert flags in run(llama, there, to="megatron").how_to_load
    assert args.items() <= vars(load(there / "release" / "common.pt")["args"]).items()
    assert read_json(made(there, out, to="hf") / "config.json")["rope_scaling"] == scaling
    shutil.rmtree(there / "huggingface")
    assert torch.equal(logits(made(there, tmp_path / "from-args", to="hf")), logits(llama))


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("rope_scaling.*longrope", {"rope_scaling": {"type": "longrope", "factor": 2.0}}),
        ("rope_scaling.*llama3", {"rope_scaling": {"rope_type": "llama3", **LLAMA3, "high_freq_factor": 8.0}}),
        ("partial_rotary_factor", {"rope_parameters": {"rope_theta": 5000.0, "partial_rotary_factor": 0.5}}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("sliding_window", {"sliding_window": 4}),
        ("auto_map", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("bitnet", {"quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"}}),
        ("model_type is 'gpt_neox'", {"model_type": "gpt_neox"}),
        ("rms_norm_eps is .1e-5., but should be a valid number", {"rms_norm_eps": "1e-5"}),
    ],
)
def test_a_config_field_that_cannot_be_carried_is_refused_by_name(llama, out, cause, change):
    edit_json(llama / "config.json", **change)
    refuses(cause, llama, out, to="megatron")


def test_harmless_spellings_are_accepted(llama, out):
    edit_json(llama / "config.json", hidden_act="swish", quantization_config=None, sliding_window=None)
    assert run(llama, out, to="megatron", layers="0,2").layers == 2


def test_a_rope_factor_that_no_flag_can_give_is_pointed_out(llama, out):
    edit_json(llama / "config.json", rope_scaling={"type": "linear", "factor": 2.5})
    assert "takes only whole numbers" in run(llama, out, to="megatron").report.warnings[0]


def test_attention_bias_without_mlp_bias_is_refused(tmp_path, out):
    refuses("attention_bias and mlp_bias", make_llama(tmp_path / "a", attention_bias=True), out, to="megatron")


def test_every_tensor_is_mapped_or_dropped_by_a_named_rule(llama, out):
    buffer = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_weights(llama, {buffer: torch.ones(3), "model.layers.0.self_attn.qkv_proj.weight": torch.ones(72, 40)})
    refuses("no place for model.layers.0.self_attn.qkv_proj.weight", llama, out, to="megatron")
    edit_weights(llama, {"model.layers.0.self_attn.qkv_proj.weight": None})
    assert run(llama, out, to="megatron").report.dropped == {"buffer that is derived from the config": [buffer]}


@pytest.mark.parametrize("stored", ["both", "head only"])
def test_a_tied_model_may_store_its_head(tmp_path, out, stored):
    llama = make_llama(tmp_path / "tied", tie_word_embeddings=True)
    expected, embedding = snapshot(made(llama, tmp_path / "plain", to="megatron")), "model.embed_tokens.weight"
    edit_weights(llama, {"lm_head.weight": weights(llama)[embedding]} | ({} if stored == "both" else {embedding: None}))
    assert snapshot(made(llama, out, to="megatron")) == expected


@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.down_proj"])
def test_mixed_dtypes_in_one_megatron_tensor_need_a_dtype(llama, out, name):
    name = f"model.layers.1.{name}.weight"
    edit_weights(llama, {name: weights(llama)[name].bfloat16()})
    refuses("--dtype", llama, out, to="megatron")
    assert run(llama, out, to="megatron", dtype="bf16").dtype == "bfloat16"


@pytest.mark.parametrize(
    ("cause", "layout"),
    [
        ("TP 3 does not divide the 8 attention heads. This model allows --tp 1, 2, 4, 8", {"tp": 3}),
        ("PP 3 does not divide the 4 layers", {"pp": 3}),
        ("PP 8 does not divide", {"pp": 8}),
        ("leave 0 of the 4 layers", {"pp": 2, "first_stage_layers": 4}),
        ("need --pp 2", {"last_stage_layers": 4}),
    ],
)
@pytest.mark.parametrize("to", BOTH)
def test_impossible_layouts_are_refused(llama, out, to, cause, layout):
    refuses(cause, llama, out, to=to, **layout)


def test_tp_must_suit_the_groups_and_the_mlp(tmp_path, out):
    llama = make_llama(
        tmp_path / "a", hidden_size=48, num_attention_heads=12, num_key_value_heads=4, intermediate_size=50
    )
    refuses("neither divides the 4 key/value heads", llama, out, to="megatron", tp=6)
    refuses("intermediate_size", llama, out, to="megatron", tp=4)


def test_the_layout_is_the_sources_only_when_the_format_stays(fixtures, tmp_path):
    source = fixtures / "llama-ranks-tp2-pp2" / "checkpoint"
    same, other = run(source, tmp_path / "same"), run(source, tmp_path / "other", to="megatron")
    assert (same.format, same.tp, same.pp, other.tp, other.pp) == ("megatron-ranks", 2, 2, 1, 1)
