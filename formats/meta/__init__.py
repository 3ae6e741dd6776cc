"""The `meta` format: `params.json` and a `consolidated.NN.pth` per tensor-parallel rank. Reads Mistral's files too."""

from .. import plain_llama
from ..base import Reader, Writer
from .names import NAMING
from .source import describe, detect, has_only_params, read
from .target import plan

__all__ = ["WRITER", "has_only_params"]

READER = Reader(
    "meta",
    "Meta",
    NAMING,
    detect,
    read,
    ("params",),
    reads_named_file=True,
    describe=describe,
    export=plain_llama.without_settings,
)
WRITER = Writer(READER, plan, takes=("tp",))
