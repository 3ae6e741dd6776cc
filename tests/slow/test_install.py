"""A wheel, and an install from a git URL, each run the main job from outside the checkout."""

import json
import subprocess
import sys

import pytest

from support import demo
from support.environment import ROOT, build_wheel, copy_of_project, with_real_hub

pytestmark = pytest.mark.install


def git_url(project):
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *arguments], cwd=project, check=True)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [build_wheel, git_url])
def test_an_install_runs_the_main_job(tmp_path, package):
    requirement, env = package(copy_of_project(tmp_path / "project")), with_real_hub(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    subprocess.run(
        [programs / "pip", "install", "-q", "-c", ROOT / "constraints.txt", requirement], env=env, check=True
    )
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))

    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "project").rename(tmp_path / "gone")
    printed = subprocess.check_output(
        [programs / "ckptflow", *demo.ARGUMENTS.split(), "--json"], cwd=elsewhere, env=env
    )
    result = json.loads(printed)
    assert (result["layers"], result["tp"], result["report"]["level"]) == (4, 3, "bytes")
    assert len(list(elsewhere.glob("out/smol/release/*.distcp"))) == 3
