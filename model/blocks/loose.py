"""Tensors that no block of general use has. Their family names them for every format."""

from dataclasses import dataclass
from typing import Any

from .base import Block, Part, Stream


@dataclass(frozen=True)
class Loose(Block):
    """Parts that the family declares itself."""

    slot = "loose"

    declared: tuple[Part, ...] = ()

    def parts(self, stream: Stream) -> tuple[Part, ...]:
        return self.declared

    def facts(self) -> dict[str, Any]:
        return {}

    def tp_obstacle(self, tp: int) -> str | None:
        cut = ((part.name, part.shape[axis]) for part in self.declared if (axis := part.partition.axis) is not None)
        return next((f"does not divide the {size} rows or columns of {name}" for name, size in cut if size % tp), None)


@dataclass(frozen=True)
class Opaque(Loose):
    """Modules that every format keeps as transformers has them. Their parts are what a checkpoint holds."""

    slot = "opaque"


@dataclass(frozen=True)
class Integers(Loose):
    """Tables that a model derives from its config, and saves all the same."""

    slot = "integers"
