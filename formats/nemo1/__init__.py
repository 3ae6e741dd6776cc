"""NeMo 1: `.nemo` archives, and the Lightning checkpoints of its training runs, which are only read."""

from dataclasses import replace

from ..base import Format
from . import archive, equivalents, lightning, target
from .model import NEMO_NAMES
from .tokenizers import artifacts, tokenizer_files

__all__ = ["LIGHTNING", "NEMO", "artifacts", "equivalents", "target", "tokenizer_files"]

NEMO = Format(
    "nemo",
    NEMO_NAMES,
    True,
    archive.detect,
    archive.read,
    target.plan,
    takes=("hparams", "checkpoint_name", "megatron_legacy", "tokenizer"),
    adopt=equivalents.adopt,
    export=equivalents.export,
)
LIGHTNING = replace(NEMO, name="lightning", detect=lightning.detect, read=lightning.read, written_as=NEMO.name)
