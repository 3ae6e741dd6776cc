"""The download cache: what it saves, what it must not trust, and `ckptflow cache`."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from ckptflow import TransientError
from ckptflow.cli.app import run as run_command
from ckptflow.storage.hub import hub_cache, hub_client
from support.hub import listed
from support.jobs import After, flip_bit, interrupt, made, run, snapshot
from support.models import make_llama

REPO = "org/model"


@pytest.fixture
def hub_copy(hub, llama, tmp_path, monkeypatch):
    """The blobs that huggingface_hub would have downloaded. Returns that of the weights."""
    hub.publish(REPO, llama)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (blobs := tmp_path / "hub" / "models--org--model" / "blobs").mkdir(parents=True)
    entries = {name: listed(name, content) for name, content in hub.files(REPO).items()}
    for name, entry in entries.items():
        shutil.copyfile(llama / name, blobs / entry.get("lfs", entry)["oid"])
    return blobs / entries["model.safetensors"]["lfs"]["oid"]


def cache_command(capsys, *arguments):
    assert run_command(["cache", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("stream", [False, True])
def test_files_in_the_hub_client_s_cache_are_not_downloaded(hub, hub_copy, llama, out, stream):
    result = run(REPO, out, stream=stream)
    assert (result.bytes_to_download, hub.reads, snapshot(out)) == (0, [], snapshot(llama))


@pytest.mark.parametrize("offset", [20, -1])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_damaged_file_there_is_neither_used_nor_touched(hub_copy, llama, out, monkeypatch, offset, is_large):
    monkeypatch.setattr(hub_cache, "HASHED_FOR_A_HEADER", 10**4 if is_large else 10**9)
    flip_bit(hub_copy, offset)
    damaged = hub_copy.read_bytes()
    assert snapshot(made(REPO, out, validate="none")) == snapshot(llama)
    assert hub_copy.read_bytes() == damaged


def test_a_download_that_was_cut_off_continues_in_the_next_job(hub, llama, out, monkeypatch):
    def cut_off(address, wanted):
        for number, chunk in enumerate(original(address, wanted)):
            if wanted.start + number * 10_000 > 150_000:
                raise TransientError("cut off")
            yield chunk

    hub.publish(REPO, llama)
    original = hub_client.stream_range
    monkeypatch.setattr(hub_client, "CHUNK", 10_000)
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(hub_client, "stream_range", cut_off) or run(REPO, out)
    assert run(REPO, out).bytes_downloaded < sum(map(len, snapshot(llama).values())) - 150_000
    assert snapshot(out) == snapshot(llama)


def test_jobs_share_the_cache_at_once(hub, llama, tmp_path):
    hub.publish(REPO, llama)
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda n: made(REPO, tmp_path / f"out-{n}", unit_size=20_000 * n), range(1, 5))
        assert [snapshot(folder) for folder in outputs] == [snapshot(llama)] * 4


def test_pruning_does_not_harm_a_running_job(hub, llama, out, capsys):
    hub.publish(REPO, llama)
    run(REPO, out, unit_size=50_000, progress=After(100_000, lambda: cache_command(capsys, "prune")))
    assert snapshot(out) == snapshot(llama)


def test_the_cache_is_shown_by_source_and_pruned_by_age_or_size(hub, tmp_path, capsys):
    assert cache_command(capsys)["items"] == []
    for seed in range(3):
        hub.publish(f"org/model-{seed}", make_llama(tmp_path / f"source-{seed}", seed=seed))
        before = set((tmp_path / "cache").rglob("*"))
        run(f"org/model-{seed}", tmp_path / f"out-{seed}")
        for path in set((tmp_path / "cache").rglob("*")) - before:
            os.utime(path, (path.stat().st_mtime - (2 - seed) * 10 * 86_400,) * 2)
    run("org/model-0", tmp_path / "again")

    shown = cache_command(capsys)
    assert [item["name"] for item in shown["items"]] == [f"hf://org/model-{seed}" for seed in (1, 2, 0)]
    assert shown["bytes"] == sum(map(len, snapshot(tmp_path / "cache").values()))
    assert [item["name"] for item in cache_command(capsys, "prune", "--older-than", "5")["removed"]] == [
        "hf://org/model-1"
    ]
    left = cache_command(capsys, "prune", "--max-size", str(shown["items"][-1]["bytes"]))["items"]
    assert [item["name"] for item in left] == ["hf://org/model-0"]
    assert cache_command(capsys, "prune")["bytes"] == 0
    assert (run_command(["cache"]), run_command(["cache", "prune", "--max-size", "big"])) == (0, 2)


def test_an_unfinished_upload_is_pruned_only_when_asked_and_idle(hub, llama, capsys):
    def prune_and_stop():
        assert cache_command(capsys, "prune", "--unfinished")["removed"] == []
        interrupt()

    with pytest.raises(KeyboardInterrupt):
        run(llama, "hf://org/new", unit_size=30_000, progress=After(200_000, prune_and_stop))
    assert [item["kind"] for item in cache_command(capsys, "prune")["items"]] == ["unfinished"]
    assert cache_command(capsys, "prune", "--unfinished")["items"] == []
