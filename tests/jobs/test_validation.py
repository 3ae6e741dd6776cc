"""Validation fails when staged files are wrong, and nothing is published then."""

import pytest
import torch

from ckptflow import CheckFailedError
from ckptflow.formats.partition import Partition
from ckptflow.models import Rule
from ckptflow.pipeline import validation
from support.jobs import flip_bit, made, run, snapshot
from support.models import edit_json, edit_weights, make_llama, weights
from support.ranks import load_rank, rank_path


@pytest.fixture
def tamper(monkeypatch):
    """Changes the staged files between writing and validating."""

    def install(change):
        def validate(job, work):
            change(work.staging.files)
            return original(job, work)

        original = validation.validate
        monkeypatch.setattr(validation, "validate", validate)

    return install


def flip_in(path, tensor):
    flip_bit(path, path.read_bytes().index(tensor.contiguous().numpy().tobytes()))


def fails(match, source, out, **options):
    with pytest.raises(CheckFailedError, match=match):
        run(source, out, **options)
    assert list(out.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("to", "file"),
    [
        ("hf", "model.safetensors"),
        ("megatron", "release/__0_0.distcp"),
        ("megatron-ranks", "release/mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_one_flipped_bit_is_found_and_placed(llama, out, tamper, to, file):
    name = "model.layers.2.self_attn.v_proj.weight"
    tamper(lambda staged: flip_in(staged / file, weights(llama)[name][7, 3:]))
    fails(rf"{name}: 1 of 480 values differ, by up to .*, first at \[7, 3\]", llama, out, to=to, memory="8KB")


@pytest.mark.parametrize(
    ("name", "rank"), [("output_layer.weight", "00_001"), ("decoder.final_layernorm.weight", "01_001")]
)
def test_every_copy_of_a_tensor_is_checked(tmp_path, out, tamper, name, rank):
    tamper(lambda staged: flip_in(rank_path(staged, rank), load_rank(staged, rank)["model"][name][:9]))
    llama = make_llama(tmp_path / "tied", tie_word_embeddings=True)
    fails(name, llama, out, to="megatron-ranks", tp=2, pp=2)


def test_padding_must_be_zero(llama, out, tamper):
    def spoil(staged):
        last_row = weights(llama)["lm_head.weight"][-1].numpy().tobytes()
        flip_bit(path := rank_path(staged, "00"), path.read_bytes().index(last_row) + len(last_row))

    tamper(spoil)
    fails("padding of output_layer.weight", llama, out, to="megatron-ranks")


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("rms_norm_eps", lambda staged: edit_json(staged / "config.json", rms_norm_eps=1e-2)),
        ("lm_head.weight", lambda staged: edit_weights(staged, {"lm_head.weight": None})),
        ("spare tensors: extra", lambda staged: edit_weights(staged, {"extra": torch.ones(1)})),
        ("is float16", lambda staged: edit_weights(staged, {"model.norm.weight": torch.ones(40).half()})),
        ("LICENSE", lambda staged: (staged / "LICENSE").unlink()),
        ("tokenizer.json", lambda staged: flip_bit(staged / "tokenizer.json", 3)),
        ("outside its tensors", lambda staged: flip_bit(staged / "model.safetensors", 35)),
    ],
)
def test_a_damaged_structure_is_found(llama, out, tamper, cause, change):
    tamper(change)
    fails(cause, llama, out)


def test_a_writer_that_swaps_keys_and_values_is_caught(llama, out, monkeypatch):
    fuse = Rule.fuse
    monkeypatch.setattr(Rule, "fuse", lambda rule, parts: fuse(rule, parts[:1] + parts[:0:-1]))
    fails("k_proj", llama, out, to="megatron")


def test_a_writer_that_cuts_a_gated_matrix_as_one_block_is_caught(llama, out, monkeypatch):
    shard = Partition.shard
    monkeypatch.setattr(Partition, "shard", lambda rule, *rest: shard(Partition(rule.axis), *rest))
    fails("gate_proj", llama, out, to="megatron-ranks", tp=2)


def test_the_old_content_survives_a_failed_overwrite(llama, out, tamper):
    before = snapshot(made(llama, out, layers=1), but=None)
    tamper(lambda staged: flip_bit(staged / "model.safetensors", -1))
    with pytest.raises(CheckFailedError):
        run(llama, out, overwrite=True)
    assert snapshot(out, but=None) == before


def test_a_published_output_that_fails_a_later_validation_is_called_so(llama, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ckptflow.tensors.casting.convert", lambda _node, _source, bits: bits.fill(0))
        run(llama, out, dtype="bf16", validate="none")
    with pytest.raises(CheckFailedError, match=f"An earlier run published it: delete {out}"):
        run(llama, out, dtype="bf16")


def test_nan_equals_itself(llama, out):
    edit_weights(llama, {"model.norm.weight": torch.full((40,), torch.nan)})
    assert [check.name for check in run(llama, out, to="megatron", dtype="bf16").report.checks] == [
        "structure",
        "bytes",
    ]
