"""The `meta` format: `params.json` and a `consolidated.NN.pth` per tensor-parallel rank. Reads Mistral's files too."""

from .. import plain_llama
from ..base import Format
from .names import NAMING
from .source import describe, detect, has_only_params, read
from .target import plan

__all__ = ["META", "describe", "has_only_params"]

META = Format(
    "meta",
    NAMING,
    has_ranks=True,
    detect=detect,
    read=read,
    plan=plan,
    takes=("params",),
    export=plain_llama.without_settings,
)
