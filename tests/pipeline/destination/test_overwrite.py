"""--overwrite replaces a checkpoint's files, names them, and touches nothing else."""

import os
import shutil

import pytest

from ckptflow.pipeline.destination.ownership import checkpoint_files
from ckptflow.storage.local import atomic
from support.jobs import After, made, refuses, run, snapshot
from support.models import make_llama
from support.places import KINDS, OnDisk, open_place

MINE = dict.fromkeys(
    [
        *(".git/HEAD", "thesis.pdf", "tokenizer_notes.md", "probe.pt", "train_config.yaml", "eval/config.json"),
        *("checkpoint-500/model.safetensors", "weights/model.safetensors", "additional_chat_templates/why.md"),
    ],
    b"mine",
)
STALE = dict.fromkeys(
    ["added_tokens.json", "adapter_config.json", "pytorch_model.bin", "additional_chat_templates/old.jinja"], b"{}"
)
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(params=KINDS)
def place(request):
    return open_place(request)


def test_the_old_checkpoint_goes_as_the_dry_run_says_and_all_else_stays(llama, place, tmp_path):
    old = snapshot(make_llama(tmp_path / "old", seed=1, max_shard_size="200KB")) | STALE
    place.put(old | MINE)
    dry = run(llama, place.location, overwrite=True, dry_run=True)
    assert place.files() == old | MINE
    result = run(llama, place.location, overwrite=True)
    assert dry.removed == result.removed == sorted(old.keys() - result.files.keys())
    assert dry.replaced == result.replaced == sorted(old.keys() & result.files.keys())
    assert all(name in " ".join(run.report.warnings) for name in old for run in (dry, result))
    assert place.files().keys() == {*result.files, *MINE, "ckptflow.json"}
    assert place.files().items() >= {*MINE.items(), ("model.safetensors", snapshot(llama)["model.safetensors"])}


def test_what_would_be_loaded_with_an_intact_output_goes_only_with_overwrite(llama, place):
    run(llama, place.location)
    before = place.files().keys()
    place.put({"adapter_config.json": b"{}", "LICENSE.md": b"mine"})
    assert "may change what loads: adapter_config.json" in run(llama, place.location).report.warnings[-1]
    result = run(llama, place.location, overwrite=True)
    assert (result.removed, result.bytes_written) == (["adapter_config.json"], 0)
    assert place.files().keys() == {*before, "LICENSE.md"}


@pytest.mark.parametrize("to", ["megatron", "megatron-ranks", "bridge", "nemo2", "hf-bin"])
def test_every_file_of_a_format_is_known_without_its_record(llama, out, to):
    files = snapshot(made(llama, out, to=to)).keys()
    assert checkpoint_files([*files, *MINE.keys() - {"weights/model.safetensors"}], ["x"], has_record=False) == files


def test_iterations_stay_only_behind_a_tracker():
    present = [TRACKER, "iter_0000100/.metadata", "iter_0000100/loss.png", "release/mp_rank_07/model_optim_rng.pt"]
    assert checkpoint_files(present, [TRACKER, "release/.metadata"], has_record=False) == {present[0], present[3]}
    assert checkpoint_files(present, ["config.json"], has_record=False) == {*present} - {present[2]}


@pytest.mark.parametrize("lacks", [None, "link", "exchange"])
def test_on_disk_the_others_are_the_very_same_files(llama, out, tmp_path, monkeypatch, lacks):
    def refuse(*_arguments, **_options):
        raise PermissionError

    OnDisk(made(llama, out, to="megatron")).put(MINE | {"release/notes.txt": b"mine"})
    (out / "empty").mkdir()
    (out / "data").symlink_to(tmp_path)
    others = [out / name for name in (*MINE, "release/notes.txt", ".git", "eval", "empty", "data")]
    before = [path.lstat().st_ino for path in others]
    if lacks:
        monkeypatch.setattr(*((os, "link", refuse) if lacks == "link" else (atomic, "exchange", lambda *_: False)))
    run(llama, out, overwrite=True, progress=After(1, lambda: (out / "eval" / "late.txt").write_bytes(b"mine")))
    assert [path.lstat().st_ino for path in others] == before
    (out / "data").unlink()
    assert snapshot(out) == snapshot(llama) | MINE | dict.fromkeys(["release/notes.txt", "eval/late.txt"], b"mine")
    assert (list(out.parent.iterdir()), (out / "huggingface").exists()) == ([out], False)


def test_a_kill_around_the_swap_finds_one_whole_model_and_all_the_others(llama, out, monkeypatch):
    OnDisk(made(llama, out, layers=1)).put(MINE)
    old, states, exchange = snapshot(out), [], atomic.exchange
    monkeypatch.setattr(atomic, "exchange", lambda *paths: states.append(snapshot(out)) or exchange(*paths))
    run(llama, out, overwrite=True)
    assert (states[0], len(states) > 5) == (old, True)
    assert all(state == snapshot(llama) | MINE for state in states[1:])


def test_what_lies_in_the_way_is_not_removed(llama, out):
    OnDisk(out).put({"LICENSE/thesis.pdf": b"mine"})
    refuses("LICENSE is no part of a checkpoint", llama, out, overwrite=True)
    shutil.rmtree(out)
    OnDisk(out).put({"release": b"mine"})
    refuses("release is no part of a checkpoint", llama, out, to="megatron", overwrite=True)
