"""Core's names and settings for each kind of block. Each file here has `ENTRIES`, and is found by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from ....errors import BadInputError
from ....families.common.frameworks import Fields
from ....model import Facts, Rule
from ....model.blocks.base import Block
from ....model.typed import SETTINGS, typed

Table = Mapping[str, tuple[str, type]]  # a fact, Core's field with the same value, and the type of that value
Flag = Callable[[Any], Fields | None]  # Megatron-LM's flags for a field's value; None if it has none for that value


@dataclass(frozen=True)
class CoreBlock:
    """`rules` name its parts within a layer. `write` and `read` see every model, and give nothing if it is absent."""

    kind: type[Block]
    rules: Sequence[Rule]
    on_disk: Sequence[Rule] = ()  # where torch_dist stores apart what is fused in memory
    letter: str = ""  # in a hybrid's pattern
    variants: tuple[str, ...] = ()  # the values of experimental_attention_variant that mean it
    same: Table = field(default_factory=dict)
    also_spelled: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # further fields, in any dialect, by fact
    write: Callable[[Facts], Fields] = lambda _facts: {}
    read: Callable[[Fields, Mapping[str, Any]], dict[str, Any]] = lambda _fields, _facts: {}
    order: int = 9  # of its settings, which decides the bytes of the files that hold them
    flags: Mapping[str, Flag] = field(default_factory=dict)  # a field without one keeps a model from Megatron-LM


@cache
def entries() -> dict[type[Block], CoreBlock]:
    found = [entry for file in iter_modules(__path__) for entry in import_module(f"{__name__}.{file.name}").ENTRIES]
    return {entry.kind: entry for entry in sorted(found, key=lambda entry: entry.order)}


def own_flags(*names: str, **renamed: str) -> dict[str, Flag]:
    """For fields whose flag takes their value. A switch must be off by default."""

    def flag(name: str) -> Flag:
        return lambda value: {name: value}

    return {name: flag(renamed.get(name, name)) for name in (*names, *renamed)}


def negated(**switches: str) -> dict[str, Flag]:
    """For fields that are true unless this switch is given."""

    def flag(name: str) -> Flag:
        return lambda value: {name: not value}

    return {name: flag(switch) for name, switch in switches.items()}


def implied(*names: str) -> dict[str, Flag]:
    """For fields that follow from other flags."""
    return dict.fromkeys(names, lambda _value: {})


def stated(fields: Fields, name: str, kind: Any) -> Any:
    return typed(fields, name, kind, holder=SETTINGS)


def read_same(fields: Fields, table: Table) -> dict[str, Any]:
    return {fact: value for fact, field in table.items() if (value := stated(fields, *field)) is not None}


def write_same(facts: Facts, table: Table) -> Fields:
    return {name: facts[fact] for fact, (name, _) in table.items()}


def marks(layers: Sequence[int], facts: Facts) -> list[int]:
    return [int(layer in layers) for layer in range(facts.num_hidden_layers)]


def marked(fields: Fields, name: str, count: int, by_period: Callable[[int, int], object]) -> tuple[int, ...]:
    """The layers that a field picks, by a mark for each or by a period."""
    if isinstance(period := fields.get(name), int | None):
        return tuple(layer for layer in range(count) if not period or by_period(layer, period))
    return tuple(layer for layer, mark in enumerate(numbers(fields, name, count)) if mark)


def numbers(fields: Fields, name: str, count: int) -> list[Any]:
    values = fields[name]
    if (
        not isinstance(values, list | tuple)
        or len(values) != count
        or not all(isinstance(v, int | float) for v in values)
    ):
        raise BadInputError(f"The checkpoint's settings have {name} = {values!r:.80}, where {count} numbers belong.")
    return list(values)
