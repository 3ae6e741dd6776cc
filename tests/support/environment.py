"""Keeps tests away from the user's settings and from every server but their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "fixtures" / "stored"
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
    "MASTER_ADDR": "127.0.0.1",
}
TOKEN = "hf_dummy_token_of_the_tests"
S3_KEY, S3_SECRET = "testing", "dummy-secret-of-the-tests"
OUTER = {
    name: value
    for name, value in os.environ.items()
    # Tests start hundreds of processes, and without bytecode each would compile what it imports.
    if not name.startswith(("PREFECT_", "CKPTFLOW_", "AWS_", "FSSPEC_", "PYTHONDONTWRITEBYTECODE"))
}


def s3_settings(home, endpoint):
    keys = {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
    files = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "FSSPEC_CONFIG_DIR")
    return keys | {"AWS_ENDPOINT_URL": endpoint} | {name: str(home / name.lower()) for name in files}


def isolate(home, hub_endpoint, s3_endpoint):
    for name in os.environ.keys() - OUTER.keys() | {"HF_HUB_OFFLINE", "HF_HUB_CACHE"}:
        os.environ.pop(name, None)
    os.environ.update(QUIET, PREFECT_HOME=str(home / "prefect"), HF_HOME=str(home / "huggingface"))
    os.environ.update(HF_ENDPOINT=hub_endpoint, HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1")
    os.environ.update(s3_settings(home, s3_endpoint))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # with tiny models, further threads only spin


def with_real_hub(home):
    """The environment of a new user, for a subprocess."""
    folders = {"PREFECT_HOME": "prefect", "CKPTFLOW_CACHE_DIR": "cache", "HF_HUB_CACHE": "hub"}
    return OUTER | QUIET | {name: str(home / folder) for name, folder in folders.items()}


def copy_of_project(folder):
    """The working tree, without what .gitignore names."""
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", *ignored))


def build_wheel(project):
    wheels = project.parent / "wheels"
    arguments = [sys.executable, "-m", "build", "--no-isolation", "--outdir", wheels, project]
    subprocess.run(arguments, cwd=project.parent, check=True, capture_output=True)
    return next(wheels.glob("*.whl"))
