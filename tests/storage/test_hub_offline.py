"""Under HF_HUB_OFFLINE, a job reads the snapshot that huggingface_hub has downloaded."""

import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from ckptflow.pipeline.job import Progress
from ckptflow.storage.hub import hub_cache
from support.jobs import flip_bit, refuses, run, snapshot

REPO = "org/model"


@pytest.fixture
def cached(hub, llama, tmp_path, monkeypatch):
    """Downloads a branch with the real client, and goes offline."""

    def download(branch="main"):
        hub.publish(REPO, llama, branch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub_cache, "HASHED_FOR_A_HEADER", 10**4)
        folder = tmp_path / snapshot_download(REPO, revision=branch)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        return folder

    return download


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_the_output_is_the_one_that_the_hub_would_give(hub, cached, llama, out, monkeypatch, algorithm):
    hub.algorithm = algorithm
    commit = cached().name
    assert run(REPO, out).revision == commit
    assert snapshot(out) == snapshot(llama)
    assert run(f"{REPO}@{commit}", out).up_to_date
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert run(REPO, out).up_to_date


def test_a_branch_and_a_cache_without_links(cached, llama, out):
    folder = cached("a/b")
    for link in [path for path in folder.rglob("*") if path.is_symlink()]:
        blob = link.resolve()
        link.unlink()
        shutil.copyfile(blob, link)
    shutil.rmtree(folder.parent.parent / "blobs")
    run(f"hf://{REPO}@a/b/config.json", out, stream=True)
    assert snapshot(out) == snapshot(llama)


def test_the_job_says_which_files_were_not_downloaded(cached, out):
    (cached() / "LICENSE").unlink()
    progress, said = Progress(), []
    progress.say = said.append
    assert "LICENSE" not in run(REPO, out, progress=progress).files
    assert said[0].endswith("which lacks LICENSE.")


def test_what_is_absent_damaged_or_elsewhere_is_named(cached, llama, out):
    folder = cached()
    refuses("HF_HUB_OFFLINE is set.* no snapshot of org/other@main", "hf://org/other", out)
    refuses("no snapshot of org/model@v2", f"hf://{REPO}@v2", out)
    (weights := (folder / "model.safetensors").resolve()).chmod(0o600)
    flip_bit(weights, -1)
    out.parent.mkdir()
    refuses("model.safetensors does not match its checksum", REPO, out, validate="none")
    (folder / "notes.txt").symlink_to(llama / "LICENSE")
    refuses("leads out of the cache", REPO, out)
