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


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """One environment for both, since its dependencies take minutes to install."""
    folder = tmp_path_factory.mktemp("install") / "venv"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


@pytest.mark.parametrize("package", [build_wheel, git_url])
def test_an_install_runs_the_main_job(tmp_path, programs, package):
    requirement, env = package(copy_of_project(tmp_path / "project")), with_real_hub(tmp_path)
    subprocess.run([programs / "pip", "uninstall", "-qy", "ckptflow"], env=env, check=True)
    install = ["install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", requirement]
    subprocess.run([programs / "pip", *install], env=env, check=True)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "project").rename(tmp_path / "gone")
    printed = subprocess.check_output(
        [programs / "ckptflow", *demo.PINNED_ARGUMENTS.split(), "--json"], cwd=elsewhere, env=env
    )
    result = json.loads(printed)
    assert (result["layers"], result["tp"], result["report"]["level"]) == (4, 3, "bytes")
    assert len(list(elsewhere.glob("out/smol/release/*.distcp"))) == 3
