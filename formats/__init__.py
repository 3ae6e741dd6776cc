"""The checkpoint formats. Each joins a naming, a partition and a container."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import BadInputError, some
from ..model import Checkpoint
from ..storage import Folder, Storage
from ..storage.folder import FILE_SUFFIXES
from . import gguf, hf, megatron, meta, mindspore, nemo1, peft, training
from .base import Output, Reader, SourceOptions, Sureness, TargetOptions, Writer
from .files import download_faults as causes
from .files.side_files import CONFIG
from .locating import open_folder
from .training import runs

__all__ = ["Output", "Reader", "SourceOptions", "TargetOptions", "Writer"]

WRITERS = {each.name: each for each in (*hf.WRITERS, *megatron.WRITERS, nemo1.WRITER, meta.WRITER, mindspore.WRITER)}
WRITERS[gguf.WRITER.name] = gguf.WRITER
READERS = (*(each.reader for each in WRITERS.values() if not each.is_final), nemo1.LIGHTNING)
READERS += (*training.READERS, peft.READER)
AS_CONFIG = {
    "params": "A params.json as --config",
    "hparams": "A YAML file as --config",
    "adapter_config": "An adapter_config.json as --config",
}
OWN_OPTIONS = sorted({name for each in READERS for name in each.takes} - {*AS_CONFIG, "tokenizer"})
ONE_FILE_SUFFIXES = (*FILE_SUFFIXES, ".gguf")  # of outputs
SUBFOLDERS_TRIED = 20


def portable(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    """Keyed by role, or under a naming that has rules. Refuses a model that only its own format can hold."""
    owners = (each for each in (*READERS, gguf.READER) if each.naming is checkpoint.naming and not each.naming.rules)
    return next((owner.export(checkpoint) for owner in owners), checkpoint)


def locate(storage: Storage, location: str, options: SourceOptions) -> runs.Located:
    """The checkpoint that a user means by one of its files, or by the folder of a training run or of a step."""
    return runs.locate(open_folder(storage, location), options, candidates)


def open_checkpoint(storage: Storage, location: str, options: SourceOptions | None = None) -> Folder:
    return locate(storage, location, options or SourceOptions()).folder


def candidates(folder: Folder) -> list[Reader]:
    """The formats for which a folder, or the file that the user named, has the best evidence."""
    if runs.is_verl_run(folder):
        return []
    evidence = [(each, each.detect(folder)) for each in READERS if each.reads_named_file or not folder.chosen]
    best = max(Sureness.HINT, *(sureness for _, sureness in evidence))
    return [each for each, sureness in evidence if sureness == best]


def detect(folder: Folder) -> Reader:
    if len(found := candidates(folder)) > 1:
        names = " and ".join(known.name for known in found)
        raise BadInputError(f"{folder} holds files of both {names} checkpoints. Keep each in a folder of its own.")
    if not found:
        readable = ", ".join(known.name for known in READERS)
        raise BadInputError(
            f"{folder} holds no checkpoint in a format that ckptflow reads ({readable}). "
            + (_in_subfolders(folder) or causes.of_nothing_found(folder))
        )
    return found[0]


def describer(folder: Folder, options: SourceOptions) -> Reader:
    """The format that says what model a folder is for, although it may have no weights."""
    if candidates(folder):
        return detect(folder)
    if meta.has_only_params(folder, options):
        return meta.WRITER.reader
    has_config = options.config or folder.find(CONFIG)
    return READERS[0] if has_config or not causes.of_other_kind(folder, folder.listing.files) else detect(folder)


def unheeded(options: SourceOptions, readers: Iterable[Reader], folders: Iterable[Folder]) -> tuple[str, str] | None:
    """An option that none of these takes, as users spell it, and the formats that do."""
    taken = {name for each in readers for name in each.takes}
    if (step := options.own.get("checkpoint_name")) and any(runs.is_named(folder, step) for folder in folders):
        taken.add("checkpoint_name")
    for name in (name for name, value in options.own.items() if value not in (None, False, "") and name not in taken):
        return AS_CONFIG.get(name, f"--{name.replace('_', '-')}"), some(
            each.name for each in READERS if name in each.takes
        )
    return None


def read(found: Reader, folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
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
