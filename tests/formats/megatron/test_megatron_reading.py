"""Reading what Megatron and torch wrote."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from safetensors.torch import load_file

from ckptflow import BadInputError
from ckptflow.formats.padding import PADDING_RULE
from support.jobs import made, refuses, run
from support.models import assert_same_weights, edit_json, load_strictly, logits, make_llama, read_json, weights
from support.oracles import largest_difference
from support.ranks import edit_args, edit_ranks, load, load_rank, rank_path

BARE = [f"{family}-dist-tp2" for family in ("llama", "mixtral", "gemma", "nemotron", "qwen2", "qwen3")]
BARE += ["llama-dist-per-layer", "mixtral-dist-singleton"]
WITH_ARGS = ["llama-tied-dist-tp2-pp2", "llama-ranks-tp2-pp2", "llama-tied-ranks-tp2-pp2"]
WITH_ARGS += ["mixtral-ranks-ep2", "mixtral-ranks-tp2-pp2"]
DESCRIBED = [*WITH_ARGS, "llama-bridge", "llama-nemo2"]


@pytest.fixture
def ranks(llama, tmp_path):
    """Rank files at TP 2 and PP 2 that, like Megatron-LM's own, have only their args to describe them."""
    folder = made(llama, tmp_path / "ranks", to="megatron-ranks", tp=2, pp=2)
    shutil.rmtree(folder / "huggingface")
    return folder


@pytest.mark.parametrize("case", BARE + DESCRIBED)
def test_fixtures_convert_to_their_twins_bit_for_bit(fixtures, out, case):
    twin = fixtures / case / "hf"
    run(fixtures / case / "checkpoint", out, to="hf", config=twin / "config.json" if case in BARE else None)
    assert (out / "model.safetensors").read_bytes() == (twin / "model.safetensors").read_bytes()
    assert largest_difference(logits(out), load_file(fixtures / case / "logits.safetensors")["logits"]) < 1e-5


@pytest.mark.parametrize("case", BARE)
def test_a_bare_checkpoint_asks_for_its_config(fixtures, out, case):
    refuses("does not state its architecture.*--config", fixtures / case / "checkpoint", out, to="hf")


def test_a_tied_model_loads_with_its_head_equal_to_the_embedding(fixtures, out):
    model = load_strictly(made(fixtures / "llama-tied-dist-tp2-pp2" / "checkpoint", out, to="hf"))
    assert torch.equal(model.lm_head.weight, weights(out)["model.embed_tokens.weight"])


def test_vocabulary_padding_does_not_reach_the_export(ranks, llama, out):
    def train_the_padding(saved):
        for name in {"embedding.word_embeddings.weight", "output_layer.weight"} & saved["model"].keys():
            saved["model"][name] += 1

    edit_ranks(ranks, train_the_padding, only="01_*")  # 101 tokens in 256 rows: this rank holds only padding
    result = run(ranks, out, to="hf")
    assert_same_weights(out, llama)
    assert read_json(out / "config.json")["vocab_size"] == 101
    assert len(result.report.dropped[PADDING_RULE]) == 2


def test_an_unstated_vocabulary_is_resharded_whole_but_not_exported(ranks, llama, tmp_path, out):
    edit_args(ranks, vocab_size=None)
    resharded = made(ranks, tmp_path / "resharded", tp=1, pp=1)
    assert len(load_rank(resharded, "00")["model"]["output_layer.weight"]) == 256
    for source in (ranks, resharded):
        refuses("vocab_size.*--config", source, out, to="hf")
    assert_same_weights(made(resharded, out, to="hf", config=llama / "config.json"), llama)


@pytest.mark.parametrize("tied", [False, True])
def test_resharding_keeps_rows_that_may_be_more_than_padding(tmp_path, out, tied):
    llama = make_llama(tmp_path / "llama", tie_word_embeddings=tied)
    folder = made(llama, tmp_path / "ranks", to="megatron-ranks")
    shutil.rmtree(folder / "huggingface")
    edit_args(folder, vocab_size=100, tokenizer_type="NullTokenizer", hidden_dropout=0.1)  # row 100 is its last token
    run(folder, out, pp=2, dtype="bf16")
    last_stage = load_rank(out, "00_001")
    table = weights(llama)["model.embed_tokens.weight" if tied else "lm_head.weight"]
    assert torch.equal(last_stage["model"]["output_layer.weight"][:101], table.bfloat16())
    assert (last_stage["args"].hidden_dropout, last_stage["args"].tokenizer_type) == (0.1, "NullTokenizer")
    assert "end-of-document token" in run(out, tmp_path / "hf", to="hf").report.warnings[0]


def test_a_vocabulary_that_padding_cannot_explain_is_not_trusted(tmp_path, out):
    llama = make_llama(tmp_path / "llama", vocab_size=1000)
    folder = made(llama, tmp_path / "ranks", to="megatron-ranks")
    edit_args(folder, vocab_size=50)
    edit_json(small := folder / "huggingface" / "config.json", vocab_size=101)
    refuses("more padding than Megatron adds", folder, out, to="hf")
    assert (
        read_json(made(folder, tmp_path / "cut", to="hf", config=small, allow="config-mismatch") / "config.json")[
            "vocab_size"
        ]
        == 101
    )
    small.unlink()
    refuses("vocab_size.*--config", folder, out, to="hf")


def test_the_rope_defaults_that_megatrons_importer_saves_are_not_believed(ranks, llama, out):
    edit_args(ranks, rotary_base=10000, perform_initialization=False)
    refuses("rope_theta, rope_scaling.*--config", ranks, out, to="hf")
    assert torch.equal(logits(made(ranks, out, to="hf", config=llama / "config.json")), logits(llama))


def test_the_carried_config_follows_the_dtype_of_training(llama, tmp_path, out):
    folder = made(llama, tmp_path / "ranks", to="megatron-ranks", dtype="bf16")
    edit_json(folder / "huggingface" / "config.json", dtype="float16")
    (folder / "release").rename(folder / "iter_0000007")
    (folder / "latest_checkpointed_iteration.txt").write_text("7")
    assert read_json(made(folder, out, to="hf") / "config.json")["dtype"] == "bfloat16"


def test_extra_state_makes_no_difference(ranks, llama, tmp_path):
    def strip(saved):
        saved["model"] = {name: value for name, value in saved["model"].items() if "_extra_state" not in name}

    assert_same_weights(made(ranks, tmp_path / "with", to="hf"), llama)
    edit_ranks(ranks, strip)
    assert_same_weights(made(ranks, tmp_path / "without", to="hf"), llama)


def test_optimizer_state_is_dropped_and_the_user_is_told(ranks, llama, tmp_path, out):
    state = {"optimizer": {"state": {0: {"exp_avg": torch.ones(9)}}}, "rng_state": [np.random.get_state()]}
    edit_ranks(ranks, lambda saved: saved.update(state, iteration=100))
    (ranks / "release").rename(ranks / "iter_0000100")
    (ranks / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf100\r\n")
    result = run(ranks, out, tp=1)
    assert (result.tp, result.pp) == (1, 2)
    assert result.report.dropped["optimizer, scheduler or RNG state"] == ["optimizer", "rng_state"]
    assert any("cannot resume" in warning for warning in result.report.warnings)
    assert "--no-load-optim --no-load-rng" in result.how_to_load
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert "optimizer" not in load_rank(out, "00_000")
    assert_same_weights(made(out, tmp_path / "back", to="hf"), llama)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_dist_with_split_gate_and_up_and_optimizer_keys(llama, tmp_path, out):
    whole = load_rank(made(llama, tmp_path / "ranks", to="megatron-ranks"), "00")["model"]
    state = {"optimizer.state.exp_avg.output_layer.weight": torch.ones(3), "rng_state/shard_0_1": [1]}
    for name, tensor in whole.items():
        if name.endswith("linear_fc1.weight"):
            state[f"{name}_w"], state[f"{name}_v"] = tensor.chunk(2)
        elif "_extra_state" not in name:
            state[name] = tensor
    torch.distributed.checkpoint.save(state, checkpoint_id=(bare := tmp_path / "bare"), no_dist=True)
    torch.save({}, bare / "common.pt")
    (bare / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    result = run(bare, out, to="hf", config=llama / "config.json")
    assert_same_weights(out, llama)
    assert len(result.report.dropped["optimizer, scheduler or RNG state"]) == 2


def test_virtual_stages_with_a_short_last_stage(tmp_path, out):
    llama = make_llama(tmp_path / "ten", num_hidden_layers=10)
    whole = load_rank(made(llama, tmp_path / "whole", to="megatron-ranks"), "00")["model"]
    folder = made(llama, tmp_path / "ranks", to="megatron-ranks", pp=3, last_stage_layers=2)
    for stage, chunks in enumerate([([0, 1], [5, 6]), ([2, 3], [7, 8]), ([4], [9])]):
        saved = load(path := rank_path(folder, f"00_00{stage}"))
        outside = {name: value for name, value in saved.pop("model").items() if ".layers." not in name}
        for chunk, layers in enumerate(chunks):
            saved[f"model{chunk}"] = {
                name.replace(f"layers.{layer}.", f"layers.{local}."): value
                for local, layer in enumerate(layers)
                for name, value in whole.items()
                if f"layers.{layer}." in name
            }
        saved["model1" if stage else "model0"].update(outside)
        saved["args"].virtual_pipeline_model_parallel_size = 2
        torch.save(saved, path)
    assert_same_weights(made(folder, out, to="hf"), llama)


def test_norm_copies_that_differ_by_rounding_are_reported_and_larger_differences_refused(ranks, llama, out):
    name = "decoder.final_layernorm.weight"
    edit_ranks(ranks, lambda saved: saved["model"][name].view(torch.int32)[3].add_(1), only="01_001")
    warning = " ".join(run(ranks, out, to="hf").report.warnings)
    assert f"{name} is not equal to its copy in mp_rank_01_001: 1 of 40 values differ, by up to" in warning
    assert_same_weights(out, llama)
    edit_ranks(ranks, lambda saved: saved["model"][name].zero_(), only="01_001")
    refuses(f"{name} is not equal", ranks, out, to="hf", overwrite=True, validate="none")


def test_a_tied_head_that_is_no_copy_of_the_embedding_is_refused(ranks, out):
    edit_args(ranks, untie_embeddings_and_output_weights=False)
    with pytest.raises(BadInputError, match=r"word_embeddings\.weight is not equal to output_layer\.weight"):
        run(ranks, out, to="hf", validate="none")
    assert not out.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"normalization": "LayerNorm"},
        {"swiglu": False},
        {"rotary_interleaved": True},
        {"apply_layernorm_1p": True},
        {"window_size": (7, 3)},
        {"softmax_scale": 0.1},
        {"quick_geglu": True, "swiglu": False},
        {"no_rope_freq": 4},
        {"position_embedding_type": "none"},
        {"use_mup": True},
        {"tensor_model_parallel_size": "2"},
        {"rotary_base": "high"},
    ],
    ids=str,
)
def test_args_that_no_family_can_express_are_refused_by_name(ranks, llama, out, change):
    edit_args(ranks, **change)
    refuses(next(iter(change)), ranks, out, to="hf")
    refuses(next(iter(change)), ranks, out, to="hf", config=llama / "config.json")


def test_a_fact_that_the_args_do_not_state_is_not_guessed(ranks, llama, out):
    edit_args(ranks, remove=["rotary_base"])
    refuses("rope_theta.*--config", ranks, out, to="hf")
    assert torch.equal(logits(made(ranks, out, to="hf", config=llama / "config.json")), logits(llama))


def test_query_groups_count_only_under_group_query_attention(tmp_path, out):
    llama = make_llama(tmp_path / "mha", num_key_value_heads=8)
    folder = made(llama, tmp_path / "ranks", to="megatron-ranks")
    shutil.rmtree(folder / "huggingface")
    edit_args(folder, num_query_groups=1)
    assert_same_weights(made(folder, out, to="hf"), llama)


@pytest.mark.parametrize("change", [{"rms_norm_eps": 1e-5}, {"vocab_size": 90}, {"tie_word_embeddings": True}], ids=str)
def test_a_config_that_contradicts_the_args_is_refused(ranks, llama, out, change):
    edit_json(llama / "config.json", **change)
    refuses(f"{next(iter(change))} is .* by the checkpoint's own args", ranks, out, config=llama / "config.json")


def test_the_carried_config_follows_a_longer_context_but_not_another_rope(llama, tmp_path, out):
    folder = made(llama, tmp_path / "ranks", to="megatron-ranks")
    edit_args(folder, max_position_embeddings=4096)
    assert read_json(made(folder, out, to="hf") / "config.json")["max_position_embeddings"] == 4096
    edit_args(folder, rotary_base=10**6)
    refuses("rope_theta", folder, out, to="hf", overwrite=True)


@pytest.mark.parametrize("change", [{"rotary_percent": 0.5}, {"window_size": (7, 0)}, {"add_qkv_bias": True}], ids=str)
def test_args_of_another_family_than_the_configs_are_refused(ranks, llama, out, change):
    edit_args(ranks, **change)
    refuses(next(iter(change)), ranks, out, to="hf", config=llama / "config.json")


def test_a_config_of_another_family_than_the_tensors_is_refused(fixtures, out):
    config = fixtures / "llama-dist-tp2" / "hf" / "config.json"
    refuses("no place for .*_layernorm", fixtures / "qwen3-dist-tp2" / "checkpoint", out, config=config)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


RANK_FAULTS = {
    "lacks mp_rank_01_001": lambda folder: shutil.rmtree(folder / "release/mp_rank_01_001"),
    "mp_rank_02_000, which is no part": lambda f: shutil.copytree(
        f / "release/mp_rank_01_000", f / "release/mp_rank_02_000"
    ),
    "mp_rank_01_000/model_optim_rng.pt is cut off": lambda folder: cut_short(rank_path(folder, "01_000")),
    "different saves: iteration": lambda folder: edit_ranks(folder, lambda saved: saved.update(iteration=7), "01_001"),
    "checkpoint_version 0": lambda folder: edit_ranks(folder, lambda saved: saved.pop("checkpoint_version")),
    "legacy Megatron": lambda folder: edit_ranks(folder, lambda saved: saved.update(model={"language_model": {}})),
    "extra.weight": lambda f: edit_ranks(f, lambda saved: saved["model"].update({"extra.weight": torch.ones(2)})),
    "lacks output_layer.weight": lambda f: edit_ranks(f, lambda saved: saved["model"].pop("output_layer.weight", 0)),
    "iter_0000005 is missing": lambda folder: (folder / "latest_checkpointed_iteration.txt").write_text("5"),
    "iteration number": lambda folder: (folder / "latest_checkpointed_iteration.txt").write_text("../x"),
}


@pytest.mark.parametrize("cause", RANK_FAULTS)
def test_broken_rank_files_are_refused(ranks, out, cause):
    RANK_FAULTS[cause](ranks)
    refuses(cause, ranks, out, to="hf")


DIST_FAULTS = {
    "__2_1.distcp is missing": lambda folder: (folder / "__2_1.distcp").unlink(),
    "__1_0.distcp is cut off": lambda folder: cut_short(folder / "__1_0.distcp"),
    r"\.metadata is missing": lambda folder: (folder / ".metadata").unlink(),
    r"\.metadata is cut off": lambda folder: cut_short(folder / ".metadata"),
    "common.pt is missing": lambda folder: (folder / "common.pt").unlink(),
    "zarr": lambda folder: edit_json(folder / "metadata.json", sharded_backend="zarr"),
}


@pytest.mark.parametrize("cause", DIST_FAULTS)
def test_a_broken_torch_dist_is_refused(fixtures, tmp_path, out, cause):
    folder = shutil.copytree(fixtures / WITH_ARGS[0] / "checkpoint", tmp_path / "dist")
    DIST_FAULTS[cause](folder / "iter_0000010")
    refuses(cause, folder, out, to="hf")
