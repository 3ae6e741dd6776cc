"""Brings two checkpoints under the same names, and compares their configs. Unlike a job, it bears with faults."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import BadInputError
from ...families.common.hugging_face import HUGGING_FACE, fused, respelled, settled
from ...families.common.registry import family, known_model
from ...formats import nemo1, portable
from ...model import EMBEDDING, HEAD, Checkpoint, Config, Copy, Model
from ...model.blocks.base import NEUTRAL
from ...model.tensor_names import DERIVED_BUFFER
from ...tensors import Tensor
from ...transforms.precision import DTYPE_FIELDS

BOOKKEEPING = ("transformers_version", "_name_or_path", "name_or_path", "_attn_implementation_autoset")


@dataclass
class Side:
    """`transposed` names stored matrices that fit the config only when turned, and were turned to be separated."""

    tensors: dict[str, Tensor]
    copies: tuple[Copy, ...]
    transposed: list[str] = field(default_factory=list)


def align(first: Checkpoint, second: Checkpoint) -> tuple[Side, Side]:
    try:
        first, second = portable(first), portable(second)
    except BadInputError:
        if first.naming != second.naming:
            raise
        return Side(first.tensors, first.copies), Side(second.tensors, second.copies)
    return _side(first, first.config or second.config), _side(second, second.config or first.config)


def _side(checkpoint: Checkpoint[Any], config: Config) -> Side:
    """Under Hugging Face's names, if `config` says how. Tensors that have no place keep their own names."""
    if checkpoint.model:
        return Side({bound.name: tensor for bound, tensor in fused(checkpoint, HUGGING_FACE)}, checkpoint.copies)
    if not (model := known_model(config)):
        return Side(checkpoint.tensors, checkpoint.copies)
    with suppress(BadInputError):
        checkpoint, model = settled(replace(checkpoint, config=config), model)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not DERIVED_BUFFER.search(name)}
    naming, transposed = checkpoint.naming, []
    tables = {naming.name_of(role, model) for role in (EMBEDDING, HEAD)}
    for bound in () if naming is HUGGING_FACE else naming.bind(model, tensors):
        if (tensor := tensors.get(name := bound.name)) is None or tensor.shape == (shape := bound.shape):
            continue
        if name in tables and tensor.shape[1:] == shape[1:] and tensor.shape > shape:
            tensors[name] = tensor.slice(0, 0, shape[0])
        elif tensor.shape == shape[::-1]:
            tensors[name] = tensor.transpose()
            transposed.append(name)
    return Side(respelled(tensors, naming, model), checkpoint.copies, transposed)


def config_differences(first: Checkpoint, second: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """Spellings and defaults do not count. The dtype is left to the tensors, and so is a vocabulary that is unknown."""
    if not (first.config and second.config):
        return {}
    sides = nemo1.equivalents.comparable(first, second)
    ours, theirs = (dict(_flattened(side.config)) for side in sides)
    stated = {name: (ours.get(name), theirs.get(name)) for name in sorted(ours | theirs)}
    stated = {name: pair for name, pair in stated.items() if pair[0] != pair[1] and repr(pair[0]) != repr(pair[1])}
    one, other = (known_model(side.config) for side in sides)
    if not (one and other):
        return stated
    found = {name: tuple(map(_plain, pair)) for name, pair in one.facts.differences(other.facts).items()}
    if any(side.vocab_is_padded for side in sides):
        found.pop("vocab_size", None)
    if not any(side.config_is_derived for side in sides):
        covered = {name.partition(".")[0] for side in (one, other) for name in _fields_of(side)}
        rest = (name for name in stated if name.removeprefix("text_config.").split(".")[0] not in covered)
        found |= {name: stated[name] for name in rest if None not in stated[name]}
    return found


def _fields_of(model: Model) -> set[str]:
    """The config's own names for the model's facts."""
    own = family(model.family)
    return {*NEUTRAL, *(own.text or own).write(model.facts), "rope_parameters", "layer_types"}


def _plain(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float | str | tuple) else str(value)


def _flattened(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With rope settings in the spelling of transformers 4."""
    for name, stated in config.items():
        value = _untagged(stated)
        if name in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            rope = {"rope_type" if key == "type" else key: item for key, item in value.items() if item != "default"}
            yield from ((prefix + key, rope.pop(key)) for key in ("rope_theta", "partial_rotary_factor") if key in rope)
            yield from _flattened(rope, f"{prefix}rope_scaling.")
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif name not in (*BOOKKEEPING, *DTYPE_FIELDS):
            yield prefix + name, value


def _untagged(value: Any) -> Any:
    """transformers 5 spells Infinity and NaN as objects, and version 4 as numbers."""
    if isinstance(value, list):
        return [*map(_untagged, value)]
    is_tagged = isinstance(value, dict) and value.keys() == {"__float__"}
    return float(value["__float__"]) if is_tagged and value["__float__"] in ("Infinity", "-Infinity", "NaN") else value
