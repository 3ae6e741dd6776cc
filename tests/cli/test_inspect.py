"""What `ckptflow inspect` adds to the headers: allowed sizes, provenance and --verify."""

import json

import pytest

from ckptflow.cli.app import run as cli
from support.jobs import flip_bit, made


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        status = cli(["inspect", *map(str, arguments)])
        text = capsys.readouterr().out
        return status, json.loads(text) if "--json" in arguments else text

    return run


def test_the_allowed_sizes_are_those_that_convert_accepts(llama, tmp_path, inspect):
    allowed = inspect(llama, "--json")[1]["allowed"]
    for name in ("tp", "pp"):
        arguments = ["convert", str(llama), str(tmp_path / "out"), "--to", "megatron", "--dry-run", f"--{name}"]
        assert allowed[name] == [size for size in range(1, 10) if cli([*arguments, str(size)]) == 0]
    assert allowed["pp"] == [1, 2, 4]


def test_provenance(llama, out, inspect):
    assert inspect(llama, "--json")[1]["provenance"] is None
    made(llama, out, to="megatron", layers=2)
    found = inspect(out, "--json")[1]["provenance"]
    assert (found["source"]["location"], found["recipe"]["layers"], found["level"]) == (str(llama), 2, "bytes")
    assert "--to megatron --layers 2\n" in inspect(out)[1]


def test_verify_names_what_changed(llama, out, inspect):
    made(llama, out, unit_size=50_000)
    (out / "notes.txt").write_text("mine")
    assert inspect(out, "--verify")[0] == 0
    flip_bit(out / "model.safetensors", 120_000)
    (out / "LICENSE").unlink()
    (out / "NOTICE").write_text("more")
    status, found = inspect(out, "--verify", "--json")
    faults = [found["verification"][kind] for kind in ("changed", "missing", "unlisted")]
    assert (status, faults) == (1, [["NOTICE", "model.safetensors"], ["LICENSE"], ["notes.txt"]])
    assert inspect(out)[0] == 0


def test_verify_explains_a_checkpoint_that_no_longer_opens(llama, out, inspect):
    flip_bit(made(llama, out) / "model.safetensors", 6)
    status, found = inspect(out, "--verify", "--json")
    assert (status, "changed: model.safetensors" in found["error"]) == (1, True)


def test_verify_needs_a_record(llama, out, inspect):
    (made(llama, out) / "ckptflow.json").write_text("{}")
    assert [inspect(folder, "--verify")[0] for folder in (llama, out)] == [2, 2]


def test_verify_on_the_hub(llama, out, hub, inspect):
    hub.publish("org/good", made(llama, out, to="megatron"))
    flip_bit(out / "release" / "__0_0.distcp", 5000)
    hub.publish("org/bad", out)
    assert [inspect(f"hf://org/{name}", "--verify")[0] for name in ("good", "bad")] == [0, 1]
