"""The line that says how to load an output can be pasted, whatever the names in it."""

import ast
import re
import subprocess
from typing import get_args

import pytest

from ckptflow.pipeline.recipe import FormatName
from support import nemo
from support.jobs import run
from support.llama_formats import plain_llama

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
