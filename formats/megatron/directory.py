"""A Megatron-LM or Bridge load directory, and which of its iterations is meant."""

import re

from ...containers import json_text, limits
from ...containers.torch import torch_save
from ...errors import BadInputError
from ...storage import File, Folder
from ...tensors import DType, Stored

TRACKER = "latest_checkpointed_iteration.txt"
TRAIN_STATE = "train_state.pt"
LATEST_STATE = f"latest_{TRAIN_STATE}"  # Bridge's tracker, which it prefers
RELEASE = "release"
FIRST = "iter_0000000"
ITERATION = re.compile(r"iter_\d{7,}")


def iteration_folder(folder: Folder) -> Folder:
    """The folder that a tracker names, else the latest iteration. A folder without iterations is one itself."""
    name, tracker = _named_by_state(folder), LATEST_STATE
    if folder.find(TRACKER) and (tracked := _named_by_tracker(folder)) and (tracked == RELEASE or not name):
        name, tracker = tracked, TRACKER
    if not name:
        found = sorted(filter(ITERATION.fullmatch, folder.listing.folders), key=lambda name: int(name[5:]))
        return folder / found[-1] if found else folder
    if name not in folder.listing.folders:
        raise BadInputError(f"{folder}/{name} is missing, but {tracker} names it.")
    return folder / name


def is_trained(iteration: Folder) -> bool:
    """False for the iteration that a converter writes."""
    return not iteration.location.endswith((f"/{RELEASE}", f"/{FIRST}"))


def iteration_name(number: int) -> str:
    return f"iter_{number:07d}"


def counter(folder: Folder, file: File, state: object, name: str) -> int:
    """One of a train state's, which keeps them as tensors."""
    value = state.get(name) if isinstance(state, dict) else None
    if not isinstance(value, Stored) or value.dtype not in (DType.I32, DType.I64) or value.count != 1:
        raise BadInputError(f"{file.location} is damaged: it holds no {name}.")
    return int.from_bytes(folder.storage.read(file, value.offset, value.nbytes), "little")


def _named_by_tracker(folder: Folder) -> str:
    tracker = folder.require(TRACKER, "it was just listed")
    text = json_text.decode(limits.INDEX.read(folder.storage, tracker.whole)).strip()
    if text != RELEASE and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise BadInputError(f"{tracker.location} must hold an iteration number or the word release, not {text!r:.60}.")
    return text if text == RELEASE else iteration_name(int(text))


def _named_by_state(folder: Folder) -> str | None:
    if not (file := folder.find(LATEST_STATE)):
        return None
    return iteration_name(counter(folder, file, torch_save.read(folder.storage, file), "step"))
