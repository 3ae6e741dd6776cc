"""NeMo 1: `.nemo` archives, and the Lightning checkpoints of its training runs, which are only read."""

from dataclasses import replace
from typing import Any

from ...model import Checkpoint, Layout
from ..base import Reader, Writer
from . import archive, equivalents, lightning, target
from .model import NEMO_NAMES
from .tokenizers import artifacts, tokenizer_files


def _export(checkpoint: Checkpoint) -> Checkpoint[Any]:
    return artifacts.with_other_members(equivalents.export(checkpoint), checkpoint)


READER = Reader(
    "nemo",
    "NeMo 1",
    NEMO_NAMES,
    archive.detect,
    archive.read,
    takes=("hparams", "checkpoint_name", "megatron_legacy", "tokenizer"),
    export=_export,
    require_files=artifacts.require_kept,
    allowed_sizes=target.allowed_sizes,
)
LIGHTNING = replace(READER, name="lightning", detect=lightning.detect, read=lightning.read, written_as=READER.name)
WRITER = Writer(
    READER,
    target.plan,
    NEMO_NAMES,
    takes=tuple(name for name in vars(Layout()) if name != "etp"),
    implied_by=archive.SUFFIX,
    adopt=lambda checkpoint, storage, _source: equivalents.adopt(checkpoint, storage),
    require_tokenizer=lambda storage, files: tokenizer_files.pack(storage, files, {}),
)
