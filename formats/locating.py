"""From the file that a user names to the checkpoint that it is part of."""

import posixpath
import re

from ..errors import BadInputError
from ..storage import Folder, Storage
from ..storage.folder import FILE_SUFFIXES
from ..storage.opening import open_location
from . import mindspore
from .files import download_faults
from .hf import hf_shards
from .megatron import grid
from .megatron.directory import ITERATION, RELEASE, iteration_folder
from .nemo1 import archive
from .nemo1.merging import RANK_FOLDER
from .nemo1.model import WEIGHTS as UNPACKED_WEIGHTS

STATE_DICT = re.compile(r".*\.(safetensors|bin|pth|pt)")
# These say nothing that their folder does not.
PART = re.compile(
    r"(config|params|metadata)\.json|(hparams|model_config|run_config)\.yaml|latest_checkpointed_iteration\.txt"
    r"|\.metadata|.*\.distcp|(common|model_optim_rng|(latest_)?train_state)\.pt"
    r"|latest|trainer_state\.json|adapter_(config\.json|model\.(safetensors|bin))|.*_(model|optim)_states\.pt"
    r"|model_world_size_\d+_rank_\d+\.pt|pytorch_model_fsdp_0_rank\d+\.bin"
)


def open_folder(storage: Storage, location: str) -> Folder:
    """The folder or file that the formats can read, whichever of the checkpoint's files the location is."""
    folder = open_location(storage, location)
    if (around := folder.directory) is folder:
        return folder
    name = posixpath.basename(folder.location)
    if name == UNPACKED_WEIGHTS and archive.is_unpacked(whole := _whole(around)):
        return whole
    if name.endswith(FILE_SUFFIXES) or (name.endswith(".safetensors") and mindspore.READER.detect(folder)):
        return folder
    if PART.fullmatch(name):
        return _whole(around)
    if cause := download_faults.of_other_kind(around, [name]):
        raise BadInputError(f"{folder} is {cause}")
    if STATE_DICT.fullmatch(name) or hf_shards.INDEX.fullmatch(name):
        return around.choosing(name)
    raise BadInputError(
        f"{folder} is a file of no checkpoint format that ckptflow reads. "
        "Give a checkpoint's folder or one of its weight files, and unpack an archive other than .nemo first."
    )


def _whole(folder: Folder) -> Folder:
    """Up from the folder of a rank, of the weights or of an iteration, as long as that is still the same save."""
    location, name = posixpath.split(folder.location)
    parent = Folder(folder.storage, location, folder.revision)
    if RANK_FOLDER.fullmatch(name) or grid.RANK_FOLDER.fullmatch(name):
        return _whole(parent)
    if name == RELEASE or ITERATION.fullmatch(name):
        try:
            return parent if iteration_folder(parent).location == folder.location else folder
        except BadInputError:  # its tracker names an iteration that is gone
            return folder
    if name == "weights" and "context" in parent.listing.folders:
        return parent
    return parent if f"{name}/" == archive.DISTRIBUTED and archive.is_unpacked(parent) else folder
