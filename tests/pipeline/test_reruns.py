"""Running a job again: finished work is reused, damage is repaired, and nothing of the user's is lost."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest
import xxhash

from ckptflow import BadInputError
from ckptflow.pipeline.destination.disk import Sibling
from ckptflow.storage.local import atomic
from support.jobs import After, flip_bit, interrupt, limit_free_space, made, refuses, run, snapshot
from support.models import make_llama, read_json
from support.ranks import rank_path

RANKS = {"to": "megatron-ranks", "tp": 2, "pp": 2, "unit_size": 30_000}


@pytest.fixture
def expected(llama, tmp_path):
    return snapshot(made(llama, tmp_path / "undisturbed", **RANKS))


def interrupted(source, out, **options):
    with pytest.raises(KeyboardInterrupt):
        run(source, out, progress=After(200_000, interrupt), **RANKS | options)
    return Sibling(out)


def test_a_second_run_touches_nothing(llama, out):
    first = run(llama, out, **RANKS)
    marks = {path: path.stat().st_ctime_ns for path in out.parent.rglob("*")}
    second = run(llama, out, **RANKS | {"memory": "1MB", "unit_size": 10**9})
    assert (first.up_to_date, first.files_written, first.bytes_written) == (
        False,
        len(first.files),
        sum(first.files.values()),
    )
    assert (second.up_to_date, second.files_written, second.bytes_written) == (True, 0, 0)
    assert (second.files_reused, second.bytes_reused) == (first.files_written, first.bytes_written)
    assert {path: path.stat().st_ctime_ns for path in out.parent.rglob("*")} == marks


def test_the_record_has_the_hash_of_every_byte(llama, out):
    run(llama, out, **RANKS)
    record = read_json(out / "ckptflow.json")
    assert (record["format_version"], record["source"]["location"], record["recipe"]["tp"]) == (1, str(llama), 2)
    assert record["files"].keys() == snapshot(out).keys()
    for name, content in snapshot(out).items():
        parts = [(content[p["offset"] : p["offset"] + p["size"]], p["xxh3"]) for p in record["files"][name]["parts"]]
        assert b"".join(data for data, _ in parts) == content
        assert all(xxhash.xxh3_128_hexdigest(data) == digest for data, digest in parts)


def flip_keeping_the_time(path):
    before = path.stat()
    flip_bit(path, before.st_size // 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [os.unlink, flip_keeping_the_time, lambda path: os.truncate(path, 10**6)])
def test_a_hit_never_outlives_its_files(llama, out, expected, damage):
    damage(rank_path(made(llama, out, **RANKS), "01_000"))
    if damage is not os.unlink:
        refuses("has changed release/mp_rank_01_000/model_optim_rng.pt, .*--overwrite", llama, out, **RANKS)
    result = run(llama, out, overwrite=damage is not os.unlink, **RANKS)
    assert (result.files_written, result.files_reused) == (1, len(expected) - 1)
    assert ("mp_rank_01_000" in " ".join(result.report.warnings)) == (damage is not os.unlink)
    assert snapshot(out) == expected
    assert run(llama, out, **RANKS).up_to_date


def test_a_deleted_destination_is_made_again(llama, out, expected):
    shutil.rmtree(made(llama, out, **RANKS))
    assert run(llama, out, **RANKS).files_reused == 0
    assert snapshot(out) == expected


def test_an_unvalidated_output_is_validated_when_asked(llama, out):
    assert run(llama, out, validate="none").report.checks == []
    (out / "NOTES.md").write_text("mine")
    result = run(llama, out)
    assert (result.bytes_written, [check.name for check in result.report.checks]) == (0, ["structure", "bytes"])
    assert read_json(out / "ckptflow.json")["report"]["level"] == "bytes"
    assert list(out.parent.iterdir()) == [out]


def test_an_interrupted_job_continues_from_its_finished_units(llama, out, expected):
    interrupted(llama, out)
    assert not out.exists()
    result = run(llama, out, **RANKS, memory="30KB")
    assert 100_000 < result.bytes_reused < sum(result.files.values())
    assert snapshot(out) == expected
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: flip_bit(path, 9000)])
def test_damage_in_staging_is_written_again(llama, out, expected, damage):
    damage(rank_path(interrupted(llama, out).files, "00_000"))
    assert snapshot(made(llama, out, **RANKS, validate="none")) == expected


def test_staging_of_another_recipe_or_source_is_never_reused(llama, tmp_path, out):
    interrupted(llama, out, pp=4)
    interrupted(llama, out)
    make_llama(llama, seed=1)
    assert run(llama, out, **RANKS, validate="none").bytes_reused < 2000  # the config is the same
    assert snapshot(out) == snapshot(made(llama, tmp_path / "fresh", **RANKS))


def test_a_killed_job_leaves_no_checkpoint_and_a_rerun_finishes_it(llama, out, expected):
    script = (
        "import os, sys; from support.jobs import limit_free_space, After, run;"
        f"run(*sys.argv[1:], progress=After(200_000, lambda: os.kill(os.getpid(), 9)), **{RANKS})"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script, llama, out], env=env).returncode == -9
    assert not out.exists()
    assert run(llama, out, **RANKS).bytes_reused > 0
    assert snapshot(out) == expected


def test_a_second_job_for_the_same_destination_is_told_who_holds_it(llama, out, expected):
    errors = []

    def compete():
        try:
            run(llama, out, overwrite=True)
        except BadInputError as error:
            errors.append(str(error))

    run(llama, out, progress=After(50_000, compete), **RANKS)
    assert f"Another job (process {os.getpid()}" in errors[0]
    assert snapshot(out) == expected


def test_a_source_that_changes_fails_the_job(llama, out):
    with pytest.raises(BadInputError, match="changed during the job"):
        run(llama, out, progress=After(50_000, lambda: flip_bit(llama / "model.safetensors", -1)), validate="none")
    assert not out.exists()


def test_a_full_disk_keeps_the_old_content_and_the_finished_units(llama, out, expected, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot(made(llama, out, layers=1))
    with monkeypatch.context() as patch, pytest.raises(BadInputError, match=r"No space left.*Free some disk space"):
        run(llama, out, progress=After(200_000, lambda: patch.setattr(os, "pwrite", full)), overwrite=True, **RANKS)
    assert snapshot(out) == before
    assert run(llama, out, overwrite=True, **RANKS).bytes_reused > 100_000
    assert snapshot(out) == expected


def test_too_little_disk_is_refused_at_the_start(llama, out, monkeypatch):
    limit_free_space(monkeypatch, 100_000)
    refuses("too little disk space .* 100.0 kB is free", llama, out)
    assert not out.parent.exists()


def test_other_content_needs_overwrite_which_leaves_nothing_stale(llama, out, expected):
    run(llama, out, max_shard_size="50KB")
    refuses("output of another recipe.*--overwrite", llama, out, **RANKS)
    (out / "ckptflow.json").unlink()
    refuses("already holds .*--overwrite", llama, out, max_shard_size="50KB")
    assert snapshot(made(llama, out, overwrite=True, **RANKS)) == expected
    assert list(out.parent.iterdir()) == [out]


def test_a_repair_never_deletes_what_training_added(llama, out):
    run(llama, out, **RANKS)
    shutil.copytree(out / "release", out / "iter_0000100")
    assert run(llama, out, **RANKS).up_to_date
    rank_path(out, "00_000").unlink()
    assert run(llama, out, **RANKS).files_written == 1
    (tracker := out / "latest_checkpointed_iteration.txt").write_text("100")
    refuses("has changed latest_checkpointed_iteration.txt", llama, out, **RANKS)
    assert run(llama, out, overwrite=True, **RANKS).replaced == [tracker.name]
    assert snapshot(out / "iter_0000100") == snapshot(out / "release")


def test_weights_that_were_saved_in_place_under_other_names_are_not_hidden_by_a_repair(llama, out):
    (made(llama, out) / "model.safetensors").unlink()
    make_llama(out, seed=1, max_shard_size="200KB")
    refuses(r"has added model-00001-of-00002.safetensors, .*index.json", llama, out)


def test_a_file_that_is_mended_during_a_repair_is_kept(llama, out):
    (made(llama, out) / "model.safetensors").unlink()

    def mend():
        (out / "mended").write_text("{}")
        (out / "mended").replace(out / "config.json")

    with pytest.raises(BadInputError, match="Something else wrote"):
        run(llama, out, progress=After(1000, mend))
    assert read_json(out / "config.json") == {}


def test_what_appears_at_the_destination_during_a_job_is_kept(llama, out):
    def intrude():
        out.mkdir()
        (out / "notes.txt").write_text("mine")

    with pytest.raises(BadInputError, match="Something else wrote"):
        run(llama, out, progress=After(1000, intrude))
    assert snapshot(out) == {"notes.txt": b"mine"}


def test_a_death_between_two_renames_is_undone(llama, out):
    before, staging = snapshot(made(llama, out)), Sibling(out)
    staging.root.mkdir()
    out.rename(staging.root / "replaced")
    assert run(llama, out).up_to_date
    assert snapshot(out) == before
    assert list(out.parent.iterdir()) == [out]


def test_an_empty_folder_a_link_and_a_file_as_destinations(llama, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    (link := tmp_path / "link").symlink_to(empty)
    assert snapshot(made(llama, link)) == snapshot(empty) == snapshot(llama)
    assert link.is_symlink()
    (file := tmp_path / "file").write_text("x")
    refuses("holds a file", llama, file)
    refuses("is not a folder", llama, file / "below")
    assert snapshot(made(llama, file, overwrite=True)) == snapshot(llama)
    os.mkfifo(pipe := tmp_path / "pipe")
    refuses("a device, a pipe", llama, pipe, overwrite=True)
    assert snapshot(made(llama, tmp_path / ("long" * 63))) == snapshot(llama)


def test_a_private_destination_stays_private(llama, out):
    out.mkdir(mode=0o700, parents=True)
    assert made(llama, out).stat().st_mode & 0o777 == 0o700


def test_the_config_that_a_job_reads_is_not_overwritten(llama, out):
    refuses("overlaps", llama, made(llama, out), config=out / "config.json", layers=1, overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("moment", ["setting up", "after the rename"])
def test_a_passing_fault_of_the_file_system_is_retried_safely(llama, out, expected, monkeypatch, moment, overwrite):
    if overwrite:
        run(llama, out, layers=1)
    owner, name = (os, "truncate") if moment == "setting up" else (atomic, "sync_folder")
    original, faults = getattr(owner, name), [OSError(errno.ESTALE, "Stale file handle")]

    def fail_once(path, *rest):
        if faults and (owner is os or path == out.parent):
            raise faults.pop()
        original(path, *rest)

    monkeypatch.setattr(owner, name, fail_once)
    assert snapshot(made(llama, out, overwrite=overwrite, **RANKS)) == expected
    assert (faults, list(out.parent.iterdir())) == ([], [out])


def test_the_source_is_never_written_to(llama, tmp_path, monkeypatch):
    (links := shutil.copytree(llama, tmp_path / "links")).joinpath("model.safetensors").unlink()
    (links / "model.safetensors").symlink_to(llama / "model.safetensors")
    for source, destination in [(llama, llama), (llama, llama / "inside"), (links, llama)]:
        refuses("overlaps the source", source, destination, overwrite=True)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    refuses("working directory", llama, here, overwrite=True)


def test_a_dry_run_is_exact_and_writes_nothing(llama, out):
    dry = run(llama, out, dry_run=True, **RANKS)
    assert not out.parent.exists()
    assert (dry.bytes_written, dry.files_written) == (0, 0)
    assert dry.bytes_to_write == run(llama, out, **RANKS).bytes_written
    assert dry.files == {name: len(content) for name, content in snapshot(out).items()}


def test_no_thread_outlives_a_job(llama, out):
    interrupted(llama, out)
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("ckptflow")] == []


def test_a_dry_run_only_warns_of_too_little_disk(llama, out, monkeypatch):
    limit_free_space(monkeypatch, 100_000)
    (warning,) = run(llama, out, dry_run=True).report.warnings
    assert "too little disk space" in warning
    assert not out.parent.exists()
