"""Keeping some layers of a checkpoint: which tensors stay, and under what numbers."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ....errors import BadInputError, some
from ....families.common.registry import MODEL_TYPES, family_of
from ....model import prediction
from ....model.checkpoint import Checkpoint, Dropped
from ....model.config_parts import language_parts, part_at, type_at
from ....model.structure import PREDICTOR
from ....model.tensor_names import TOWER
from ....storage import Storage
from ....tensors import Tensor, Zeros, concatenate
from ...encodings.module_lists import Renumbering, edit_side_file, renumber_modules
from ...precision import QUANTISATION_FIELDS
from . import traits
from .config import follow
from .cut import Cut
from .generation import follow_alignment, follow_generation
from .stacks import Stack, find_stacks

SELECTION = re.compile(r"\d+(-\d+)?(,\d+(-\d+)?)*", re.ASCII)
GENERATION = "generation_config.json"
LEFT_OUT = "layer that --layers leaves out"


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


def keep_layers(checkpoint: Checkpoint, selection: int | str, storage: Storage | None = None) -> Checkpoint:
    """`storage` is for the side files that name layers. Returns the same checkpoint if every layer is kept."""
    for part in language_parts(checkpoint.config):
        if why := traits.NEVER_CUT.get(model_type := type_at(checkpoint.config, part.path)):
            raise BadInputError(f"--layers cannot cut a {model_type} model: {why}.")
    cuts = _cuts(find_stacks(checkpoint.config, checkpoint.tensors), selection)
    if all(len(cut.kept) == cut.count for cut in cuts):
        return checkpoint
    if _carries_predictors(checkpoint, cuts[0]):
        cuts[0].predictors = sorted(_late_layers(checkpoint, cuts[0]))
    else:
        checkpoint = _without_prediction_module(checkpoint)
    if unknown := cuts[0].stack.unknown_stacks:
        checkpoint = checkpoint.warn(f"The layers under {some(unknown)} were taken for a tower's, and stay whole.")
    for cut in cuts:
        config = follow(checkpoint.config, cut)
        checkpoint = _cut_tensors(replace(checkpoint, config=config), cut)
        word = cut.stack.prefix.split(".")[-2]
        others = [*cut.stack.unknown_stacks, *(other.stack.side for other in cuts if other is not cut)]
        owns = partial(_is_in_stack, [other.removesuffix(f"{word}.") for other in others])
        count = cut.count + len(cut.predictors or ())
        checkpoint = renumber_modules(checkpoint, Renumbering(word, count, cut.numbers, owns), storage)
        if cut.stack.side != "encoder":
            checkpoint = replace(checkpoint, config=follow_alignment(checkpoint.config, config, cut))
            follow_cut = partial(follow_generation, config=config, cut=cut)
            with suppress(BadInputError):  # a file that cannot be read is carried as it is
                checkpoint = edit_side_file(checkpoint, GENERATION, storage, follow_cut)
        if cut.loses_attention:
            checkpoint = edit_side_file(checkpoint, GENERATION, storage, lambda fields: fields | {"use_cache": False})
        checkpoint = replace(checkpoint, hazards=(*checkpoint.hazards, *cut.hazards)).warn(*dict.fromkeys(cut.warnings))
    return checkpoint


def _cuts(stacks: list[Stack], selection: int | str) -> list[Cut]:
    """The shallower stack of an encoder-decoder keeps as much of the selection as it has."""
    runs, deepest = parse_selection(selection), max(stack.count for stack in stacks)
    if runs[-1].stop > deepest:
        raise BadInputError(f"--layers {selection} asks for more than the model has: it has {deepest} layers.")
    cuts = [Cut(stack, [layer for run in runs for layer in run if layer < stack.count]) for stack in stacks]
    for cut in cuts:
        if not cut.kept:
            raise BadInputError(f"--layers {selection} keeps none of the {cut.count} layers of the {cut.stack.side}.")
    return cuts


def _carries_predictors(checkpoint: Checkpoint, cut: Cut) -> bool:
    """Only a family's declaration says that they do not depend on the layers that go."""
    config = checkpoint.config
    if str(config.get("model_type")) not in MODEL_TYPES or PREDICTOR not in family_of(config).names:
        return False
    return bool(prediction.tensors_among(checkpoint.tensors, cut.count, config))


def _late_layers(checkpoint: Checkpoint, cut: Cut) -> set[int]:
    return {layer for _, layer, _ in filter(None, map(cut.stack.locate, checkpoint.tensors)) if layer >= cut.count}


def _without_prediction_module(checkpoint: Checkpoint) -> Checkpoint:
    """A module that predicts further tokens was trained on the last layer's output."""
    names = [name for name in checkpoint.tensors if prediction.MODULE.search(name)]
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not prediction.MODULE.search(name)}
    parts = [part.fields for part in language_parts(checkpoint.config)]
    if not any(name in part for part in parts for name in (*prediction.COUNTS, "mtp_config")):
        return checkpoint  # no field could say that it is gone
    return replace(
        checkpoint, tensors=tensors, dropped=(*checkpoint.dropped, *(Dropped(name, prediction.RULE) for name in names))
    )


def _cut_tensors(checkpoint: Checkpoint, cut: Cut) -> Checkpoint:
    stack, numbers = cut.stack, cut.numbers
    moving = _held_by_first(checkpoint, cut)
    own = part_at(checkpoint.config, next(iter(stack.parts)))
    hybrids = list(own.get("layers_block_type") or ()).count("hybrid")

    def new_name(name: str) -> str | None:
        if name in moving or not (found := stack.locate(name)):
            return name
        prefix, layer, rest = found
        adapter = traits.ADAPTER_OF_HYBRID.search(rest)
        if layer not in numbers or (adapter and hybrids and int(adapter[1]) >= hybrids):
            return None
        return f"{prefix}{numbers[layer] - stack.lists[prefix]}{rest}"

    tensors, dropped = {}, []
    for name, tensor in checkpoint.tensors.items():
        found = stack.locate(name)
        if renamed := new_name(name):
            tensors[renamed] = tensor if found else _keep_blocks(name, tensor, cut)
        else:
            dropped.append(Dropped(name, LEFT_OUT if found and found[1] < cut.count else prediction.RULE))
    bias = traits.BIAS_OF_LAST.get(str(own.get("model_type")))
    if bias and (last := checkpoint.tensors.get(f"{stack.prefix}{cut.count - 1}{bias}")):
        tensors.setdefault(f"{stack.prefix}{len(cut.kept) - 1}{bias}", Zeros(last.dtype, last.shape))
    copies = tuple(
        copy for copy in checkpoint.copies if (new_name(copy.name) if copy.layer is None else copy.layer in numbers)
    )
    return replace(checkpoint, tensors=tensors, copies=copies, dropped=(*checkpoint.dropped, *dropped))


def _held_by_first(checkpoint: Checkpoint, cut: Cut) -> set[str]:
    """The tensors that stay in layer 0 when it goes. Other layers may move only to where the same tensors were."""
    contents: dict[int, set[str]] = defaultdict(set)
    for prefix, layer, rest in filter(None, map(cut.stack.locate, checkpoint.tensors)):
        if prefix == cut.stack.prefix and rest not in traits.BIAS_OF_LAST.values():
            contents[layer].add(rest)
    held = set(filter(traits.HELD_BY_FIRST.search, contents[0] - contents[cut.kept[0]]))
    if not cut.tells_layers_apart and not any(name in checkpoint.config for name in QUANTISATION_FIELDS):
        for new, old in enumerate(cut.kept):
            if differing := sorted(contents[new] ^ contents[old] ^ (held if new == 0 else set())):
                raise BadInputError(
                    f"Layer {old} cannot take the place of layer {new}: only one of them has "
                    f"{some(rest[1:] for rest in differing)}, and the config does not say why. Give --layers a count."
                )
    return {f"{cut.stack.prefix}0{rest}" for rest in held}


def _keep_blocks(name: str, tensor: Tensor, cut: Cut) -> Tensor:
    """Cut a tensor outside the layers, if it has a block for each."""
    if name == "layer_weights" and cut.stack.side != "decoder":  # of the embedding's and each layer's output
        return tensor.take(0, [0, *(layer + 1 for layer in cut.kept)]) if tensor.shape == (cut.count + 1,) else tensor
    module, _, parameter = name.rpartition(".")
    axis = next((axis for ending, axis in traits.BLOCK_PER_LAYER.items() if module.endswith(ending)), None)
    if axis is None or parameter == "bias":
        return tensor
    if parameter != "weight" or len(tensor.shape) != 2 or tensor.shape[axis] % cut.count:
        raise BadInputError(f"--layers cannot cut {name}: its module has a block for each layer, but is quantised.")
    blocks = tensor.split(axis, cut.count)
    return concatenate([blocks[layer] for layer in cut.kept], axis)


def _is_in_stack(others: list[str], before: str) -> bool:
    """Whether what precedes `layers.N` in a module's name means this stack. It may differ from the name on disk."""
    return not (TOWER.search(before) or prediction.MODULE.search(before) or any(other in before for other in others))
