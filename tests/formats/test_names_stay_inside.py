"""No name that a file or a server gives leads a job to read or write outside its folder."""

import json
import os
import shutil
import sys
import tarfile
from contextlib import suppress

import pytest
import yaml

from ckptflow import BadInputError
from ckptflow.cli.app import run as command
from support import bombs, nemo
from support.damage import pushing, unzipped, zipped
from support.jobs import After, interrupt, run, snapshot
from support.models import edit_json

SECRET = b"what lies outside"
ESCAPES = {
    "up": "../outside/file",
    "down and up": "a/../../outside/file",
    "absolute": "{root}/outside/file",
    "backslashes": "..\\outside\\file",
    "NUL": "file\0/../../outside/file",
}
TOUCHES = ("open", "os.remove", "os.rename", "os.mkdir", "os.link", "os.listdir", "os.scandir", "os.truncate")
watchers = []
sys.addaudithook(lambda event, args: watchers and event in TOUCHES and watchers[0](args))


class Outside:
    """A folder beside the source and the destination. It notes every attempt to use it while a job runs."""

    def __init__(self, root):
        self.root, self.folder, self.touched = root, root / "outside", []
        self.folder.mkdir()
        (self.folder / "file").write_bytes(SECRET)

    def note(self, args):
        paths = (os.fsdecode(path) for path in args[:2] if isinstance(path, str | bytes | os.PathLike))
        self.touched += [path for path in paths if os.path.abspath(path).startswith(str(self.folder))]

    def __enter__(self):
        self.before = snapshot(self.folder)
        watchers.append(self.note)

    def __exit__(self, *_):
        watchers.clear()
        assert not self.touched
        assert snapshot(self.folder) == self.before

    def refuses(self, match, source, **options):
        with self, pytest.raises(BadInputError, match=match):
            run(source, self.root / "out", **options)
        assert not (self.root / "out").exists()


@pytest.fixture
def outside(tmp_path):
    return Outside(tmp_path)


@pytest.fixture(params=ESCAPES)
def name(request, tmp_path):
    return ESCAPES[request.param].format(root=tmp_path)


@pytest.fixture
def source(tmp_path, fixtures):
    return shutil.copytree(fixtures / "llama-dist-tp2" / "hf", tmp_path / "source")


def test_the_watch_sees_a_read(outside):
    with pytest.raises(AssertionError), outside:
        (outside.root / "outside" / ".." / "outside" / "file").read_bytes()


def test_an_index(outside, source, name):
    (source / "model.safetensors").replace(outside.folder / "file")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
    outside.refuses("outside its folder", source)


def test_a_config_that_names_its_weights(outside, source, name):
    edit_json(source / "config.json", transformers_weights=name)
    outside.refuses("outside its folder", source)


def test_the_index_of_a_distributed_checkpoint(outside, tmp_path, name):
    source = bombs.write(tmp_path / "source", bombs.distributed((1,), [((0,), (1,))], path=name))
    (source / "0.distcp").replace(outside.folder / "file")
    outside.refuses("outside its folder", source)


def test_the_index_of_a_distributed_checkpoint_in_an_archive(outside, tmp_path, name):
    files = bombs.distributed((1,), [((0,), (1,))], path=name)
    files = {f"model_weights/{path}": content for path, content in files.items()} | {nemo.CONFIG: bombs.NEMO}
    outside.refuses("is missing", nemo.pack(snapshot(bombs.write(tmp_path / "files", files)), tmp_path / "a.nemo"))


def test_a_tracker(outside, tmp_path, fixtures, name):
    source = shutil.copytree(fixtures / "llama-ranks-tp2-pp2" / "checkpoint", tmp_path / "source")
    (source / "latest_checkpointed_iteration.txt").write_text(name)
    outside.refuses("must hold an iteration number", source)


def test_a_zip_entry_and_a_storage_key(outside, tmp_path, name):
    files = bombs.view((1,), (1,))
    (_, pickled), (_, data) = unzipped(files["pytorch_model.bin"])
    renamed = pickled.replace(pushing("w") + pushing("cpu"), pushing(name) + pushing("cpu"))
    files["pytorch_model.bin"] = zipped([("archive/data.pkl", renamed), (name, data)])
    outside.refuses("has no entry", bombs.write(tmp_path / "source", files))


def appended(tmp_path, *members):
    shutil.copy(nemo.saved("llama"), path := tmp_path / "a.nemo")
    with tarfile.open(path, "a") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo("x")
            member.type, member.pax_headers = kind, {"path": name, "linkpath": link}
            archive.addfile(member)
    return path


def test_a_member_of_an_archive(outside, tmp_path, name):
    outside.refuses("outside the archive", appended(tmp_path, (name, tarfile.REGTYPE, "")), to="hf")


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_in_an_archive(outside, tmp_path, name, kind):
    archive = appended(tmp_path, ("link", kind, name), ("link/planted", tarfile.REGTYPE, ""))
    outside.refuses("is a link", archive, to="hf")


@pytest.mark.parametrize("prefix", ["", "nemo:"])
def test_a_tokenizer_that_an_archive_names(outside, tmp_path, name, prefix):
    archive = nemo.edited(
        nemo.saved("llama"), tmp_path / "a.nemo", lambda it: it["tokenizer"].update(model=prefix + name)
    )
    with outside, suppress(BadInputError):
        run(archive, tmp_path / "b.nemo", tp=2)


def lightning(tmp_path, **tokenizer):
    """A run whose config is its hparams.yaml alone."""
    folder = shutil.copytree(nemo.fixture("lightning/llama_tp1_pp1"), tmp_path / "source")
    (path,) = folder.glob("*.ckpt")
    entries = unzipped(path.read_bytes())
    path.write_bytes(zipped((name, data.replace(b"hyper_parameters", b"other_parameters")) for name, data in entries))
    content = yaml.safe_load((folder / "hparams.yaml").read_text())
    content["cfg"]["tokenizer"] |= tokenizer
    (folder / "hparams.yaml").write_text(yaml.safe_dump(content))
    return folder


def test_a_training_run_cannot_have_any_file_packed(outside, tmp_path, monkeypatch, name):
    monkeypatch.chdir(source := lightning(tmp_path, model=name))
    with outside, suppress(BadInputError):
        run(source, tmp_path / "a.nemo")


@pytest.mark.parametrize("is_link", [False, True])
def test_a_training_run_reaches_a_tokenizer_elsewhere_only_when_it_is_given(outside, tmp_path, is_link):
    model = outside.folder / "sp.model"
    source = lightning(tmp_path, model="tokenizer.model" if is_link else str(model))
    (source / "tokenizer.model").replace(model)
    if is_link:
        (source / "tokenizer.model").symlink_to(model)
    for options in ({}, {"config": source / "hparams.yaml"}, {"to": "hf"}):
        outside.refuses("leads out of .* give it with --tokenizer", source, **options)
    run(source, out := tmp_path / "given.nemo", tokenizer=model)
    assert model.read_bytes() in nemo.members(out).values()


def test_a_training_run_may_name_its_own_files_by_their_whole_paths(tmp_path):
    source = lightning(tmp_path, model=str(model := tmp_path / "source" / "words" / "sp.model"))
    model.parent.mkdir()
    (source / "tokenizer.model").replace(model)
    run(source, out := tmp_path / "a.nemo")
    assert model.read_bytes() in nemo.members(out).values()


def test_a_listing_of_the_hub(outside, source, hub, name):
    hub.commit("org/model", snapshot(source) | {name: b"planted"})
    outside.refuses("outside the repository", "hf://org/model")


@pytest.mark.s3
@pytest.mark.skipif(bool(os.environ.get("TEST_MINIO")), reason="MinIO stores no such keys")
def test_a_listing_of_s3(outside, source, s3, tmp_path):
    location = s3.publish("model", source)
    for name in (ESCAPES["up"], ESCAPES["down and up"], ESCAPES["backslashes"], f"{tmp_path}/outside/file"):
        s3.put(f"model/{name}", b"planted")
    with outside:
        run(location, tmp_path / "out")
    assert b"planted" not in snapshot(tmp_path / "out").values()


def plant(record, name):
    content = json.loads(record.read_text())
    content["files"][name] = next(iter(content["files"].values()))
    record.write_text(json.dumps(content))


def test_the_record_of_an_output(outside, source, tmp_path, name, capsys):
    run(source, out := tmp_path / "out")
    plant(out / "ckptflow.json", name)
    with outside:
        assert command(["inspect", str(out), "--verify"]) == 2
        run(source, out)
        run(source, out, dtype="bf16", overwrite=True)
    assert "outside its folder" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("sibling", [None, "outside/file", "outside"])
def test_the_record_beside_an_output_of_one_file(outside, tmp_path, name, sibling):
    """The folder around such an output is the user's, and its other files are not the job's to replace."""
    out = tmp_path / "a.nemo" if sibling else tmp_path / "made" / "a.nemo"
    run(nemo.saved("gpt"), out)
    plant(out.with_name("a.nemo.ckptflow.json"), sibling or name)
    with outside:
        run(nemo.saved("gpt"), out, tp=2, overwrite=True)


def test_the_manifest_of_an_interrupted_job(outside, source, tmp_path, name):
    with pytest.raises(KeyboardInterrupt):
        run(source, out := tmp_path / "out", 4096, After(40_000, interrupt))
    entries = list(tmp_path.glob(".out.ckptflow/manifest/*.json"))
    for entry in entries:
        plant(entry, f"../{name}" if name.startswith("..") else name)
        plant(entry, f"../../{name.removeprefix('../')}")
    with outside:
        run(source, out, 4096)
    assert entries
    assert (out / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()


def test_a_link_in_the_destination_is_replaced_and_not_written_through(outside, source, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "config.json").symlink_to(outside.folder / "file")
    (out / "folder").symlink_to(outside.folder)
    with outside:
        run(source, out, overwrite=True)
    assert not (out / "config.json").is_symlink()
