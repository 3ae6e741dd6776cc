"""Validation fails when staged files are wrong, and nothing is published then."""

import pytest
import torch

from ckptflow import BadInputError, CheckFailedError
from ckptflow.model import Rule
from ckptflow.model.partition import Partition
from support.jobs import flip_bit, made, run, snapshot
from support.models import edit_json, edit_weights, make_llama, weights
from support.mutations import fails, tamper
from support.ranks import load_rank, rank_path


def flip_in(path, tensor):
    flip_bit(path, path.read_bytes().index(tensor.contiguous().numpy().tobytes()))


@pytest.mark.parametrize(
    ("to", "file"),
    [
        ("hf", "model.safetensors"),
        ("megatron", "release/__0_0.distcp"),
        ("megatron-ranks", "release/mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_one_flipped_bit_is_found_and_placed(llama, out, monkeypatch, to, file):
    name = "model.layers.2.self_attn.v_proj.weight"
    tamper(monkeypatch, lambda staged: flip_in(staged / file, weights(llama)[name][7, 3:]))
    fails(rf"{name}: 1 of 480 values differ, by up to .*, first at \[7, 3\]", llama, out, to=to, memory="8KB")


@pytest.mark.parametrize(
    ("name", "rank"), [("output_layer.weight", "00_001"), ("decoder.final_layernorm.weight", "01_001")]
)
def test_every_copy_of_a_tensor_is_checked(tmp_path, out, monkeypatch, name, rank):
    tamper(monkeypatch, lambda staged: flip_in(rank_path(staged, rank), load_rank(staged, rank)["model"][name][:9]))
    llama = make_llama(tmp_path / "tied", tie_word_embeddings=True)
    fails(name, llama, out, to="megatron-ranks", tp=2, pp=2)


def test_padding_must_be_zero(llama, out, monkeypatch):
    def spoil(staged):
        last_row = weights(llama)["lm_head.weight"][-1].numpy().tobytes()
        flip_bit(path := rank_path(staged, "00"), path.read_bytes().index(last_row) + len(last_row))

    tamper(monkeypatch, spoil)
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
def test_a_damaged_structure_is_found(llama, out, monkeypatch, cause, change):
    tamper(monkeypatch, change)
    fails(cause, llama, out)


def test_a_writer_that_swaps_keys_and_values_is_caught(llama, out, monkeypatch):
    fuse = Rule.fuse
    monkeypatch.setattr(
        Rule, "fuse", lambda rule, members, block: fuse(rule, [own[:1] + own[:0:-1] for own in members], block)
    )
    fails("k_proj", llama, out, to="megatron")


def test_a_writer_that_cuts_a_gated_matrix_as_one_block_is_caught(llama, out, monkeypatch):
    shard = Partition.shard
    monkeypatch.setattr(Partition, "shard", lambda rule, *rest: shard(Partition(rule.axis), *rest))
    fails("gate_proj", llama, out, to="megatron-ranks", tp=2)


def test_the_old_content_survives_a_failed_overwrite(llama, out, monkeypatch):
    before = snapshot(made(llama, out, layers=1), but=None)
    tamper(monkeypatch, lambda staged: flip_bit(staged / "model.safetensors", -1))
    with pytest.raises(CheckFailedError):
        run(llama, out, overwrite=True)
    assert snapshot(out, but=None) == before


def test_a_published_output_that_fails_a_later_validation_is_called_so(llama, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ckptflow.tensors.casting.convert", lambda _node, _source, bits: bits.fill(0))
        run(llama, out, dtype="bf16", validate="none")
    with pytest.raises(CheckFailedError, match=f"An earlier run published it: delete {out}"):
        run(llama, out, dtype="bf16")


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_nan_and_infinity_are_refused_and_equal_themselves_if_allowed(llama, out, value, dtype):
    largest = torch.finfo(dtype).max
    spoiled, extreme = (torch.tensor([*[1.0] * 38, -last, 1.0], dtype=dtype) for last in (value, largest))
    edit_weights(llama, {"model.norm.weight": spoiled, "model.layers.0.input_layernorm.weight": extreme})
    assert_not_finite("model.norm.weight", llama, out)
    report = run(llama, out, allow="non-finite").report
    assert ([check.name for check in report.checks], report.allowed) == (["structure", "bytes"], ["non-finite"])


def assert_not_finite(names, source, out, **options):
    with pytest.raises(BadInputError, match=f"NaN or infinity in {names}, as .*--allow non-finite"):
        run(source, out, **options)
    assert not out.exists()


@pytest.mark.parametrize("kind", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_nan_is_found_in_fp8(llama, out, kind):
    every = torch.arange(256, dtype=torch.uint8)
    is_finite = every.view(dtype := getattr(torch, f"float8_{kind}")).float().isfinite()
    odd = {f"odd.{code}": every[code : code + 1].view(dtype) for code in every[~is_finite].tolist()}
    edit_weights(llama, {"finite": every[is_finite].view(dtype), **odd})
    assert_not_finite(", ".join(sorted(odd)), llama, out)


@pytest.mark.parametrize("to", ["hf", "megatron-ranks"])
def test_nan_is_refused_without_validation_and_on_a_rerun(llama, out, to):
    edit_weights(llama, {"model.norm.weight": torch.full((40,), torch.nan)})
    for _ in ("written", "staged already"):
        assert_not_finite("model.norm.weight", llama, out, to=to, validate="none")
    for level in ("none", "bytes"):
        for _ in ("checked", "up to date"):
            report = run(llama, out, to=to, validate=level, allow="non-finite").report
            assert (report.allowed, str(report.warnings).count("NaN")) == (["non-finite"], 1)
        with pytest.raises(BadInputError, match="--allow non-finite"):
            run(llama, out, to=to, validate=level)


@pytest.mark.parametrize("level", ["none", "bytes"])
def test_masks_and_bounds_may_be_infinite_but_not_nan(llama, out, level):
    low = torch.tensor(-torch.inf)
    masks = {"attn.masked_bias": low, "causal_mask": low.expand(3, 3), "proj.input_min": low, "proj.output_max": -low}
    edit_weights(llama, masks | {"mask_token": low.expand(2), "attn_mask": low * 0})
    assert_not_finite("attn_mask, mask_token", llama, out, validate=level)
    edit_weights(llama, {"mask_token": None, "attn_mask": None})
    assert "NaN" not in str(run(llama, out, validate=level).report.warnings)
