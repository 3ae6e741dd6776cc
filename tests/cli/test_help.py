"""`--help` lists every command without importing one."""

import inspect
import pkgutil
import subprocess
import sys

import pytest
from cyclopts import App

from ckptflow.cli.app import COMMANDS, run


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_line_is_all_that_its_own_help_says(name, capsys):
    path, line = COMMANDS[name]
    command = pkgutil.resolve_name(f"ckptflow.cli.{path}")
    own = command.help if isinstance(command, App) else inspect.getdoc(command)
    assert own.partition("\n\nParameters")[0] == line
    assert run([name, "--help"]) == 0
    assert f"ckptflow {name}" in capsys.readouterr().out


def test_help_imports_no_command():
    script = "import sys, ckptflow.cli.app as app; app.run(['--help']); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert not {"numpy", "pydantic", "ckptflow.pipeline"} & set(done.stderr.split())
