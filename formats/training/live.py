"""From the tensors that a model had in training to a checkpoint as `save_pretrained` would write it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from ...errors import BadInputError, some
from ...families.common.hugging_face import HUGGING_FACE
from ...families.common.registry import follows_family, model_of
from ...model import EMBEDDING, HEAD, Checkpoint, Copy, Dropped
from ...model.checkpoint import DERIVED_RULE, TIED_RULE
from ...model.structure import TEXT
from ...model.tensor_names import DERIVED_BUFFER
from ...model.wrappers import VALUE_HEAD, Tensors, still_wrapped, unwrapped, without_prefixes
from ...storage import Folder
from ...transforms.precision import main_dtype, state_dtype
from ...transforms.ties import settle_stored_head
from ..base import Adapted, SourceOptions
from ..hf import config_agreement
from . import lora, surroundings, torchtitan

if TYPE_CHECKING:
    from ...transforms.in_transformers.loaded_names import Loaded

WEIGHTS = re.compile(r".*_model_states\.pt|model_world_size_.*")  # which the rules for side files take for state
UNSAVED_RULE = "tensor that save_pretrained leaves out"


def exported(folder: Folder, options: SourceOptions, tensors: Tensors, dropped: Iterable[Dropped] = ()) -> Checkpoint:
    """What does not fit becomes the obstacle, so that the tensors can still be inspected."""
    if not tensors:
        raise BadInputError(f"{folder} holds no weights of a model. Give the run's folder, or that of one step.")
    tensors, adapter = lora.apart(unwrapped(tensors, folder), folder)
    settings = lora.settings(folder, options) if adapter else {}
    found = surroundings.described(folder, options, options.own.get("base") if tensors else None)
    if tensors and not found.config and (named := lora.base_of(settings, folder)):
        found = surroundings.described(folder, options, named)
    found = replace(found, dropped=(*dropped, *(item for item in found.dropped if not WEIGHTS.fullmatch(item.name))))
    checkpoint = _as_saved(replace(found, tensors=tensors), folder) if tensors else found
    return Adapted.of(checkpoint, lora.adapter(folder, settings, adapter, checkpoint)) if adapter else checkpoint


def _as_saved(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    try:
        if fault := still_wrapped(checkpoint.tensors, checkpoint.config):
            raise BadInputError(fault)
        if not checkpoint.config:
            raise BadInputError(
                f"{folder} does not state its architecture, and no config.json lies beside it. Give the model that "
                "the run started from with --base, or its config.json with --config and its tokenizer with --tokenizer."
            )
        floats = [tensor for tensor in checkpoint.tensors.values() if tensor.dtype.is_plain_float]
        saved = replace(checkpoint, config=state_dtype(checkpoint.config, main_dtype(floats))) if floats else checkpoint
        if torchtitan.has_its_names(saved.tensors):
            saved = torchtitan.translated(saved)
        saved = _without_known_tie(saved, folder)
        return saved if _is_as_stored(saved) else _by_transformers(saved)
    except BadInputError as error:
        return replace(checkpoint, obstacle=str(error))


def _without_known_tie(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    """Sharding can break a tie, and the head is then trained apart."""
    config, tensors = checkpoint.config, checkpoint.tensors
    if not (follows_family(config) and (model := model_of(config)).facts.tie_word_embeddings):
        return checkpoint
    embedding, head = (HUGGING_FACE.name_of(role, model) for role in (EMBEDDING, HEAD))
    if head in tensors and tensors[head] == tensors.get(embedding):
        return checkpoint.without([head], TIED_RULE)
    return settle_stored_head(checkpoint, folder.storage, may_keep_both=True)


def _is_as_stored(checkpoint: Checkpoint) -> bool:
    """Then the job need not wait for transformers. Saving changes only stacks of experts and the names of towers."""
    if not (follows_family(checkpoint.config) and checkpoint.config.get("architectures")):
        return False
    model, shapes = model_of(checkpoint.config), {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    is_stacked = any(".experts." in name and len(shape) > 2 for name, shape in shapes.items())
    return model.components.keys() == {TEXT} and not is_stacked and HUGGING_FACE.shapes(model) == shapes


def _by_transformers(checkpoint: Checkpoint) -> Checkpoint:
    from ...transforms.in_transformers import loaded_names, saved_names  # they import torch and transformers

    config = checkpoint.config
    if not (loaded := loaded_names.load(config)):
        return _unconfirmed(checkpoint, f"transformers cannot build a {config.get('model_type')} model from the config")
    tensors = _without_holder(checkpoint.tensors, loaded)
    if fault := _misshapen(tensors, loaded):
        raise BadInputError(fault)
    filled = {name if name in loaded.shapes else loaded.name_of(name) for name in tensors}
    filled |= {other for pair in loaded.tied.items() if filled.intersection(pair) for other in pair}
    missing = [name for name in loaded.shapes if name not in filled and name not in loaded.unsaved]
    if missing and any(name.startswith("AutoModel") for name in config.get("auto_map") or ()):
        return _unconfirmed(checkpoint, "The model has code of its own")
    config = config | {"architectures": config.get("architectures") or [type(loaded.model).__name__]}
    checkpoint = _without_unsaved(replace(checkpoint, tensors=tensors, config=config), loaded)
    # Others have their stored names already, as in transformers 4.
    others = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in loaded.shapes}
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in others}
    checkpoint = config_agreement.checked(replace(checkpoint, tensors=saved_names.as_saved(loaded, own) | others))
    if missing and not checkpoint.hazards:
        cause = f"The checkpoint lacks {some(missing)}, which its config calls for and transformers would make up."
        advice = "Check that the config belongs to these weights, and that frozen parameters were saved."
        return checkpoint.risk("config-mismatch", f"{cause} {advice}")
    if not checkpoint.warnings and (spare := [name for name in others if not loaded.name_of(name)]):
        return checkpoint.warn(f"The model that the config describes does not use {some(spare)}.")
    return checkpoint


def _unconfirmed(checkpoint: Checkpoint, why: str) -> Checkpoint:
    checked = config_agreement.checked(checkpoint)
    return checked if follows_family(checked.config) else checked.warn(f"{why}, so the tensors keep their names.")


def _without_holder(tensors: Tensors, loaded: "Loaded") -> Tensors:
    """A trainer's own module holds the model under an attribute of any name."""
    parts = next(name for name in tensors if not name.startswith(VALUE_HEAD) or len(tensors) == 1).split(".")
    options = (without_prefixes(tensors, (".".join([*parts[:at], ""]),)) for at in range(1, len(parts)))
    return max((tensors, *options), key=lambda option: len(option.keys() & loaded.shapes.keys()))


def _misshapen(tensors: Tensors, loaded: "Loaded") -> str | None:
    for name, tensor in tensors.items():
        if (shape := loaded.shapes.get(name, tensor.shape)) != tensor.shape:
            return (
                f"{name} has the shape {list(tensor.shape)}, but the config calls for {list(shape)}. "
                "Give the config that belongs to these weights with --config."
            )
    return None


def _without_unsaved(checkpoint: Checkpoint, loaded: "Loaded") -> Checkpoint:
    tensors, copies = dict(checkpoint.tensors), list(checkpoint.copies)
    for name, owner in ((name, owner) for name, owner in loaded.tied.items() if name in tensors):
        if tensors.setdefault(owner, tensors[name]) != tensors[name]:
            copies.append(Copy(owner, f"{name}, which the model ties to it", tensors[owner], tensors[name]))
    checkpoint = replace(checkpoint, tensors=tensors, copies=tuple(copies))
    checkpoint = checkpoint.without([name for name in tensors if name in loaded.tied], TIED_RULE)
    derived = [name for name in tensors if DERIVED_BUFFER.search(name) and name not in loaded.shapes]
    return checkpoint.without(derived, DERIVED_RULE).without(sorted(loaded.unsaved & tensors.keys()), UNSAVED_RULE)
