"""The line that says how to load an output can be pasted, whatever the names in it."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from ckptflow.formats import load_line
from ckptflow.formats.load_line import FLAGS_FILE
from ckptflow.pipeline.recipe import FormatName
from support import families, nemo
from support.jobs import made, run, snapshot
from support.llama_formats import plain_llama
from support.models import make_llama

NAMES = ['m$(echo X)"x', "it's `echo X` \\ {destination} é"]
IN_PYTHON = [name for name in get_args(FormatName) if not name.startswith(("megatron", "gguf"))]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return plain_llama(tmp_path_factory.mktemp("source") / "llama")


def shell_words(line):
    return subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("to", ["megatron", "megatron-ranks"])
def test_a_shell_reads_megatrons_flags_as_meant(source, tmp_path, to, name):
    words = shell_words(run(source, tmp_path / name, to=to, dry_run=True).how_to_load)
    assert words[words.index("--load") + 1] == str(tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_a_shell_reads_the_path_for_llama_cpp_as_meant(source, tmp_path, name):
    words = shell_words(run(source, tmp_path / name, to="gguf", exclude="tokenizer*", dry_run=True).how_to_load)
    assert words == ["llama-cli", "-m", str(tmp_path / name / "model.gguf")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("to", IN_PYTHON)
def test_python_reads_the_path_as_meant_and_a_shell_runs_none_of_it(source, tmp_path, to, name):
    line = run(source, tmp_path / name, to=to, dry_run=True).how_to_load
    literal = re.search(r"[(=]('[^']*')[,) ]", f"{line} ")[1]
    within = {"nemo": "model.nemo", "mindspore": "model.ckpt"}.get(to, "")
    assert ast.literal_eval(literal) == str(tmp_path / name / within)
    assert shell_words(literal) == [literal[1:-1]]


def test_the_target_of_an_archive_is_not_printed_as_code(tmp_path):
    odd = "x.print('run'); Model"
    source = nemo.edited(nemo.saved("gpt"), tmp_path / "odd.nemo", config=lambda fields: fields.update(target=odd))
    line = run(source, tmp_path / "out.nemo", dry_run=True).how_to_load
    assert line == f'MegatronGPTModel.restore_from("{tmp_path}/out.nemo", trainer=trainer)'


@pytest.mark.parametrize("to", get_args(FormatName))
def test_an_output_on_the_hub_is_loaded_by_its_name_or_fetched(source, hub, to):
    result = run(source, "hf://org/out@v2", to=to, exclude="tokenizer*", dry_run=True)
    if to.startswith("hf"):
        assert result.how_to_fetch is None
        assert result.how_to_load.endswith('.from_pretrained("org/out", revision="v2")')
    else:
        *command, local = shell_words(result.how_to_fetch)
        assert command == ["hf", "download", "org/out", "--revision", "v2", "--local-dir"]
        assert re.fullmatch(r"\./out-[0-9a-f]{8}", local)
        assert (f'"{local}' in result.how_to_load, "hf://" in result.how_to_load) == (True, False)


def test_a_fetch_brings_just_that_output_even_after_another_of_its_name(llama, hub, tmp_path):
    (here := tmp_path / "here").mkdir()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for source, tp in ((llama, 2), (make_llama(tmp_path / "other", seed=1000), 1)):
        result = run(source, "hf://org/out", to="megatron-ranks", tp=tp, overwrite=True)
        subprocess.run(["sh", "-c", result.how_to_fetch], cwd=here, env=env, capture_output=True, check=True)
    words = shell_words(result.how_to_load)
    fetched = snapshot(here / words[words.index("--load") + 1] / "release")
    assert fetched == snapshot(made(source, tmp_path / "local", to="megatron-ranks", tp=1) / "release")


@pytest.mark.s3
@pytest.mark.parametrize("to", get_args(FormatName))
def test_an_output_on_s3_is_fetched_first(source, s3, to):
    result = run(source, s3.url("a/out"), to=to, exclude="tokenizer*", dry_run=True)
    *command, local = shell_words(result.how_to_fetch)
    assert command == ["aws", "s3", "sync", s3.url("a/out")]
    assert re.fullmatch(r"\./out-[0-9a-f]{8}", local)
    assert (f'"{local}' in result.how_to_load, "s3://" in result.how_to_load) == (True, False)


def test_one_file_on_s3_is_fetched_with_the_companions_that_are_loaded():
    line = f"{load_line.for_python()} and {load_line.for_python('.yaml')}"
    assert load_line.filled(line, "s3://b/m.ckpt", "1f", is_file=True) == (
        'aws s3 cp "s3://b/m.ckpt" "./m.ckpt-1f/m.ckpt" && aws s3 cp "s3://b/m.ckpt.yaml" "./m.ckpt-1f/m.ckpt.yaml"',
        '"./m.ckpt-1f/m.ckpt" and "./m.ckpt-1f/m.ckpt.yaml"',
        None,
    )


def test_a_shell_reads_the_same_flags_from_their_file(tmp_path, monkeypatch):
    result = run(families.make("deepseek_v3", tmp_path / "source").folder, tmp_path / NAMES[1], to="megatron")
    words = shell_words(result.how_to_load)
    pattern = words[words.index("--moe-layer-freq") + 1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / re.sub(r"[][*]", "", pattern)).touch()  # which the pattern matches
    assert "*" in pattern
    assert [part for word in shell_words(result.how_to_load_briefly) for part in word.split("=")] == words


def test_the_file_of_flags_joins_an_earlier_output_and_is_never_carried(source, tmp_path, out, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("ckptflow.formats.megatron.load_directory.flags_file", lambda _line: {})
        run(source, out, to="megatron", tp=2)
    assert run(source, out, to="megatron", tp=2).files_written == 1
    assert run(source, out, to="megatron", tp=2).up_to_date
    back = run(out, tmp_path / "back", to="hf", include="*")
    assert FLAGS_FILE not in f"{back.files} {back.report.dropped}"
    files = snapshot(made(out, tmp_path / "resharded", tp=1, include="*"))
    assert [name for name in files if FLAGS_FILE in name] == [FLAGS_FILE]
    assert b"\n--tensor-model-parallel-size 1\n" in files[FLAGS_FILE]
    (out / "ckptflow.json").unlink()
    assert FLAGS_FILE not in snapshot(made(source, out, to="bridge", overwrite=True))
