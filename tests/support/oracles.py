"""Runs a checkpoint in the framework that owns it, in a process that shares no code with ckptflow."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

ORACLES = Path(__file__).parents[1] / "oracles"
ENVIRONMENTS = Path(os.environ.get("ORACLE_CACHE") or ORACLES.parents[1] / ".venv" / "oracles")
BORROWED = {"resume": "bridge"}  # environments: that one has Megatron-LM's training code


def run_script(script, *arguments, env=None):
    """Run a file of tests/oracles/ in its oracle's environment."""
    command = list(map(str, [python_for(script.partition("/")[0]), ORACLES / script, *arguments]))
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=1200)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def oracle_logits(name, checkpoint, *options, env=None):
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits.safetensors")
        run_script(f"{name}/oracle.py", checkpoint, "--logits", saved, *options, env=env)
        return load_file(saved)["logits"].clone()


def batch_logits(name, lines, script="oracle.py"):
    """For a dict of command lines, their logits. Importing a framework takes longer than running many models."""
    with tempfile.TemporaryDirectory() as folder:
        saved = {key: Path(folder, f"{at}.safetensors") for at, key in enumerate(lines)}
        batch = Path(folder, "batch.json")
        batch.write_text(json.dumps([list(map(str, [*lines[key], "--logits", saved[key]])) for key in lines]))
        run_script(f"{name}/{script}", "--batch", batch)
        return {key: load_file(path)["logits"].clone() for key, path in saved.items()}


def bridge_failures(lines, script="oracle.py", oracle="bridge"):
    """For a dict of command lines of the bridge oracle, or of one in its environment, why each failed, or None."""
    with tempfile.TemporaryDirectory() as folder:
        (batch := Path(folder, "batch.json")).write_text(json.dumps([*map(_plain, lines.values())], default=str))
        run_script(f"{oracle}/{script}", "--batch", batch)
        failures = json.loads(batch.read_text())
    return {key: failures.get(str(at)) for at, key in enumerate(lines)}


def _plain(line):
    return line | {"flags": _plain(line["flags"])} if isinstance(line, dict) else [*map(str, line)]


def python_for(name):
    """An oracle with requirements of its own gets an environment, which is built on first use."""
    name = BORROWED.get(name, name)
    folder, home = ORACLES / name, ENVIRONMENTS / name
    if not (folder / "requirements.txt").exists():
        return sys.executable
    stamp = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.txt")))).hexdigest()
    ENVIRONMENTS.mkdir(parents=True, exist_ok=True)
    with (ENVIRONMENTS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / stamp).exists():
            _install(folder, home)
            (home / stamp).touch()
    return home / "bin" / "python"


def _python(folder):
    """An oracle that needs another version names it in python.txt. conda-forge has one if this machine does not."""
    if not (folder / "python.txt").exists():
        return sys.executable
    version = (folder / "python.txt").read_text().strip()
    if (found := shutil.which(f"python{version}")) and not subprocess.run([found, "-c", "import ensurepip"]).returncode:
        return found
    if not (home := ENVIRONMENTS / f"python{version}").exists():
        subprocess.run(["micromamba", "create", "-qyp", home, "-c", "conda-forge", f"python={version}"], check=True)
    return home / "bin" / "python"


def _install(folder, home):
    def call(*command):
        subprocess.run(list(map(str, command)), check=True, cwd=folder)

    shutil.rmtree(home, ignore_errors=True)
    call(_python(folder), "-m", "venv", home)
    call(home / "bin" / "pip", "install", "--quiet", "uv")
    install = [home / "bin" / "uv", "pip", "install", "--quiet", "--python", home, "--constraint", "constraints.txt"]
    # uv is several times faster than pip, but does not read pip's settings.
    for link in os.environ.get("PIP_FIND_LINKS", "").split():
        install += ["--find-links", link]
    call(*install, "--requirement", "requirements.txt")
    call(*install, "--no-deps", "--requirement", "without-dependencies.txt")


def largest_difference(first, second):
    assert first.shape == second.shape
    return (first - second).abs().max().item()
