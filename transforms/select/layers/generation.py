"""Making the settings of generation that name layers follow a cut. Older releases keep them in the config."""

from typing import Any

from ....model import Config
from .config import LOOKS_LIKE_NUMBERS
from .cut import Cut, are_numbers

ALIGNMENT = "alignment_heads"
EARLY_EXIT = "assistant_early_exit"


def follow_generation(generation: Config, config: Config, cut: Cut) -> Config:
    edited = follow_alignment(generation, config, cut)
    for name, value in generation.items():
        if name == EARLY_EXIT and type(value) is int:
            edited[name] = max(1, sum(layer < value for layer in cut.kept))
        elif value and are_numbers(value) and LOOKS_LIKE_NUMBERS.fullmatch(name):
            edited[name] = cut.renumber(value) or None
    return edited


def follow_alignment(fields: Config, config: Config, cut: Cut) -> Config:
    """Whisper times its words by certain heads, listed as pairs of layer and head, and fails without any.

    If none of them is kept, it gets what OpenAI's code starts from: every head of the later half of the decoder.
    """
    heads: Any = fields.get(ALIGNMENT)
    if not heads or not isinstance(heads, list) or not all(are_numbers(pair) and len(pair) == 2 for pair in heads):
        return dict(fields)
    kept = [[cut.kept.index(layer), head] for layer, head in heads if layer in cut.kept]
    if not kept:
        depth, stated = len(cut.kept), config.get("decoder_attention_heads")
        count = stated if type(stated) is int else 1 + max(head for _, head in heads)
        kept = [[layer, head] for layer in range(depth // 2, depth) for head in range(count)]
        cut.warnings.append(f"No layer of {ALIGNMENT} is kept, so it now lists every head from layer {depth // 2} on.")
    return fields | {ALIGNMENT: kept}
