"""The cases of fixtures/resume.tar.xz: runs that Megatron-LM saved with their optimizer."""

import functools
import hashlib
import json
import tempfile
from pathlib import Path

from support.llama_formats import unpack

# Each case, and another layout to move it to.
MOVES = {
    "llama-dp-tp2-dp2": {"tp": 1, "pp": 2},
    "llama-full-tp2-dp2": {"tp": 4, "pp": 1},
    "llama-torch-tp2-dp2": {"tp": 1, "pp": 1},
    "llama-core012-tp2-dp2": {"tp": 1, "pp": 2},
    "llama-tied-dp-pp2-dp2": {"tp": 2, "pp": 1},
    "llama-tied-dp-buckets": {"tp": 1, "pp": 4},
    "mixtral-dp-ep2-dp4": {"tp": 1, "pp": 2, "ep": 1},
    "mixtral-full-ep2-dp4": {"tp": 2, "pp": 1, "ep": 2},
}
TARGETS = ("megatron", "megatron-ranks")


@functools.cache
def _unpacked():
    folder = tempfile.TemporaryDirectory()
    unpack("resume", folder.name)
    return folder


def case(name):
    """Shared between tests, so change only a copy."""
    return Path(_unpacked().name, name)


def recorded(name):
    """The counters, the next losses, and a hash of every tensor, as Megatron-LM had them."""
    return json.loads((case(name) / "losses.json").read_text())


def digest(tensor):
    return hashlib.sha256(tensor.float().contiguous().numpy().tobytes()).hexdigest()[:16]
