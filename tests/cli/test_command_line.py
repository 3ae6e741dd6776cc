import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch

import ckptflow
from ckptflow.cli import app
from ckptflow.cli.app import run
from ckptflow.pipeline.run import validation
from support.jobs import COMMAND, command, snapshot
from support.models import edit_weights, make_llama, weights


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        status = run(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


def test_the_summary_says_what_was_made_and_how_to_load_it(cli, llama, out):
    arguments = ["convert", llama, out, "--to", "megatron", "--tp", "2", "--layers", "2", "--direct"]
    status, summary, _ = cli(*arguments)
    assert status == 0
    for text in (f"Made {out}", "megatron, TP 2, PP 1", "2 layers", f'--load "{out}" $(cat "{out}/load_flags.txt")'):
        assert text in summary
    assert [line.split()[0] for line in summary.splitlines()] == ["Made", "Model", "Work", "Checked", "Load", "Report"]
    assert f"{out}/ckptflow.json" in summary
    assert "is up to date: no weights were moved" in cli(*arguments)[1]


def test_warnings_follow_the_outcome(cli, llama, out):
    (llama / "train.sh").touch()
    lines = cli("convert", llama, out, "--direct", "--exclude", "none*")[1].splitlines()
    assert "  Left out  train.sh, which --include would carry" in lines
    assert lines[0].endswith(", with 1 warning.")
    assert lines[1].split()[:3] == ["Warning", "--exclude", "none*"]


def test_a_dry_run_says_that_nothing_was_written_and_not_how_to_load_it(cli, llama, out):
    for outcome in ("would be made", "is up to date"):
        summary = cli("convert", llama, out, "--dry-run")[1]
        assert summary.startswith(f"Dry run: nothing was written. {out} {outcome}.")
        assert ("model.safetensors" in summary, "from_pretrained" in summary) == (True, False)
        cli("convert", llama, out, "--direct")


def test_json_is_one_object_on_standard_output(llama, out):
    done = command("convert", llama, out, "--direct", "--json", "--dtype", "bf16", "--max-shard-size", "50KB")
    result = json.loads(done.stdout)
    assert result["bytes_written"] == sum(map(len, snapshot(out).values()))
    assert result["files_written"] == len(snapshot(out))
    assert (result["bytes_downloaded"], result["files_reused"], result["bytes_reused"]) == (0, 0, 0)


def test_a_terminal_gets_bars_with_bytes_rate_and_time(llama, out):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    arguments = [*COMMAND, "convert", llama, out, "--direct"]
    subprocess.run(arguments, stdout=subprocess.DEVNULL, stderr=theirs, env=env, check=True)
    screen = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert all(text in screen for text in ("write", "validate", "━", " kB", "B/s", "0:00:0"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--layers", "9"], "it has 4 layers"),
        (["--layers", "0"], "--layers 0: at least one layer"),
        (["--layers", "-1"], "--layers -1"),
        (["--tp", "many"], "--tp"),
        (["--to", "onnx"], "onnx"),
        (["--max-shard-size", "big"], "--max-shard-size big: give a positive size"),
        (["--frobnicate"], "--frobnicate"),
    ],
)
@pytest.mark.parametrize("how", [["--direct"], ["--json"]], ids=["direct", "prefect-json"])
def test_bad_input_exits_2_with_one_line(cli, llama, out, arguments, cause, how):
    status, stdout, stderr = cli("convert", llama, out, *arguments, *how)
    assert (status, stderr.count("\n")) == (2, 1)
    assert cause in stderr
    assert json.loads(stdout)["exit_code"] == 2 if "--json" in how else stdout == ""
    assert not out.parent.exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [("/no/such/place", "does not exist"), ("s3://user:secret@bucket/a", "s3://"), (".", "holds no checkpoint")],
)
def test_a_source_that_is_none_exits_2(cli, out, source, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, stderr = cli("convert", source, out, "--direct")
    assert (status, cause in stderr, "secret" in stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("error", "status"), [(ckptflow.CheckFailedError, 1), (ckptflow.TransientError, 3), (KeyboardInterrupt, 130)]
)
def test_other_exit_statuses(cli, llama, out, monkeypatch, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(validation, "validate", fail)
    assert cli("convert", llama, out, "--direct")[0] == status


def test_inspect(cli, fixtures):
    case = fixtures / "llama-ranks-tp2-pp2"
    found = json.loads(cli("inspect", case / "checkpoint", "--json", "--tensors")[1])
    count = sum(tensor.numel() for tensor in weights(case / "hf").values())
    assert [found[key] for key in ("format", "family", "layers", "tp", "pp")] == ["megatron-ranks", "llama", 4, 2, 2]
    assert (found["parameters"], found["dtypes"], len(found["files"])) == (count, {"float32": count}, 4)
    assert found["tensors"]["output_layer.weight"] == {"dtype": "float32", "shape": [100, 32]}


def test_inspect_describes_a_bare_checkpoint_and_says_what_it_lacks(cli, fixtures):
    status, stdout, _ = cli("inspect", fixtures / "llama-dist-tp2" / "checkpoint")
    assert (status, "TP 2" in stdout, "--config" in stdout) == (0, True, True)


def test_inspect_reads_only_headers_from_the_hub(cli, hub, llama):
    hub.publish("org/model", llama)
    assert "llama" in cli("inspect", "org/model")[1]
    assert hub.bytes_served(".safetensors") == (llama / "model.safetensors").stat().st_size - sum(
        t.nbytes for t in weights(llama).values()
    )


def test_the_checksum_bar_appears_only_when_a_file_is_hashed(cli, hub, llama, out):
    hub.publish("org/model", llama)
    assert "checksum" not in cli("convert", "org/model", out, "--layers", "1", "--direct")[2]
    assert "checksum" in cli("convert", "org/model", out, "--overwrite", "--direct")[2]


def test_names_cannot_steer_the_terminal(cli, llama):
    edit_weights(llama, {"\x1b[2J[red]": torch.ones(1)})
    assert "\\x1b[2J[red]" in cli("inspect", llama, "--tensors")[1]


def test_the_python_api(llama, out, tmp_path):
    recipe = ckptflow.Recipe(source=llama, destination=out, to="megatron", layers=2, tp=2)
    result = ckptflow.convert(recipe, direct=True, cache_dir=tmp_path / "elsewhere")
    assert (result.format, result.layers, result.tp, result.files.keys()) == ("megatron", 2, 2, snapshot(out).keys())


@pytest.mark.parametrize("arguments", ["--help", "inspect {0}", "convert {0} {1} --direct --to megatron --dtype bf16"])
def test_no_heavy_library_is_imported(llama, out, arguments):
    done = command(*arguments.format(llama, out).split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "cyclopts" in imported) == (0, True)
    assert not imported & {"prefect", "torch", "transformers", "huggingface_hub"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_model(tmp_path):
    def peak_megabytes(vocab_size):
        source = make_llama(
            tmp_path / f"source-{vocab_size}", hidden_size=1024, vocab_size=vocab_size, num_hidden_layers=2
        )
        script = (
            "import sys, ckptflow.cli.app as a; assert not a.run(sys.argv[1:]); print(open('/proc/self/status').read())"
        )
        options = [
            "--direct",
            "--to",
            "megatron-ranks",
            "--tp",
            "2",
            "--pp",
            "2",
            "--dtype",
            "bf16",
            "--memory",
            "16MB",
        ]
        status = subprocess.check_output(
            [sys.executable, "-c", script, "convert", source, f"{source}-out", *options], text=True
        )
        return int(status.partition("VmHWM:")[2].split()[0]) / 1000

    assert peak_megabytes(50_000) < peak_megabytes(2_000) + 16  # 410 MB of weights against 16


@pytest.mark.parametrize(("typed", "guess"), [("--overwrit", ["--overwrite"]), ("--submit", [])])
def test_only_a_close_option_is_suggested(capsys, typed, guess):
    assert app.run(["retry", "x", typed]) == 2
    assert re.findall(r"Did you mean (\S+)\?", capsys.readouterr().err) == guess
