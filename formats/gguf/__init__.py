"""The `gguf` format: llama.cpp's one file, with the settings and the tokenizer inside. It is only written."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ...model import Naming
from ...transforms.encodings.ggml import QUANTISERS
from ..base import Reader, Sureness, Writer

NAMING = Naming("GGUF")


def _late(module: str, function: str) -> Callable[..., Any]:
    """The `gguf` package would slow every start."""
    return lambda *arguments: getattr(import_module(f"{__name__}.{module}"), function)(*arguments)


READER = Reader(
    "gguf", "llama.cpp", NAMING, lambda _folder: Sureness.NONE, _late("target", "read"), export=_late("names", "export")
)
WRITER = Writer(
    READER,
    _late("target", "plan"),
    NAMING,
    implied_by=".gguf",
    adopt=_late("target", "adopt"),
    quantisers=QUANTISERS,
    widens_vectors=True,
    is_final=True,
)
