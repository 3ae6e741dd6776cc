"""A Megatron-LM load directory: a tracker file that names one of its iterations."""

from ...containers import json_text
from ...errors import BadInputError
from ...storage import Folder

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
CARRIED = "huggingface"  # the folder in which the config and side files wait for the way back


def iteration_folder(folder: Folder) -> Folder:
    """The folder that the tracker names; without a tracker, `folder` itself."""
    if not (tracker := folder.find(TRACKER)):
        return folder
    text = json_text.decode(folder.storage.read(tracker)).strip()
    if text != RELEASE and not (text.isascii() and text.isdigit()):
        raise BadInputError(f"{tracker.location} must hold an iteration number or the word release, not {text!r:.60}.")
    name = text if text == RELEASE else f"iter_{int(text):07d}"
    if name not in folder.listing.folders:
        raise BadInputError(f"{folder}/{name} is missing, but {TRACKER} names it.")
    return folder / name
