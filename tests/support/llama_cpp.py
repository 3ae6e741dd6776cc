"""Logits and token ids from llama.cpp itself: conda-forge's CPU build, which is installed on first use."""

import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile

import numpy as np
import torch

from support.models import IDS
from support.oracles import ENVIRONMENTS, ORACLES

BUILD = "9222"
HOME = ENVIRONMENTS / f"llama.cpp-{BUILD}"


@functools.cache
def _probe():
    source = ORACLES / "gguf" / "probe.c"
    program = HOME / "bin" / f"probe-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    ENVIRONMENTS.mkdir(parents=True, exist_ok=True)
    with (ENVIRONMENTS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            package = f"llama.cpp={BUILD}=cpu*"
            subprocess.run(["micromamba", "create", "-qyp", HOME, "-c", "conda-forge", package], check=True)
            places = [f"-I{HOME}/include", f"-L{HOME}/lib", f"-Wl,-rpath,{HOME}/lib"]
            subprocess.run(["cc", "-O1", "-o", program, source, *places, "-lllama"], check=True)
    return program


def _call(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"})
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def logits(file, ids=IDS):
    return torch.frombuffer(bytearray(_call(_probe(), "logits", file, *ids)), dtype=torch.float32).view(len(ids), -1)


def token_ids(file, text):
    """Special tokens are added and parsed."""
    with tempfile.NamedTemporaryFile() as source:
        source.write(text.encode())
        source.flush()
        return np.frombuffer(_call(_probe(), "tokenize", file, source.name), np.int32).tolist()


def quantise(file, kind, out, *options):
    _call(_probe().with_name("llama-quantize"), *options, file, out, kind, 1)
    return out
