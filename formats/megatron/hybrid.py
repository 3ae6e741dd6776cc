"""Core's hybrid stack, in which each block is a layer. A pattern has a letter for each."""

from collections.abc import Iterable
from typing import Any

from ...containers import limits
from ...errors import BadInputError, some
from ...families.common.frameworks import Fields
from ...model import Model
from ...model.blocks.base import Block
from ...model.blocks.loose import Loose
from .blocks import entries, stated

PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")
FEED_FORWARD = "-E"
MARKS = {"moe_layer_freq": "E", "linear_attention_freq": "G"}  # each lists the layers that have this letter


def as_plain(fields: Fields) -> tuple[Fields, dict[str, Any]]:
    """The settings as they would be for layers that hold their blocks together, and the facts that they then lack."""
    if not (pattern := next(filter(None, (stated(fields, name, str) for name in PATTERNS)), None)):
        if fields.get("is_hybrid_model"):
            raise BadInputError(f"The checkpoint's settings have is_hybrid_model, but no {PATTERNS[0]}.")
        return fields, {"layer_blocks": None}
    letters, *depths = pattern.replace("|", "").rstrip("/").split("/")
    predictor = next(iter(depths), None) or stated(fields, "mtp_hybrid_override_pattern", str) or ""
    slots = {entry.letter: entry.kind.slot for entry in entries().values() if entry.letter}
    limits.LAYERS.require(len(letters), "The checkpoint's pattern of layers")
    if unknown := sorted(set(letters + predictor) - slots.keys()):
        raise BadInputError(f"The checkpoint's {PATTERNS[0]} has {some(unknown)}, a kind of layer that no family has.")
    takes_turns = all((letter in FEED_FORWARD) == at % 2 for at, letter in enumerate(letters)) and len(letters) % 2 == 0
    size = 2 if takes_turns and fields.get("position_embedding_type") != "none" else 1
    layers = [letters[at : at + size] for at in range(0, len(letters), size)]
    plain: Fields = {name: [int(letter in layer) for layer in layers] for name, letter in MARKS.items()}
    facts = {"layer_blocks": tuple(slots[letter] for letter in letters) if size == 1 else None}
    facts |= {"predictor_blocks": tuple(slots[letter] for letter in predictor)} if size == 1 and predictor else {}
    plain |= {"mtp_num_layers": len(depths)} if depths else {}
    return fields | plain | {"num_layers": len(layers)}, facts


def from_plain(fields: Fields, model: Model) -> Fields:
    letters = _letters(block for layer in model.text.layers for block in layer)
    pattern = "/".join([letters, *(_letters(layer[1:]) for layer in model.predictors)])
    listed = {name: [int(own == letter) for own in letters] for name, letter in MARKS.items() if name in fields}
    return fields | listed | {"num_layers": len(letters), "is_hybrid_model": True, PATTERNS[0]: pattern}


def _letters(blocks: Iterable[Block]) -> str:
    return "".join(entries()[type(block)].letter for block in blocks if not isinstance(block, Loose))
