"""Whether a changed config still describes the same tensors, and a model that can be built."""

import re
from collections.abc import Sequence

from ...errors import BadInputError
from ...families.common.hugging_face import HUGGING_FACE
from ...families.common.registry import follows_family, model_of
from ...model import Checkpoint, Config
from ...model.config_parts import language_parts, part_at
from ...tensors import DType
from ...tensors.expressions import Shape
from ..encodings.quantisation import unquantised
from .fields import Change, Kind

# With another value the same rows would mean something else, although their number may stay.
DIVIDING = re.compile(
    r"heads?$|heads?_(dim|size|num)|n_head|d_kv|kv_channels|query_group|n_groups|multi_query|decoder_architecture"
    r"|rope_interleave|ngram|seed"
)
# For a model whose code is its own, and is never run.
NEVER_IN_A_SHAPE = re.compile(r".*(dropout|pdrop|eps|epsilon)|rope_(theta|scaling|parameters)|sliding_window")
LENGTHS = ("max_position_embeddings", "max_sequence_length", "model_max_length", "seq_length", "n_positions")
SPARE_POSITIONS = 2  # a table of positions may have that many more rows


def contradiction(checkpoint: Checkpoint, config: Config, changes: Sequence[Change]) -> str | None:
    """Why the checkpoint's tensors are not those of `config`."""
    before, after = unquantised(checkpoint.config), unquantised(config)
    if not (changes := [change for change in changes if change.kind is not Kind.GENERATION]):
        return None
    shapes, dividing = list[list[dict[str, Shape]]](), [change.key for change in changes]
    if is_declared := follows_family(before):
        old, new = model_of(before), model_of(after)
        shapes.append([HUGGING_FACE.shapes(old), HUGGING_FACE.shapes(new)])
        dividing = [*old.facts.differences(new.facts), *(own.key for own in changes if own.kind is Kind.OTHER)]
    if undeclared := [change for change in changes if change.kind is Kind.OTHER or not is_declared]:
        if built := [own for own in map(shapes_in_transformers, (before, after)) if own]:
            shapes.append(built)
        elif unsure := [change.key for change in undeclared if not _is_harmless(checkpoint, change)]:
            return f"Only the model's own code could tell whether the weights depend on {unsure[0]}."
    if cause := next(filter(None, (_difference(*pair) for pair in shapes)), None):
        return cause
    name = next(filter(DIVIDING.search, dividing), None)
    return name and f"The weights are laid out for the {name} that they were trained with."


def shapes_in_transformers(config: Config) -> dict[str, Shape] | None:
    """None if it has no such class. Refuses a config from which it cannot build the model."""
    from ..in_transformers import empty_model  # it imports torch and transformers

    if not (model_class := empty_model.model_class(config)):
        return None
    return {name: own.shape for name, own in empty_model.blank_tensors(model_class, config, DType.F32).items()}


def _difference(old: dict[str, Shape], new: dict[str, Shape]) -> str | None:
    name = next((name for name in old | new if old.get(name) != new.get(name)), None)
    if name in old and name in new:
        return f"{name} has the shape {[*old[name]]}, and would need {[*new[name]]}."
    return name and (f"The model would not use {name}." if name in old else f"The weights have no {name}.")


def _is_harmless(checkpoint: Checkpoint, change: Change) -> bool:
    if change.key not in LENGTHS:
        return bool(NEVER_IN_A_SHAPE.fullmatch(change.key))
    stated = [part_at(checkpoint.config, place).get(change.key) for place in change.places]
    tables = (own.shape for name, own in checkpoint.tensors.items() if re.search("pos|wpe", name))
    sizes = {size - spare for shape in tables for size in shape for spare in range(SPARE_POSITIONS + 1)}
    return not any(type(length) is not int or length in sizes for length in stated) or not sizes


def vocab_size(config: Config) -> int | None:
    if follows_family(plain := unquantised(config)):
        return int(model_of(plain).facts.vocab_size)
    sizes = (part.fields.get("vocab_size") for part in language_parts(config) if part.side != "encoder")
    return next((size for size in sizes if type(size) is int), None)


def require_sound(config: Config) -> None:
    """What builds, and then fails on the first input."""
    stated = [part.fields for part in language_parts(config)]
    for sizes in [model_of(plain).facts] if follows_family(plain := unquantised(config)) else stated:
        heads, groups = sizes.get("num_attention_heads"), sizes.get("num_key_value_heads")
        if type(heads) is type(groups) is int and heads and groups and heads % groups:
            raise BadInputError(f"num_key_value_heads, {groups}, must divide num_attention_heads, {heads}.")
        experts, chosen = sizes.get("num_experts") or sizes.get("num_local_experts"), sizes.get("num_experts_per_tok")
        if type(experts) is type(chosen) is int and experts and chosen and chosen > experts:
            raise BadInputError(f"num_experts_per_tok is {chosen}, and there are only {experts} experts.")
        if sizes.get("rope_theta") and type(width := sizes.get("head_dim")) is int and width % 2:
            raise BadInputError(f"Rope turns pairs of values, so a head cannot be {width} wide.")
