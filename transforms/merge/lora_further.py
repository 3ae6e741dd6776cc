"""Whole tensors that a trainer saves in files of its own beside an adapter, such as `non_lora_trainables.bin`."""

import re
from dataclasses import replace

from ...errors import BadInputError, some
from ...model.checkpoint import Checkpoint
from ...model.wrappers import LORA_PART
from .adapter import Adapter, bare_names, sort_tensors
from .lora_places import Places

OF_THE_MODEL = re.compile(r"non_lora.*|mm_projector\..*|trainable_params\..*")  # never a module on its own


def with_further_tensors(base: Checkpoint, adapter: Adapter) -> tuple[Adapter, list[str]]:
    """Tensors that the model has a place for join the adapter's. Also returns the files that they came from."""
    places, count = Places(base.tensors, base.config, adapter), sum(tensor.count for tensor in base.tensors.values())
    saved, tensors, merged = list(adapter.saved), dict(adapter.tensors), []
    for file, stored in adapter.beside.items():
        is_known = OF_THE_MODEL.fullmatch(file)
        if any(map(LORA_PART.search, stored)):  # another copy of the adapter
            continue
        _, found, _ = sort_tensors(bare_names(stored, file), adapter.config)
        placed = {item.name: name for item in found if (name := places.look_up(item.name))}
        is_whole_model = (
            len(placed) * 2 > len(base.tensors) and sum(base.tensors[n].count for n in placed.values()) * 2 > count
        )
        if not is_known and (not placed or is_whole_model):
            continue
        if spare := [item.name for item in found if item.name not in placed]:
            raise BadInputError(
                f"{file} beside the adapter holds {some(spare)}, which has no place in the source. Give the model "
                f"that has all of its modules as the source, or leave the file out with --exclude {file}."
            )
        saved += found
        tensors |= {f"{name} of {file}": tensor for name, tensor in stored.items()}
        merged.append(file)
    return replace(adapter, saved=saved, tensors=tensors), merged
