"""Keeping some layers of a checkpoint: which tensors stay, and under what numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from ..errors import BadInputError, some
from . import layer_config
from .checkpoint import Checkpoint, Dropped
from .families import follows_family

LAYER_NAME = re.compile(r"((?:[^.]+\.)*?(?:layers|layer|h|blocks|block)\.)(\d+)(\..+)")
OTHER_STACK = re.compile(r"vision|visual|audio|projector|talker|qformer|perceiver|connector|(^|\.)mtp\.")
SELECTION = re.compile(r"\d+(-\d+)?(,\d+(-\d+)?)*", re.ASCII)


def parse_selection(selection: int | str) -> list[range]:
    """`4` is the first four layers. `0-2,31` names layers, counted from 0, and so does `4-4`."""
    text = re.sub(r" *([,-]) *", r"\1", str(selection).strip())
    if not SELECTION.fullmatch(text):
        raise ValueError("give a positive count such as 4, or a selection such as 0-2,31")
    if text.isdigit():
        if not int(text):
            raise ValueError("at least one layer must be kept")
        return [range(int(text))]
    runs = [range(int(run.split("-")[0]), int(run.split("-")[-1]) + 1) for run in text.split(",")]
    if not all(runs) or any(later.start < earlier.stop for earlier, later in pairwise(runs)):
        raise ValueError("list layers in rising order, each once")
    return runs


def keep_layers(checkpoint: Checkpoint, selection: int | str) -> Checkpoint:
    stack, present = _find_stack(checkpoint.tensors)
    config = layer_config.with_layer_count(checkpoint.config, len(present))
    count, prediction_layers = layer_config.layer_count(config), layer_config.prediction_layers(config)
    if not set(range(count)) <= present <= set(range(count + prediction_layers)):
        raise BadInputError(
            f"The config counts {count} layers, but the tensors under {stack} have {len(present)}, "
            f"numbered up to {max(present)}. Check that the config belongs to these weights."
        )
    runs = parse_selection(selection)
    if runs[-1].stop > count:
        raise BadInputError(f"--layers {selection} asks for more than the model has: it has {count} layers.")
    kept = [layer for run in runs for layer in run]
    if len(kept) == count:
        return checkpoint
    if kept != list(range(len(kept))) and not follows_family(checkpoint.config):
        raise BadInputError(
            f"Only the first layers of this {checkpoint.config.get('model_type')} model can be kept: "
            "ckptflow does not know how its layers depend on their position. Give --layers a count."
        )
    if len(kept) <= (attention := layer_config.first_attention_layer(config)):
        checkpoint = checkpoint.warn(
            "No attention layer is kept, and transformers may then fail to load or to generate. "
            f"--layers {attention + 1} keeps one."
        )
    config = layer_config.cut(config, kept)
    numbers = {old: new for new, old in enumerate(kept)}

    def layer_of(name: str) -> int | None:
        match = LAYER_NAME.fullmatch(name)
        return int(match[2]) if match and match[1] == stack else None

    tensors, dropped = {}, []
    for name, tensor in checkpoint.tensors.items():
        layer = layer_of(name)
        if layer in numbers:
            tensors[name.replace(f"{stack}{layer}.", f"{stack}{numbers[layer]}.", 1)] = tensor
        elif layer is not None and layer < count:
            dropped.append(Dropped(name, "layer that --layers leaves out"))
        elif layer is not None or (name.startswith("mtp.") and prediction_layers):
            dropped.append(Dropped(name, "multi-token prediction layer"))
        else:
            tensors[name] = tensor
    copies = tuple(copy for copy in checkpoint.copies if layer_of(copy.name) in (None, *numbers))
    return replace(checkpoint, tensors=tensors, config=config, copies=copies, dropped=(*checkpoint.dropped, *dropped))


def _find_stack(names: Iterable[str]) -> tuple[str, set[int]]:
    """The prefix of the language model's layers, such as `model.layers.`, and their numbers."""
    stacks: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(LAYER_NAME.fullmatch, names)):
        if not OTHER_STACK.search(match[1]):
            stacks[match[1]].add(int(match[2]))
    if len(stacks) != 1:
        found = f"several stacks of layers ({some(stacks)})" if stacks else "no numbered layers"
        raise BadInputError(f"--layers cannot cut this model: its tensor names show {found}.")
    return stacks.popitem()
