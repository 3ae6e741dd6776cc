"""Which GPUs this machine has, found without importing torch, which would keep memory on each."""

import os
import subprocess
from itertools import takewhile

VISIBLE = "CUDA_VISIBLE_DEVICES"
NO_GPU = "No GPU was found, so the GPU worker runs on the CPU."


def find_gpus() -> list[str]:
    """One value of `CUDA_VISIBLE_DEVICES` for each. If that is set already, it chooses among them."""
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        present = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    if VISIBLE not in os.environ:
        return present
    chosen = (name.strip() for name in os.environ[VISIBLE].split(","))
    return list(dict.fromkeys(takewhile(lambda name: name and not name.startswith("-"), chosen)))  # as CUDA reads it
