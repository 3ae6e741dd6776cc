"""Finds a model's stacks of layers, by pairing numbered tensor names with the counts in its config."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ....errors import BadInputError, some
from ....model import Config, prediction
from ....model.config_parts import Path, Side, SubConfig, language_parts, type_at
from ....model.tensor_names import TOWER, first_index
from . import traits

COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers")
VAGUE_COUNTS = ("num_blocks", "n_blocks", "layers", "depth")  # these count only where nothing else does
SIDE_COUNTS = ("{}_layers", "num_{}_layers", "{}_num_hidden_layers", "{}_num_layers")
PATTERNS = ("layers_block_type", "hybrid_override_pattern")  # their length is the count
LAYERS = re.compile(r"(^|[._])(layers?|h|blocks?)\.$")
LANGUAGE_STACK = re.compile(r"language|text|llm|^(model\.|thinker\.model\.)?layers\.$")
NOT_BY_LAYER = re.compile(r"altup|embed|head|proj|classifier|pooler|dense|merger|score|mlp")


@dataclass(frozen=True)
class Stack:
    """`lists` are name prefixes, such as `model.layers.`, with the layer that their entry 0 belongs to.

    `parts` are the parts of the config that describe the stack, its own first, with the fields that count its layers.
    """

    lists: dict[str, int]
    count: int
    side: Side
    parts: dict[Path, list[str]]
    unknown_stacks: list[str]  # the model's other stacks that have no tower's name
    is_guest: bool  # a decoder whose config is its encoder's, apart from the fields that are named after it

    @property
    def prefix(self) -> str:
        return next(iter(self.lists))

    def locate(self, name: str) -> tuple[str, int, str] | None:
        """The list, the layer and the rest of a name."""
        found = first_index(name)
        return (found[0], found[1] + self.lists[found[0]], found[2]) if found and found[0] in self.lists else None


def stated_layer_count(config: Config) -> int | None:
    """The depth of the language model, or of its decoder."""
    parts = sorted(language_parts(config), key=lambda part: part.side == "encoder")
    counts = (_count(part, _count_fields(part, "decoder", alone=True)) for part in parts)
    return next(filter(None, counts), None)


def find_stacks(config: Config, names: Iterable[str]) -> list[Stack]:
    """The one stack of a language model, or the two of an encoder-decoder. Towers are not among them."""
    lists: dict[str, set[int]] = defaultdict(set)
    predicting: dict[str, set[int]] = defaultdict(set)
    for prefix, number, rest in filter(None, map(first_index, names)):
        if not prediction.MODULE.search(prefix):
            lists[prefix].add(number)
            if prediction.TENSOR.match(rest):
                predicting[prefix].add(number)
    parts = list(language_parts(config))
    own = {prefix: numbers for prefix, numbers in lists.items() if not TOWER.search(prefix)}
    if not any(map(LAYERS.search, own)) and len(parts) == 1 and any(map(LAYERS.search, lists)):
        own = lists  # a vision or audio model on its own
    layered = [prefix for prefix in own if LAYERS.search(prefix)]
    if not layered:  # each kind of module may have a list of its own
        layered = [prefix for prefix in own if len(own[prefix]) == stated_layer_count(config)][:1]
    if not layered:
        raise BadInputError("--layers cannot cut this model: its tensor names show no numbered layers.")

    chosen = _choose(layered, own, parts)
    unknown = [prefix for prefix in layered if prefix not in chosen]
    if beside := [prefix for prefix in unknown if _parent(prefix) in map(_parent, chosen)]:
        raise BadInputError(
            f"--layers cannot cut this model: {some(beside)} lies beside {some(chosen)}, and may depend on its depth."
        )
    stacks = []
    for prefix, side in chosen.items():
        count, counted = _counts(parts, side, len(chosen) == 1, own[prefix] - predicting[prefix])
        spare = range(count, count + _prediction_layers(parts, config))
        if not set(range(count)) <= own[prefix] <= {*range(count), *spare, *predicting[prefix]}:
            raise BadInputError(
                f"The config counts {count} layers, but the tensors under {prefix} have {len(own[prefix])}, "
                f"numbered up to {max(own[prefix])}. Check that the config belongs to these weights."
            )
        others = {other: numbers for other, numbers in own.items() if other not in layered or other == prefix}
        is_guest = side == "decoder" and len(chosen) == 2 and not any(part.side for part in parts)
        stacks.append(Stack(_lists_of(prefix, others, count), count, side, counted, unknown, is_guest))
    return stacks


def _choose(prefixes: list[str], lists: dict[str, set[int]], parts: list[SubConfig]) -> dict[str, Side]:
    """Narrow the candidates down by their names, and then by their lengths."""
    prefixes = list(filter(LANGUAGE_STACK.search, prefixes)) or prefixes
    sides: dict[str, Side] = {
        prefix: "decoder" if "decoder" in prefix else "encoder" if "encoder" in prefix else "" for prefix in prefixes
    }
    if sorted(sides.values()) == ["decoder", "encoder"]:
        encoder, decoder = sorted(sides, key=sides.__getitem__, reverse=True)
        described = any(part.side == "encoder" or _side_fields(part, "encoder") for part in parts)
        plain = any(_count_fields(part, "encoder", alone=False) for part in parts)
        if described or (plain and encoder.replace("encoder", "decoder") == decoder):
            return {encoder: "encoder", decoder: "decoder"}
        return {decoder: "decoder"}  # the encoder is a tower
    if len(prefixes) > 1:
        count = stated_layer_count(parts[-1].fields)
        prefixes = [prefix for prefix in prefixes if len(lists[prefix]) == count] or prefixes
    if len(prefixes) > 1:
        raise BadInputError(
            f"--layers cannot cut this model: its tensor names show several stacks of layers ({some(prefixes)}), "
            "and its config does not say which is the language model."
        )
    return {prefixes[0]: sides[prefixes[0]]}


def _counts(parts: list[SubConfig], side: Side, alone: bool, present: set[int]) -> tuple[int, dict[Path, list[str]]]:
    """The stack's depth, and the fields that state it. An outer config's count is a copy only if it is equal."""
    parts = [part for part in parts if part.side in ("", side) or not side]
    own = parts[0]
    fields = {part.path: _count_fields(part, side, alone) for part in parts}
    count = next(filter(None, (_count(part, fields[part.path], strict=True) for part in parts)), None)
    if count is None and not own.path and not (side == "decoder" and not alone):
        raise BadInputError(f"--layers cannot cut this model: its config has none of {', '.join(COUNTS)}.")
    if count is None:  # it equals its default: the encoder's count, or the one that a nested config leaves out
        count = len(present)
        fields[own.path] = [COUNTS[0] if alone or own.side else "num_decoder_layers"]
    copies = {part.path: fields[part.path] if _count(part, fields[part.path]) == count else [] for part in parts}
    return count, copies | {own.path: fields[own.path]}


def _count_fields(part: SubConfig, side: Side, alone: bool) -> list[str]:
    plain = [name for name in COUNTS if part.fields.get(name) is not None]
    if part.fields.get("model_type") == "xlstm" or not plain:
        plain += [name for name in VAGUE_COUNTS if type(part.fields.get(name)) is int]
    if side and (named := _side_fields(part, side)):
        return named + (plain if side == "encoder" or part.side else [])
    return [] if side == "decoder" and not alone and not part.side else plain


def _side_fields(part: SubConfig, side: Side) -> list[str]:
    return [name for form in SIDE_COUNTS if part.fields.get(name := form.format(side)) is not None]


def _count(part: SubConfig, names: list[str], *, strict: bool = False) -> int | None:
    stated = {name: part.fields.get(name) for name in names}
    if part.fields.get("model_type") in traits.COUNTS_HALVES and type(halves := stated.get(COUNTS[0])) is int:
        stated[COUNTS[0]] = halves // 2
    if not stated:
        return next((len(value) for name in PATTERNS if isinstance(value := part.fields.get(name), list | str)), None)
    first = stated[names[0]]
    if type(first) is int and first > 0 and all(value == first for value in stated.values()):
        return first
    if strict:
        found = " and ".join(f"{name} = {value!r}" for name, value in stated.items())
        raise BadInputError(f"--layers cannot cut this model: its config counts its layers as {found}.")
    return None


def _prediction_layers(parts: list[SubConfig], config: Config) -> int:
    """How many multi-token prediction layers may follow the counted ones."""
    stated = [part.fields[name] or 0 for part in parts for name in prediction.COUNTS if name in part.fields]
    if not all(isinstance(count, int) for count in stated):
        raise BadInputError(f"The config's {' or '.join(prediction.COUNTS)} must be a whole number.")
    return max(stated, default=int(type_at(config, parts[0].path) in prediction.BY_DEFAULT))


def _lists_of(prefix: str, lists: dict[str, set[int]], count: int) -> dict[str, int]:
    """The stack's own list, and any others that have an entry for each layer."""
    found = {prefix: 0}
    for other, numbers in lists.items():
        known = [first for ending, first in traits.COMPANION_LISTS.items() if other.endswith(ending)]
        alongside = other != prefix and numbers == set(range(count))
        if known or (alongside and not LAYERS.search(prefix)):
            found[other] = known[0] if known else 0
        elif alongside and count > 2 and not NOT_BY_LAYER.search(other):
            raise BadInputError(
                f"--layers cannot cut this model: {other} is numbered like its layers, and may or may not follow them."
            )
    return found


def _parent(prefix: str) -> list[str]:
    return prefix.split(".")[:-2]
