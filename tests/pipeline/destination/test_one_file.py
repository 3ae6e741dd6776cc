"""A checkpoint that is one file, with its companions, in a folder that holds other things."""

import shutil
from itertools import count
from pathlib import Path

import pytest

from ckptflow import BadInputError
from support.jobs import After, flip_bit, interrupt, made, refuses, run, snapshot
from support.llama_formats import plain_llama
from support.models import assert_same_weights

TO = {"to": "mindspore", "unit_size": 40_000}
OTHERS = {"a.ckpt.bak": b"older", "notes.txt": b"mine"}


@pytest.fixture
def source(tmp_path):
    return plain_llama(tmp_path / "source")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name, content in OTHERS.items():
        (folder / name).write_bytes(content)
    return folder


def content(files):
    return {name: value for name, value in files.items() if not name.endswith("ckptflow.json") and name[0] != "."}


def test_two_files_share_a_folder_and_one_is_made_from_the_other(source, folder, out):
    result = run(source, folder / "a.ckpt", **TO)
    assert all(name.startswith("a.ckpt") for name in result.files)
    assert "model.ckpt" not in result.how_to_load
    first = snapshot(folder)
    assert first.keys() == {*result.files, *OTHERS, "a.ckpt.ckptflow.json"}
    run(folder / "a.ckpt", folder / "b.ckpt", layers=1)
    assert first.items() < snapshot(folder).items()
    assert run(source, folder / "a.ckpt", **TO).up_to_date
    assert_same_weights(made(folder / "a.ckpt", out, to="hf"), source)
    refuses("overlaps the source", folder / "a.ckpt", folder / "a.ckpt", overwrite=True)


def test_it_resumes_within_the_file_and_is_repaired_and_checked_again(source, folder, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(source, folder / "a.ckpt", progress=After(170_000, interrupt), **TO)
    assert content(snapshot(folder)) == OTHERS
    assert run(source, folder / "a.ckpt", **TO).bytes_reused > 40_000
    whole = content(snapshot(folder))
    assert whole == content(snapshot(made(source, tmp_path / "fresh" / "a.ckpt", **TO).parent)) | OTHERS
    flip_bit(folder / "a.ckpt", 5000)
    refuses(r"has changed a\.ckpt,", source, folder / "a.ckpt", **TO)
    assert run(source, folder / "a.ckpt", validate="none", overwrite=True, **TO).files_written == 1
    assert run(source, folder / "a.ckpt", **TO).report.level == "bytes"
    assert content(snapshot(folder)) == whole


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_death_at_any_rename_leaves_the_file_and_no_mixture(source, folder, tmp_path, monkeypatch, is_killed):
    new = content(snapshot(made(source, tmp_path / "fresh" / "a.ckpt", **TO).parent)) | OTHERS
    (other := plain_llama(tmp_path / "other", seed=1, num_hidden_layers=2)).joinpath("added_tokens.json").write_text(
        "{}"
    )
    replace = Path.replace
    for fatal in count():
        old, renames = content(snapshot(made(other, folder / "a.ckpt", overwrite=True, **TO).parent)), count()

        def die(path, target, fatal=fatal, renames=renames):
            if not all(".a.ckpt.ckptflow/" in str(end) for end in (path, target)) and next(renames) == fatal:
                shutil.copytree(folder, tmp_path / "at-death")
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", die)
            try:
                run(source, folder / "a.ckpt", overwrite=True, **TO)
                break
            except KeyboardInterrupt:
                assert content(snapshot(folder)) == old
        shutil.rmtree(folder if is_killed else tmp_path / "at-death")
        if is_killed:
            left = content(snapshot((tmp_path / "at-death").rename(folder)))
            assert "a.ckpt" in left
            assert left.items() <= old.items() or left.items() <= new.items()
        run(source, folder / "a.ckpt", overwrite=not (is_killed and fatal), **TO)
        assert (content(snapshot(folder)), list(folder.glob(".*"))) == (new, [])
    assert (fatal > 4, content(snapshot(folder))) == (True, new)


def test_a_private_file_stays_private(source, folder):
    made(source, folder / "a.ckpt", layers=1, **TO).chmod(0o600)
    assert made(source, folder / "a.ckpt", overwrite=True, **TO).stat().st_mode & 0o777 == 0o600


def test_another_file_needs_overwrite_and_a_folder_is_never_replaced(source, folder):
    (folder / "a.ckpt").write_bytes(b"theirs")
    refuses(r"already holds a\.ckpt.*--overwrite", source, folder / "a.ckpt", **TO)
    (folder / "b.ckpt").mkdir()
    refuses("is a folder", source, folder / "b.ckpt", overwrite=True, **TO)


@pytest.mark.s3
@pytest.mark.parametrize("prefix", ["", "models/"])
def test_on_s3(s3, source, folder, out, prefix):
    for name, value in OTHERS.items():
        s3.put(prefix + name, value)
    target = s3.url(f"{prefix}a.ckpt")
    run(source, target, layers=1, **TO)
    with pytest.raises(BadInputError, match="another recipe"):
        run(source, target, **TO)
    s3.proxy.reset()
    run(source, target, overwrite=True, **TO)
    changes = [request for request in s3.proxy.requests if request.method != "GET" and "/." not in request.path]
    steps = [(request.method, request.path.rpartition("/")[2]) for request in changes if "?" not in request.path]
    turn = steps.index(("PUT", "a.ckpt"))
    assert [method for method, _ in steps] == ["DELETE"] * turn + ["PUT"] * (len(steps) - turn)
    assert (("DELETE", "a.ckpt") in steps, steps[-1]) == (False, ("PUT", "a.ckpt.ckptflow.json"))
    stored = {key.removeprefix(prefix): s3.get(key) for key in s3.list()}
    assert content(stored) == content(snapshot(made(source, folder / "a.ckpt", **TO).parent))
    assert (run(source, target, **TO).up_to_date, s3.leftovers()) == (True, [])
    assert_same_weights(made(target, out, to="hf"), source)


def test_on_the_hub_it_lies_in_the_repository_and_can_be_named(hub, source, tmp_path):
    run(source, "hf://org/name", **TO)
    pinned = run("hf://org/name/model.ckpt@main", tmp_path / "named", to="hf").source
    assert pinned == f"hf://org/name@{hub.branches['org/name', 'main']}/model.ckpt"
    for number, location in enumerate([pinned, "org/name"]):
        assert_same_weights(made(location, tmp_path / f"back-{number}", to="hf"), source)
