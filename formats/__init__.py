"""The checkpoint formats. Each joins a naming, a partition and a container."""

from contextlib import suppress
from dataclasses import replace

from ..errors import BadInputError, some
from ..model import Checkpoint
from ..storage import Folder
from . import hf, megatron, meta, mindspore
from . import nemo1 as nemo
from .base import Format, Output, SourceOptions, TargetOptions
from .files import download_faults as causes
from .locating import open_checkpoint
from .meta.source import MISTRAL_FILE, SHARD

__all__ = [
    "FORMATS",
    "READABLE",
    "Format",
    "Output",
    "SourceOptions",
    "TargetOptions",
    "candidates",
    "detect",
    "open_checkpoint",
    "portable",
    "read",
]

FORMATS = {known.name: known for known in (*hf.FORMATS, *megatron.FORMATS, nemo.NEMO, meta.META, mindspore.MINDSPORE)}
READABLE = (*FORMATS.values(), nemo.LIGHTNING)
SUBFOLDERS_TRIED = 20


def portable(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint under a naming that `rename` can start from. Refuses a model that only its own format can hold."""
    exported = next(known for known in FORMATS.values() if known.naming == checkpoint.naming).export(checkpoint)
    return (
        nemo.artifacts.with_other_members(exported, checkpoint) if checkpoint.naming == nemo.NEMO.naming else exported
    )


def candidates(folder: Folder) -> list[Format]:
    """The formats of which a folder has files, or that of the file that the user named."""
    if not (name := folder.chosen):
        return [known for known in READABLE if known.detect(folder)]
    if SHARD.fullmatch(name) or MISTRAL_FILE.fullmatch(name.removesuffix(".index.json")):
        return [meta.META]
    return [hf.HF if hf.SAFETENSORS.suffix in name else hf.HF_BIN]


def detect(folder: Folder) -> Format:
    found = candidates(folder)
    if meta.META in found or mindspore.MINDSPORE in found:  # these yield to real Hugging Face weights themselves
        found = [known for known in found if known not in hf.FORMATS]
    if nemo.LIGHTNING in found:  # its folders look like Megatron's, and a run may leave an archive among them
        found = [known for known in found if known not in (nemo.NEMO, *megatron.FORMATS)]
    if nemo.NEMO in found and nemo.archive.is_unpacked(folder):  # so do its rank folders
        found = [known for known in found if known not in megatron.FORMATS]
    if len(found) > 1:
        names = " and ".join(known.name for known in found)
        raise BadInputError(f"{folder} holds files of both {names} checkpoints. Keep each in a folder of its own.")
    if not found:
        readable = ", ".join(known.name for known in READABLE)
        raise BadInputError(
            f"{folder} holds no checkpoint in a format that ckptflow reads ({readable}). "
            + (_in_subfolders(folder) or causes.of_nothing_found(folder))
        )
    return found[0]


def read(found: Format, folder: Folder, options: SourceOptions) -> Checkpoint:
    """As the format reads it, but a fault that comes from the download is named as such."""
    try:
        checkpoint = found.read(folder, options)
    except BadInputError as error:
        raise type(error)(causes.explain(folder, str(error))) from None
    if unfinished := causes.unfinished_weights(folder, checkpoint):
        raise BadInputError(unfinished)
    return (
        replace(checkpoint, obstacle=causes.explain(folder, checkpoint.obstacle)) if checkpoint.obstacle else checkpoint
    )


def _in_subfolders(folder: Folder) -> str | None:
    holding = []
    for name in sorted(name for name in folder.listing.folders if not name.startswith("."))[:SUBFOLDERS_TRIED]:
        with suppress(BadInputError):
            holding += [f"{name}/"] if candidates(folder / name) else []
    if holding and not causes.of_other_kind(folder, folder.listing.files):
        return f"Give one of the subfolders that do: {some(holding, 8)}"
    return None
