"""`.nemo` to `.nemo`, judged by what NeMo itself saved at each layout."""

import gzip
import io
import os
import random
import shutil
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from ckptflow import BadInputError
from ckptflow.containers.tar import tar_gzip
from ckptflow.storage import Storage
from ckptflow.storage.opening import open_location
from support import nemo
from support.jobs import After, interrupt, made, refuses, run
from support.nemo import LAYOUTS, assert_same_weights, edited, opened, saved

QKV = "model.language_model.encoder.layers.0.self_attention.query_key_value.weight"
NORM = "model.language_model.encoder.layers.0.input_layernorm.weight"
EMBEDDING = "model.language_model.embedding.word_embeddings.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "made" / "out.nemo"


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "source" / "copy.nemo"


def rows(archive, name=EMBEDDING):
    return torch.cat([state[name] for state in opened(archive).ranks.values() if name in state])


@pytest.mark.parametrize("model", LAYOUTS)
def test_each_layout_gives_each_other_layout_as_nemo_saved_it(model, tmp_path):
    for tp, pp in LAYOUTS[model]:
        expected = opened(saved(model, tp, pp))
        for source in (saved(model, *layout) for layout in LAYOUTS[model] if layout != (tp, pp)):
            level = "bytes" if source == saved(model, 2, 1) else "none"
            found = opened(made(source, tmp_path / f"{tp}{pp}{source.name}", tp=tp, pp=pp, validate=level))
            assert_same_weights(found, expected)
            assert found.config == expected.config


def test_the_layout_stays_by_default_and_a_folder_gets_one_archive(tmp_path):
    output = made(saved("t5", 1, 4), tmp_path / "folder")
    assert_same_weights(opened(output / "model.nemo"), opened(saved("t5", 1, 4)))
    assert_same_weights(opened(made(output, tmp_path / "again.nemo", pp=1)), opened(saved("t5")))


def test_a_gzipped_archive_is_read_without_unpacking(out, tmp_path):
    assert_same_weights(opened(made(saved("gpt_gzip", 2, 1), out, tp=4)), opened(saved("gpt", 4, 1)))
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_any_range_of_a_gzipped_file_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_gzip, "STEP", 3000)
    monkeypatch.setattr(tar_gzip, "MOST_STATES", 8)
    chance = random.Random(1)
    content = b"".join(chance.choice([chance.randbytes(9000), bytes(20000)]) for _ in range(40))
    (tmp_path / "x").write_bytes(gzip.compress(content[:200_000]) + gzip.compress(content[200_000:]) + bytes(700))
    storage = Storage(tmp_path)
    file = tar_gzip.opened(storage, open_location(storage, str(tmp_path)).find("x"))
    assert storage.read(file) == content
    for start in (chance.randrange(len(content) - 30000) for _ in range(100)):
        size = chance.randrange(30000)
        assert storage.read(file, start, size) == content[start : start + size]


def test_an_unpacked_archive_is_read(tmp_path, out):
    with tarfile.open(saved("bert", 2, 2)) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    assert_same_weights(opened(made(tmp_path / "unpacked", out, tp=1, pp=1)), opened(saved("bert")))


def test_zarr_gives_rank_files_with_the_names_that_nemo_needs(out):
    found, expected = opened(made(saved("llama_zarr", 2, 2), out, tp=4, pp=1)), opened(saved("llama", 4, 1))
    assert_same_weights(found, expected, extra_state=False)
    assert all(found.ranks[path].keys() == state.keys() for path, state in expected.ranks.items())


def test_a_gated_bias_in_zarr_is_in_the_order_of_the_ranks(copy, out):
    files, bias = nemo.members(saved("llama_zarr", 2, 2)), torch.arange(4 * 48.0).view(4, 2, 24)
    folder = "model_weights/model.decoder.layers.mlp.linear_fc1.bias"
    files[f"{folder}/.zarray"] = b'{"chunks":[1,24],"shape":[4,48],"dtype":"<f4","order":"C","zarr_format":2}'
    files |= {f"{folder}/{layer}.{rank}": bias[layer, rank].numpy().tobytes() for layer in range(4) for rank in (0, 1)}
    for rank, state in enumerate(opened(made(nemo.pack(files, copy), out, pp=1)).ranks.values()):
        assert torch.equal(state["model.decoder.layers.3.mlp.linear_fc1.bias"], bias[3, rank])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_dist_within_an_archive(tmp_path, copy, out):
    (state,), stacked = opened(saved("llama")).ranks.values(), {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and ".layers.0." in name:
            layers = [state[name.replace(".0.", f".{layer}.")] for layer in range(4)]
            stacked[name.replace(".0.", ".")] = torch.stack(layers)
        elif isinstance(value, torch.Tensor) and ".layers." not in name:
            stacked[name] = value
    stacked["model.decoder.layers.mlp.linear_fc1._extra_state/shard_0_4"] = io.BytesIO(b"")
    dcp.save(stacked, checkpoint_id=tmp_path / "weights", no_dist=True)
    files = {name: content for name, content in nemo.members(saved("llama")).items() if not name.endswith(".ckpt")}
    files |= {f"model_weights/{path.name}": path.read_bytes() for path in (tmp_path / "weights").iterdir()}
    files["model_weights/metadata.json"] = b'{"sharded_backend": "torch_dist"}'
    found = opened(made(nemo.pack(files, copy), out, tp=2, pp=2))
    assert_same_weights(found, opened(saved("llama", 2, 2)), extra_state=False)


def test_unknown_fields_and_members_survive(copy, out):
    odd = {"note": "1e-5", "rate": 1e-7, "day": "2020-01-01", "deep": [{"é": None}], "tiny": "no"}
    files = nemo.members(saved("gpt")) | {"notes/readme.txt": b"kept", "empty": b""}
    files[nemo.CONFIG] += "odd: {note: '1e-5', rate: 1e-7, day: 2020-01-01, deep: [é: null], tiny: 'no'}\n".encode()
    written = nemo.members(made(nemo.pack(files, copy), out, tp=2))
    assert (written["notes/readme.txt"], written["empty"]) == (b"kept", b"")
    assert yaml.safe_load(written[nemo.CONFIG])["odd"] == odd
    assert b"'1e-5'" in written[nemo.CONFIG]


def test_the_prefixes_of_o2_and_compile_are_removed(copy, out):
    def wrap(_path, state):
        for name in [*state]:
            state[name.replace("model.", "model.module._orig_mod.", 1)] = state.pop(name)

    found = opened(made(edited(saved("gpt_bf16", 2, 1), copy, ranks=wrap), out, tp=1))
    assert_same_weights(found, opened(saved("gpt_bf16")))


@pytest.mark.parametrize("model", ["gpt_legacy", "t5_v11"])
def test_the_legacy_order_can_be_given_by_hand(model, copy, out):
    def forget(fields):
        for section in (fields, fields.get("encoder", {}), fields.get("decoder", {})):
            section.pop("megatron_legacy", None)

    found = opened(made(edited(saved(model, 2, 1), copy, forget), out, tp=4, megatron_legacy=True))
    assert_same_weights(found, opened(saved(model, 4, 1)))
    assert found.config == opened(saved(model, 4, 1)).config


def test_an_old_t5_config_has_one_set_of_fields_for_both_stacks(copy, out):
    def flatten(fields):
        fields.update(fields.pop("encoder") | fields.pop("decoder"))

    assert_same_weights(opened(made(edited(saved("t5_v11"), copy, flatten), out, tp=4)), opened(saved("t5_v11", 4, 1)))


def test_trained_padding_rows_are_kept_as_far_as_there_is_room(copy, out):
    source = edited(saved("gpt", 2, 1), copy, ranks=lambda _path, state: state[EMBEDDING].add_(1))
    found = rows(made(source, out, tp=4))
    assert torch.equal(found[:80], rows(source))
    assert not found[80:].any()


def test_the_divisor_can_change(out):
    made(saved("gpt"), out, tp=2, vocab_multiple=64)
    assert (len(rows(out)), opened(out).config["make_vocab_size_divisible_by"]) == (128, 64)


def test_no_row_is_lost_when_the_tokenizer_cannot_be_counted(copy, out, tmp_path):
    def from_the_hub(fields):
        fields["tokenizer"] = {"library": "huggingface", "type": "org/name"}

    source = edited(saved("bert", 2, 1), copy, from_the_hub)
    assert "cannot be counted" in str(run(source, out, tp=1).report.warnings)
    assert (len(rows(out)), opened(out).config["make_vocab_size_divisible_by"]) == (80, 80)
    assert_same_weights(
        opened(made(source, tmp_path / "4.nemo", tp=4)), opened(made(saved("bert"), tmp_path / "b.nemo", tp=4))
    )
    made(edited(saved("gpt", 2, 1), copy, from_the_hub), out, tp=1, overwrite=True)
    assert (len(rows(out)), opened(out).config["override_vocab_size"]) == (80, 80)


def test_a_tokenizer_outside_the_archive_stays_there(copy, out):
    source = edited(saved("t5"), copy, lambda fields: fields["tokenizer"].update(model="/data/spm.model"))
    assert "outside the archive" in str(run(source, out, tp=2).report.warnings)
    assert opened(out).config["tokenizer"]["model"] == "/data/spm.model"
    assert_same_weights(opened(out), opened(saved("t5", 2, 1)))


def test_the_tokenizer_can_be_replaced(out):
    model = nemo.fixture("hf/llama/tokenizer.model")
    found = opened(made(saved("gpt", 4, 1), out, tp=1, tokenizer=model))
    expected = {"library": "sentencepiece", "type": None, "model": model.read_bytes(), "delimiter": None}
    assert found.config["tokenizer"] == expected | {"vocab_file": None, "merge_file": None}
    assert len(nemo.members(out)) == 3
    assert_same_weights(found, opened(saved("gpt")))


def test_a_tokenizer_with_too_many_tokens_is_refused(tmp_path, out):
    (tmp_path / "vocab.txt").write_text("[UNK]\n" + "".join(f"w{at}\n" for at in range(90)))
    refuses("95 tokens.*only 72", saved("bert"), out, tokenizer=tmp_path / "vocab.txt")
    refuses("two tokenizers", saved("nmt"), out, tokenizer=tmp_path / "vocab.txt")


def test_the_split_rank(out, tmp_path):
    refuses("--pp-split-rank 1, 2", saved("t5"), out, pp=3)
    refuses("split rank of 3.*--pp-split-rank 2", saved("t5"), out, pp=4, pp_split_rank=3)
    refuses("--pp-split-rank 2\\.", saved("t5"), out, pp=6)
    assert opened(made(saved("t5"), out, pp=3, pp_split_rank=2)).config["pipeline_model_parallel_split_rank"] == 2
    assert opened(made(out, tmp_path / "2.nemo", tp=2)).config["pipeline_model_parallel_split_rank"] == 2
    assert_same_weights(opened(made(out, tmp_path / "4.nemo", pp=4)), opened(saved("t5", 1, 4)))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gpt", {"tp": 3}, "num_attention_heads, 4.*--tp 1, 2, 4"),
        ("llama", {"tp": 8}, "num_query_groups, 4"),
        ("gpt", {"pp": 3}, "--pp 1, 2, 4"),
        ("retro", {"pp": 2}, "no pipeline parallelism"),
        ("retro", {"layers": 1}, "--layers|counts"),
        ("t5_v11", {"pp": 2}, "share_decoder_tokens_head_embeddings"),
        ("gpt", {"pp": 2, "pp_split_rank": 1}, "--pp-split-rank is for"),
        ("gpt", {"pp": 2, "first_stage_layers": 1}, "--first-stage-layers does not apply"),
        ("llama", {"megatron_legacy": True}, "--megatron-legacy does not apply"),
        ("gpt", {"old_rotary_layout": True}, "--old-rotary-layout does not apply"),
        ("gpt", {"model_type": "bert"}, "holds a gpt model"),
    ],
)
def test_what_nemo_could_not_load_is_refused(model, options, message, out):
    refuses(message, saved(model), out, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda _path, state: state.update({"model.adapter.weight": torch.ones(4, 4)}),
            "model.adapter.weight.*no rule",
        ),
        (lambda path, state: "01" in path and state.pop(NORM), "Only one of .*mp_rank_00.*mp_rank_01"),
        (lambda _path, state: state.pop(NORM), f"lacks {NORM}"),
        (lambda _path, state: state.update({QKV: state[QKV][:12]}), f"{QKV} has the shape"),
        (lambda path, state: "01" in path and state[NORM].add_(1), f"{NORM}.*mp_rank_01.*mp_rank_00"),
    ],
)
def test_inconsistent_weights_are_refused(change, message, copy, out):
    with pytest.raises(BadInputError, match=message):
        run(edited(saved("gpt", 2, 1), copy, ranks=change), out, tp=1)
    assert not out.exists()


def test_tied_embeddings_that_differ_are_refused(copy, out):
    def change(path, state):
        return path.startswith("tp_rank_01_pp_rank_001") and state["model.word_embeddings.weight"].add_(1)

    with pytest.raises(BadInputError, match=r"model\.word_embeddings\.weight in .*pp_rank_001"):
        run(edited(saved("gpt", 2, 2), copy, ranks=change), out, pp=1)


def test_damaged_archives_are_refused(copy, out):
    files = nemo.members(saved("gpt", 2, 1))
    without = lambda start: {name: content for name, content in files.items() if not name.startswith(start)}  # noqa: E731
    refuses("lacks mp_rank_01/model_weights.ckpt", nemo.pack(without("mp_rank_01"), copy), out)
    refuses("no model_config.yaml", nemo.pack(without("model_config"), copy), out)
    refuses("outside the archive", nemo.pack(files | {"../x": b"1"}, copy), out)
    refuses("vocab_file.*--tokenizer", nemo.pack({k: v for k, v in files.items() if "vocab" not in k}, copy), out)
    for source in (saved("gpt", 2, 1), saved("gpt_gzip", 2, 1)):
        for size in (0, 700, source.stat().st_size // 2):
            os.truncate(shutil.copy(source, copy), size)
            refuses("cut off", copy, out)
    copy.write_text("version https://git-lfs.github.com/spec/v1\n")
    refuses("LFS pointer", copy, out)


@pytest.mark.parametrize("model", ["gpt", "gpt_bf16", "llama", "t5", "t5_v11", "bert"])
def test_layers_and_dtype_reach_the_config(model, out):
    found = opened(made(saved(model, 2, 1), out, tp=1, layers="1-1", dtype="fp16"))
    assert (found.config["precision"], found.config["megatron_amp_O2"]) == (16, True)
    assert {found.config.get(side, found.config)["num_layers"] for side in ("encoder", "decoder")} == {1}
    (state,), (whole,) = found.ranks.values(), opened(saved(model)).ranks.values()
    for name in (name for name in state if "_extra_state" not in name):
        assert torch.equal(state[name], whole[name.replace("layers.0.", "layers.1.")].half())


def test_fill_keeps_the_names_and_shapes(out):
    (state,), (real,) = (
        opened(path).ranks.values()
        for path in (made(saved("bart", 2, 2), out, tp=1, pp=1, fill="random"), saved("bart"))
    )
    assert {name: getattr(state[name], "shape", 0) for name in state} == {
        name: getattr(real[name], "shape", 0) for name in real
    }


def test_a_stopped_job_resumes_inside_the_archive(out, tmp_path):
    source, options = saved("gpt", 2, 1), {"tp": 4, "unit_size": 8000}
    whole = made(source, tmp_path / "whole.nemo", **options).read_bytes()
    with pytest.raises(KeyboardInterrupt):
        run(source, out, progress=After(len(whole) * 2 // 3, interrupt), **options)
    assert 0 < run(source, out, **options).bytes_written < len(whole) * 2 // 3
    assert out.read_bytes() == whole
