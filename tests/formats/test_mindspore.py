"""MindSpore's .ckpt, read from what MindSpore saved, and written as it would be."""

import shutil
import zlib

import pytest
import torch
import yaml
from safetensors.torch import load_file

from ckptflow.containers import protobuf_ckpt
from support.jobs import After, flip_bit, interrupt, made, refuses, run, snapshot
from support.llama_formats import SCALED, copy_of, other_family, plain_llama, unpack
from support.models import assert_same_weights, logits, read_json

DTYPES = ("fp32", "fp16", "bf16")
OLD = ("old-layout", "old-layout-gqa")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return unpack("mindspore", tmp_path_factory.mktemp("mindspore"))


@pytest.fixture
def hints(samples):
    return {"config": samples / "fp16" / "hf" / "config.json", "to": "hf"}


def field(key, content):
    length, varint = len(content), b""
    while length > 127:
        length, varint = length >> 7, varint + bytes([length & 127 | 128])
    return bytes([key]) + varint + bytes([length]) + content


def record(name, sizes, dtype, content):
    """`sizes` is encoded already."""
    return field(10, field(10, name) + field(18, sizes + field(18, dtype) + field(26, content)))


@pytest.mark.parametrize("case", [*DTYPES, "qkv-concat"])
def test_the_samples_become_their_hugging_face_twins(samples, out, case):
    twin = samples / case / "hf"
    result = run(samples / case / "checkpoint" / "model.ckpt", out, to="hf", config=twin / "config.json", memory="4KB")
    assert ("give --fused-order stacked" in str(result.report.warnings)) == (case == "qkv-concat")
    assert_same_weights(out, twin)
    assert read_json(out / "config.json") == read_json(twin / "config.json")


@pytest.mark.parametrize("name", ["crc-and-notes", "sliced.ckpt", "model.safetensors"])
def test_the_variants(samples, hints, out, name):
    refuses("crc-and-notes.ckpt, sliced.ckpt. Choose one", samples / "fp16" / "variants", out, **hints)
    result = run(samples / "fp16" / "variants", out, checkpoint_name=name, **hints)
    assert_same_weights(out, samples / "fp16" / "hf")
    assert ("epoch_num" in result.report.model_dump_json()) == (name == "crc-and-notes")


def test_a_lone_safetensors_file_is_known_by_its_names(samples, hints, tmp_path, out):
    (tmp_path / "lone").mkdir()
    shutil.copy(samples / "fp16" / "variants" / "model.safetensors", tmp_path / "lone")
    assert_same_weights(made(tmp_path / "lone", out, **hints), samples / "fp16" / "hf")


@pytest.mark.parametrize("case", OLD)
def test_the_old_rotary_layout(samples, tmp_path, out, case):
    old = samples / case / "checkpoint"
    options = {"config": old / "params.json", "old_rotary_layout": True}
    result = run(old / "model.ckpt", tmp_path / "new.ckpt", **options)
    assert (tmp_path / "new.ckpt").read_bytes() == (samples / case / "expected" / "model.ckpt").read_bytes()
    assert any("rope_theta is 10000.0" in warning for warning in result.report.warnings)
    assert_same_weights(made(old, out, to="hf", **options), samples / case / "hf")
    torch.testing.assert_close(
        logits(out), load_file(samples / case / "logits.safetensors")["logits"], atol=1e-5, rtol=0
    )


def test_fused_sizes_are_measured_where_params_leaves_them_out(samples, tmp_path, out):
    (params := tmp_path / "params.json").write_text('{"dim": 48, "n_heads": 6, "rope_theta": 5e6, "norm_eps": 1e-5}')
    run(samples / "qkv-concat" / "checkpoint", out, to="hf", config=params)
    assert torch.equal(logits(out), logits(samples / "qkv-concat" / "hf"))


@pytest.mark.parametrize("case", DTYPES)
def test_the_file_is_the_one_that_mindspore_saves(samples, out, case):
    run(samples / case / "hf", out, to="mindspore", unit_size=10_000)
    assert (out / "model.ckpt").read_bytes() == (samples / case / "checkpoint" / "model.ckpt").read_bytes()


def test_large_tensors_are_sliced_as_mindspore_slices_them(samples, out, monkeypatch):
    monkeypatch.setattr(protobuf_ckpt, "SLICE", 2048)
    run(samples / "fp16" / "hf", out, to="mindspore")
    assert (out / "model.ckpt").read_bytes() == (samples / "fp16" / "variants" / "sliced.ckpt").read_bytes()


@pytest.mark.parametrize("unit_size", [10_000, 1 << 30])
def test_the_crc_trailer_is_written_on_request_and_kept(samples, tmp_path, out, monkeypatch, unit_size):
    monkeypatch.setattr(protobuf_ckpt, "SLICE", 2048)
    records = (samples / "fp16" / "variants" / "sliced.ckpt").read_bytes()
    expected = records + b"crc_num" + zlib.crc32(records).to_bytes(10, "big")
    file = made(samples / "fp16" / "hf", tmp_path / "a.ckpt", to="mindspore", crc=True, unit_size=unit_size)
    assert file.read_bytes() == made(file, tmp_path / "b.ckpt").read_bytes() == expected
    refuses("--crc does not apply to hf", file, out, to="hf", crc=True)


def test_the_crc_covers_what_an_interrupted_run_wrote(samples, tmp_path):
    job, options = (samples / "fp32" / "hf", tmp_path / "a.ckpt", 10_000), {"to": "mindspore", "crc": True}
    with pytest.raises(KeyboardInterrupt):
        run(*job, After(100_000, interrupt), **options)
    assert run(*job, **options).bytes_reused > 0
    content = (tmp_path / "a.ckpt").read_bytes()
    assert int.from_bytes(content[-10:], "big") == zlib.crc32(content[:-17])


def test_a_source_that_fails_its_crc_is_refused(samples, hints, tmp_path, out):
    file = copy_of(samples / "fp16" / "variants", tmp_path) / "crc-and-notes.ckpt"
    assert "crc" in [check.name for check in run(file, tmp_path / "sound", **hints).report.checks]
    flip_bit(file, 1000)
    out.parent.mkdir()
    refuses("fails its own CRC", file, out, **hints)


def test_the_yaml_alone_describes_the_model(tmp_path, out):
    scaling = SCALED | {"factor": 32, "original_max_position_embeddings": 16}
    start = plain_llama(
        tmp_path / "llama", rope_scaling=scaling, attention_bias=True, rms_norm_eps=1e-6, pad_token_id=2
    )
    file = tmp_path / "yi.ckpt"
    assert f"{file}.yaml" in run(start, file, to="mindspore").how_to_load
    fields = yaml.safe_load((tmp_path / "yi.ckpt.yaml").read_text())["model"]["model_config"]
    assert (fields["rms_norm_eps"], fields["pad_token_id"], repr(fields["scaling_factor"]["factor"])) == (
        1e-6,
        -1,
        "32.0",
    )

    back = made(file, tmp_path / "back", to="hf")
    assert snapshot(back) | {"config.json": b""} == snapshot(start) | {"config.json": b""}
    (tmp_path / "yi.ckpt.yaml").write_text((text := (tmp_path / "yi.ckpt.yaml").read_text()).replace("5000.0", "7.0"))
    refuses("rope_theta is 5000.0 in .*config.json, but 7.0 by .*yi.ckpt.yaml", file, out, to="hf")
    shutil.rmtree(tmp_path / "yi.ckpt.huggingface")
    (tmp_path / "job.yaml").write_text(text)
    assert torch.equal(logits(made(file, out, to="hf", config=tmp_path / "job.yaml")), logits(start))


def test_what_a_live_trainer_saved_gives_mindformers_logits(samples, out):
    case = samples / "qkv-concat" / "trainer"
    run(case / "model.ckpt", out, to="hf", config=case / "params.json")
    assert read_json(out / "config.json")["model_type"] == "qwen2"
    torch.testing.assert_close(logits(out), load_file(case / "logits.safetensors")["logits"], atol=1e-4, rtol=0)


def test_training_state_is_dropped_by_rule(samples, hints, tmp_path, out):
    file = copy_of(samples / "fp16" / "checkpoint", tmp_path) / "model.ckpt"
    extra = record(b"adam_m.model.norm_out.weight", field(10, b"\x02\x03"), b"Float32", bytes(24))
    file.write_bytes(file.read_bytes() + extra + record(b"global_step", b"\x08\x00", b"Int32", bytes(4)))
    assert any("optimizer state" in warning for warning in run(file, out, **hints).report.warnings)
    assert_same_weights(out, samples / "fp16" / "hf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "cut off or damaged"),
        (lambda content: content[: content.index(b"lm_head") - 5], "lacks lm_head.weight"),
        (lambda content: content + record(b"x", b"\x08\x04", b"Float16", bytes(6)), "x has 6 bytes.*needs 8"),
        (lambda content: content + record(b"x", b"\x08\x04", b"Float16", bytes(10)), "x has 10 bytes.*needs 8"),
        (lambda content: content + record(b"x", b"\x08\x04", b"Float16", bytes(8)), "no place for x"),
        (lambda content: content + record(b"x", b"\x08\x04", b"Int4", bytes(4)), "dtype 'Int4'"),
        (lambda content: content + field(10, field(10, b"x") + field(26, b"")), "x in .* is a hash table"),
        (lambda content: content * 2, "embedding_weight twice"),
        (lambda content: b"\xd8\x5e\x3a\x7f" + content, "is encrypted"),
        (lambda _content: b"version https://git-lfs", "LFS pointer"),
        (lambda _content: b"", "It is empty"),
    ],
)
def test_a_broken_file_is_refused(samples, hints, tmp_path, out, damage, message):
    (tmp_path / "bad.ckpt").write_bytes(damage((samples / "fp16" / "checkpoint" / "model.ckpt").read_bytes()))
    refuses(message, tmp_path / "bad.ckpt", out, **hints)


def test_what_the_source_leaves_open_is_asked_for(samples, hints, tmp_path, out):
    refuses("does not state its architecture.*--config", samples / "fp16" / "checkpoint", out, to="hf")
    refuses("has the shape", samples / "old-layout" / "checkpoint", out, **hints)
    refuses("--old-rotary-layout does not apply", samples / "fp16" / "hf", out, old_rotary_layout=True)
    shutil.copytree(samples / "fp16" / "checkpoint", tmp_path / "run" / "rank_0")
    refuses("rank folders", tmp_path / "run", out, **hints)


def test_what_mindformers_cannot_run_is_refused_by_name(llama, tmp_path, out):
    refuses("cannot express this model's head_dim = 6", llama, out, to="mindspore")
    refuses("sliding_window = 8", other_family(tmp_path / "a", "mistral", sliding_window=8), out, to="mindspore")
    dynamic = plain_llama(tmp_path / "b", rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    refuses("rope_scaling = dynamic", dynamic, out, to="mindspore")
    refuses("float64.*--dtype", plain_llama(tmp_path / "c", torch.float64), out, to="mindspore")
    refuses("--tp does not apply", dynamic, out, to="mindspore", tp=2)


def test_layers_and_dtype(samples, hints, tmp_path, out):
    options = {"layers": "1-1", "dtype": "bf16"}
    run(samples / "qkv-concat" / "checkpoint", out, config=hints["config"], **options)
    back = made(made(out, tmp_path / "meta", to="meta", tp=2), tmp_path / "back", to="hf")
    assert_same_weights(back, made(samples / "qkv-concat" / "hf", tmp_path / "cut", **options))
