"""Runs a checkpoint in the framework that owns it, in a process that shares no code with ckptflow."""

import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

ORACLES = Path(__file__).parents[1] / "oracles"


def oracle_logits(name, checkpoint, *options, env=None):
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits.safetensors")
        arguments = [sys.executable, ORACLES / name / "oracle.py", checkpoint, "--logits", saved, *options]
        done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, env=env, timeout=600)
        assert done.returncode == 0, done.stderr
        return load_file(saved)["logits"].clone()


def largest_difference(first, second):
    assert first.shape == second.shape
    return (first - second).abs().max().item()
