"""`--help` lists every command without importing one."""

import inspect
import pkgutil
import shlex
import subprocess
import sys

import pytest
from cyclopts import App

from ckptflow import BadInputError
from ckptflow.cli.app import COMMANDS, app, run
from ckptflow.cli.help_pages import EXAMPLES, GROUP_OF
from ckptflow.pipeline.recipe import Recipe


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_line_is_all_that_its_own_help_says(name, capsys):
    path, line = COMMANDS[name]
    command = pkgutil.resolve_name(f"ckptflow.cli.{path}")
    own = command.help if isinstance(command, App) else inspect.getdoc(command)
    assert own.partition("\n\nParameters")[0] == line
    assert run([name, "--help"]) == 0
    assert f"ckptflow {name}" in capsys.readouterr().out


@pytest.mark.parametrize("name", EXAMPLES)
def test_help_starts_with_examples_that_parse(name, capsys):
    assert run([*name.split(), "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"Examples:\n  ckptflow {name}")
    for line in EXAMPLES[name]:
        app.parse_args(shlex.split(line), exit_on_error=False, print_error=False)


def test_commands_and_the_options_of_a_recipe_are_grouped(capsys):
    options = [f"--{name.replace('_', '-')}" for name, field in Recipe.model_fields.items() if not field.is_required()]
    assert {*COMMANDS, *options} - GROUP_OF.keys() == set()
    run(["convert", "--help"])
    text = capsys.readouterr().out.partition("Usage:")[2]
    marks = ["SOURCE --source", "─ The model", "--layers", "─ Parallel layout", "--tp", "─ How to run", "--overwrite"]
    assert sorted(marks, key=text.index) == marks


def test_advice_that_only_convert_can_follow_says_so(monkeypatch, capsys):
    monkeypatch.setattr("ckptflow.formats.locate", lambda *_: refuse("Give --config, or --tokenizer."))
    for command in (["inspect", "x"], ["diff", "x", "y"]):
        assert run(command) == 2
        assert capsys.readouterr().err.endswith("--tokenizer. Only ckptflow convert has --tokenizer.\n")


def refuse(message):
    raise BadInputError(message)


def test_help_imports_no_command():
    script = "import sys, ckptflow.cli.app as app; app.run(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert not {"numpy", "pydantic", "ckptflow.pipeline"} & set(done.stderr.split())
