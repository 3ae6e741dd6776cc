"""Moves tensors between two sets of names by one table, for models that are of no family."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ....errors import BadInputError, some
from ....families.common.hugging_face import HUGGING_FACE
from ....model import Checkpoint, Config, Copy, Dropped
from ....model.checkpoint import DERIVED_RULE
from ....model.rules import join, take_apart
from ....model.tensor_names import DERIVED_BUFFER
from ....model.typed import typed
from ....tensors import Tensor
from ..rules import Rules


class Fused(NamedTuple):
    """NeMo's tensor, and the Hugging Face tensors in it. Each is cut into `groups`, and the groups take turns."""

    name: str
    modules: tuple[str, ...]
    groups: int = 1


def stated(config: Config, defaults: Mapping[str, Any]) -> Config:
    """These fields of a Hugging Face config, each of its default's type."""
    return {name: typed(config, name, type(default), default) for name, default in defaults.items()}


def without_copies(checkpoint: Checkpoint, copies: Mapping[str, str]) -> Checkpoint:
    """Keep a tied tensor once, under the name that its other names map to."""
    tensors, found, dropped = dict(checkpoint.tensors), [], []
    for second, first in copies.items():
        if (tensor := tensors.pop(second, None)) is not None and tensors.setdefault(first, tensor) != tensor:
            found.append(Copy(first, f"{second}, which is tied to it", tensors[first], tensor))
        dropped += [Dropped(second, "copy of a tied tensor")] if tensor is not None else []
    return replace(
        checkpoint, tensors=tensors, copies=(*checkpoint.copies, *found), dropped=(*checkpoint.dropped, *dropped)
    )


def fuse(checkpoint: Checkpoint, table: list[Fused], rules: Rules, vocab_size: int) -> Checkpoint:
    checkpoint = _exactly(checkpoint, [name for rule in table for name in rule.modules])
    tensors = {}
    for rule in table:
        parts = [checkpoint.tensors[name] for name in rule.modules]
        if len({(part.dtype, part.shape) for part in parts}) > 1 or not parts[0].shape:
            raise BadInputError(f"{some(rule.modules)} differ in dtype or shape, and NeMo has them in one tensor.")
        if rules[rule.name].is_vocabulary and parts[0].shape[0] != vocab_size:
            raise BadInputError(f"{rule.modules[0]} has {parts[0].shape[0]} rows, but vocab_size is {vocab_size}.")
        tensors[rule.name] = join(parts, rule.groups)
    rules.check(tensors, "the source")
    return replace(checkpoint, tensors=tensors, padding=())


def separate(checkpoint: Checkpoint, table: list[Fused]) -> Checkpoint:
    checkpoint = _exactly(checkpoint, [rule.name for rule in table])
    tensors: dict[str, Tensor] = {}
    for rule in table:
        fused, count = checkpoint.tensors[rule.name], len(rule.modules)
        parts = take_apart(fused, [fused.shape[0] // count] * count, rule.groups) if count > 1 else [fused]
        tensors.update(zip(rule.modules, parts, strict=True))
    return replace(checkpoint, naming=HUGGING_FACE, tensors=tensors, padding=())


def _exactly(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    if missing := [name for name in names if name not in checkpoint.tensors]:
        raise BadInputError(f"The checkpoint lacks {some(missing)}, which its config calls for.")
    spare = sorted(checkpoint.tensors.keys() - set(names))
    if unmapped := [name for name in spare if not DERIVED_BUFFER.search(name)]:
        raise BadInputError(
            f"The other format has no place for {some(unmapped)}, and dropping weights changes a model."
        )
    dropped = (Dropped(name, DERIVED_RULE) for name in spare)
    return replace(checkpoint, dropped=(*checkpoint.dropped, *dropped))
