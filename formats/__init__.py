"""The checkpoint formats. Each joins a naming, a partition and a container."""

from ..errors import BadInputError, some
from ..models import Checkpoint
from ..storage import Folder
from . import hf, megatron, meta, mindspore, nemo
from .base import Format, Output, SourceOptions, TargetOptions

__all__ = ["FORMATS", "READABLE", "Format", "Output", "SourceOptions", "TargetOptions", "detect", "portable"]

FORMATS = {known.name: known for known in (*hf.FORMATS, *megatron.FORMATS, nemo.NEMO, meta.META, mindspore.MINDSPORE)}
READABLE = (*FORMATS.values(), nemo.LIGHTNING)


def portable(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint under a naming that `rename` can start from. Refuses a model that only its own format can hold."""
    return next(known for known in FORMATS.values() if known.naming == checkpoint.naming).export(checkpoint)


def detect(folder: Folder) -> Format:
    found = [known for known in READABLE if known.detect(folder)]
    if meta.META in found or mindspore.MINDSPORE in found:  # these yield to real Hugging Face weights themselves
        found = [known for known in found if known not in hf.FORMATS]
    if nemo.LIGHTNING in found:  # its folders look like Megatron's, and a run may leave an archive among them
        found = [known for known in found if known not in (nemo.NEMO, *megatron.FORMATS)]
    if len(found) > 1:
        names = " and ".join(known.name for known in found)
        raise BadInputError(f"{folder} holds files of both {names} checkpoints. Keep each in a folder of its own.")
    if not found:
        content = some(sorted([*folder.listing.files, *(f"{name}/" for name in folder.listing.folders)]), limit=6)
        readable = ", ".join(known.name for known in READABLE)
        raise BadInputError(
            f"{folder} holds no checkpoint in a format that ckptflow reads ({readable}). "
            + (f"It holds {content}." if content else "It is empty.")
        )
    return found[0]
