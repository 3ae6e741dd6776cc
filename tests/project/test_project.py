"""The package holds what it should, and the docs list the whole public surface."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import ckptflow
from ckptflow.cli.app import COMMANDS, app
from ckptflow.cli.compat.flags import SCRIPTS, help_for
from ckptflow.pipeline.cache_upkeep import CacheState
from ckptflow.pipeline.inspecting.difference import Diff
from ckptflow.pipeline.inspecting.inspection import Inspection
from ckptflow.pipeline.record import Record
from support import demo, manual
from support.environment import OUTER, ROOT, build_wheel, copy_of_project


def test_the_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    project = copy_of_project(tmp_path / "project")
    sources = {path.relative_to(project) for path in project.rglob("*.py")}
    expected = {f"ckptflow/{path}" for path in sources if path.parts[0] not in ("tests", "benchmarks")}
    names = zipfile.ZipFile(build_wheel(project)).namelist()
    assert {name for name in names if ".dist-info/" not in name} == {*expected, "ckptflow/py.typed"}


def test_no_top_level_name_hides_a_standard_module():
    assert not {path.stem for path in ROOT.iterdir()} & sys.stdlib_module_names


def commands(parent):
    for name in parent:
        if not name.startswith("-"):
            yield from [parent[name]] if parent[name].default_command else []
            yield from commands(parent[name])


def listed_in(page):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", manual.prose(ROOT / "docs" / page)))))


def test_the_reference_lists_every_command_flag_field_and_name():
    arguments = [argument for command in commands(app) for argument in command.assemble_argument_collection()]
    flags = {name for argument in arguments for name in argument.names if re.match("--(?!no-|empty-)", name)}
    schemas = [model.model_json_schema() for model in (ckptflow.Result, Inspection, Diff, CacheState, Record)]
    objects = [each for schema in schemas for each in (schema, *schema["$defs"].values())]
    fields = {name for each in objects for name in each.get("properties", ())}
    sources = [path for top in ROOT.glob("[!.]*/__init__.py") for path in top.parent.rglob("*.py")]
    variables = {name for path in sources for name in re.findall(r"CKPTFLOW_\w+", path.read_text())}
    assert {"--tp", "largest_error", "CKPTFLOW_TIMEOUT"} <= flags | fields | variables
    assert {*COMMANDS, *flags, *fields, *variables, *ckptflow.__all__} - listed_in("reference.md") == set()


def test_the_docs_list_every_flag_of_the_old_scripts():
    flags = {flag for script in SCRIPTS for flag in re.findall(r"--[\w-]+", help_for(script))}
    assert "--bcp" in flags
    assert flags - listed_in("old-scripts.md") == set()


def test_the_readme_and_the_makefile_give_the_same_demo():
    assert demo.ARGUMENTS in (ROOT / "README.md").read_text()
    assert demo.PINNED_ARGUMENTS in (ROOT / "Makefile").read_text()


def test_make_works_in_a_folder_with_a_space_and_a_hyphen(tmp_path):
    project = copy_of_project(tmp_path / "my ckptflow-main")
    (project / ".venv").mkdir()
    (project / ".venv" / "bin").symlink_to(Path(sys.executable).parent)
    for stamp in ("installed", "installed-dev", "installed-megatron"):
        (project / ".venv" / stamp).touch()
    env = OUTER | {"PYTEST_ADDOPTS": "tests/pipeline/test_recipe.py", "PYTEST_XDIST_AUTO_NUM_WORKERS": "0"}

    def make(*arguments):
        done = subprocess.run(["make", *arguments], cwd=project, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return done.stdout

    make("--dry-run", *re.search(r"\.PHONY: (.*)", (project / "Makefile").read_text())[1].split())
    assert " passed" in make("test")
