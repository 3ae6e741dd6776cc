"""A choice of layers from one stack, and the small steps by which a config's fields follow it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from ....errors import BadInputError
from ....hazards import Hazard
from ....model import Config
from .stacks import Stack


@dataclass
class Cut:
    """The layers that stay of a stack. `kept[j]` becomes layer j."""

    stack: Stack
    kept: list[int]
    warnings: list[str] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    predictors: list[int] | None = None  # unless prediction layers are dropped, those that are numbered like layers
    loses_attention: bool = False
    tells_layers_apart: bool = False  # whether the config has been seen to make layers differ

    @property
    def count(self) -> int:
        return self.stack.count

    @property
    def numbers(self) -> dict[int, int]:
        return {old: new for new, old in enumerate([*self.kept, *(self.predictors or ())])}

    @property
    def is_prefix(self) -> bool:
        return self.kept[-1] == len(self.kept) - 1

    def keeps_pattern(self, holds: Callable[[int], Any]) -> bool:
        """Whether a rule says the same of each kept layer under its new number."""
        return all(holds(old) == holds(new) for new, old in enumerate(self.kept))

    def renumber(self, layers: list[int], first: int = 0) -> list[int]:
        return [self.kept.index(layer - first) + first for layer in layers if layer - first in self.kept]


def select(name: str, value: list[Any] | str, cut: Cut) -> Config:
    if len(value) < cut.count:
        raise cannot_follow(name, f"it has {len(value)} entries for {cut.count} layers")
    if name in ("indexer_types", "index_topk_pattern"):
        own = [layer for layer, kind in enumerate(value) if kind not in ("shared", "S")]
        require_sources(name, {old: max((at for at in own if at <= old), default=old) for old in cut.kept}, cut)
    picked = [value[layer] for layer in cut.numbers if layer < len(value)]
    return {name: "".join(picked) if isinstance(value, str) else picked}


def require_sources(name: str, sources: dict[int, int], cut: Cut) -> None:
    for layer, source in sources.items():
        if source not in cut.kept:
            raise cannot_follow(name, f"layer {layer} uses the results of layer {source}, so keep that one too")


def is_period(value: Any) -> TypeGuard[int]:
    return type(value) is int and value > 0


def are_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def cannot_follow(name: str, why: str) -> BadInputError:
    return BadInputError(f"The config's {name} cannot follow this choice of --layers: {why}.")
