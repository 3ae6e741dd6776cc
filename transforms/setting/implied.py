"""Fields that say more than their names do. Setting one must not change, or leave stale, something else."""

import re
from collections.abc import Sequence
from contextlib import suppress

from ...errors import BadInputError
from ...families.common.registry import follows_family
from ...model import Config
from ...model.config_parts import Path, part_at, with_part
from ...model.rope import ORIGINAL_LENGTH, SLIDING
from ..encodings.quantisation import unquantised
from . import rope
from .fields import Change, defaults_at

LENGTH, LABELS, LABEL_IDS, PAD = "max_position_embeddings", "id2label", "label2id", "pad_token_id"
KINDS, WINDOW = "layer_types", "sliding_window"
OF_WINDOWS = re.compile(r"\w*sliding_window\w*|max_window_layers|layer_types")


def with_twins(before: Config, after: Config) -> Config:
    """What a part of the config states twice."""
    parts = {name: own for name, own in after.items() if isinstance(own, dict) and isinstance(before.get(name), dict)}
    after = after | {name: with_twins(before[name], own) for name, own in parts.items()}
    is_set = {name for name in (LABELS, LABEL_IDS, ORIGINAL_LENGTH) if after.get(name) != before.get(name)}
    if LABELS in is_set and LABEL_IDS not in is_set and after.get(LABEL_IDS) and after[LABELS]:
        after[LABEL_IDS] = {str(label): int(at) for at, label in after[LABELS].items() if at.isdecimal()}
    if LABEL_IDS in is_set and LABELS not in is_set and after.get(LABELS) and after[LABEL_IDS]:
        after[LABELS] = {str(at): label for label, at in after[LABEL_IDS].items()}
    if ORIGINAL_LENGTH in after and (within := rope.scaling_of(after).get(ORIGINAL_LENGTH)):
        if ORIGINAL_LENGTH in is_set:
            return rope.with_rope(after, (rope.SCALING, ORIGINAL_LENGTH), after[ORIGINAL_LENGTH])
        if within != rope.scaling_of(before).get(ORIGINAL_LENGTH):  # transformers prefers the outer one
            after[ORIGINAL_LENGTH] = within
    return after


def with_windows(before: Config, after: Config, changes: Sequence[Change]) -> Config:
    """transformers derives each layer's kind from other fields, and ignores those once it has saved the kinds."""

    def derived(config: Config, place: Path) -> object:
        return defaults_at(with_part(config, place, part_at(config, place) | {KINDS: None}), place)[0].get(KINDS)

    spots = (place for change in changes if OF_WINDOWS.search(change.name) for place in change.places)
    for place in dict.fromkeys(spots):
        stated, part = part_at(before, place).get(KINDS), part_at(after, place)
        with suppress(BadInputError):  # some configs must state them
            if stated and part.get(KINDS) == stated == derived(before, place):
                after = with_part(after, place, part | {KINDS: derived(after, place)})
        fields = defaults_at(after, place)[0]
        if SLIDING in (fields.get(KINDS) or ()) and not fields.get(WINDOW, True):
            switch = " and use_sliding_window" * ("use_sliding_window" in fields)
            raise BadInputError(f"{KINDS} has layers of {SLIDING}, which need {WINDOW}{switch}.")
    return after


def with_trained_length(before: Config, after: Config, changes: Sequence[Change]) -> Config:
    """A scaled rope takes what it does not state from the length, and so would turn every token otherwise."""
    for place in (place for change in changes if change.key == LENGTH for place in change.places):
        was, part = part_at(before, place), part_at(after, place)
        scaling, length = rope.scaling_of(part), was.get(LENGTH)
        kind = scaling.get("rope_type", scaling.get("type"))
        if kind not in ("yarn", "llama3", "longrope") or type(length) is not int:
            continue
        if not (trained := part.get(ORIGINAL_LENGTH) or scaling.get(ORIGINAL_LENGTH)):
            after = with_part(after, place, rope.with_rope(part, (rope.SCALING, ORIGINAL_LENGTH), trained := length))
        if scaling == rope.scaling_of(was) and not (scaling.get("factor") or scaling.get("attention_factor")):
            raise BadInputError(
                f"This {kind} rope takes its factor from {LENGTH}, so every output would change. "
                f"To keep it, add --set rope_scaling.factor={length / trained:.10g}."
            )
    return after


def require_same_positions(config: Config, changes: Sequence[Change]) -> None:
    if not any(own.key == PAD and own.places for own in changes) or follows_family(config := unquantised(config)):
        return
    from ..in_transformers import empty_model  # it imports torch and transformers

    is_counted = False
    with suppress(BadInputError):  # a model that transformers cannot build may still have its token ids mended
        is_counted = empty_model.counts_positions_from_padding(config)
    if is_counted:
        raise BadInputError(f"This model counts positions from {PAD}, so each token would get another's embedding.")
