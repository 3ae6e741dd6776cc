"""Reading the Lightning checkpoints of a NeMo 1 training run: a file per rank, or a distributed checkpoint."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...containers import yaml_text
from ...containers.torch import torch_save
from ...errors import BadInputError, some
from ...model import Checkpoint, Config, Dropped
from ...storage import File, Folder, Storage
from ...storage.files import is_inside
from ...storage.opening import open_location
from ..base import SourceOptions, Sureness
from ..megatron.names import TRAINING_STATE_RULE
from . import archive, distributed, hyperparameters, merging
from .found import Found
from .merging import RANK_FOLDER
from .model import nemo_of
from .source import complete
from .tokenizers.artifacts import ArtifactField

SUFFIX = ".ckpt"
HPARAMS = "hparams.yaml"
OTHERS_FOLDER = re.compile(r"iter_\d+|release|weights|context|huggingface|\..*")
TRAINING_STATE = ("optimizer_states", "lr_schedulers", "callbacks", "loops")

Saved = dict[str, Any]


def detect(folder: Folder) -> Sureness:
    """Its folders look like Megatron's, and a run may leave an archive among them."""
    return Sureness.CERTAIN if _is_present(folder) else Sureness.NONE


def _is_present(folder: Folder) -> bool:
    if archive.is_hugging_face(folder) or archive.is_unpacked(folder):
        return False
    with suppress(BadInputError):
        for path in [*_rank_files(folder).values()][:1]:
            file = folder.require(path[0], "it was listed")
            return "/" in path[0] or is_from_torch(folder.storage, file)
        for own in [*_distributed(folder).values()][:1]:
            return "hyper_parameters" in _load(own, distributed.COMMON)
    return False


def is_from_torch(storage: Storage, file: File) -> bool:
    """MindSpore's files have the same suffix."""
    return storage.read(file, 0, min(2, file.size)).startswith((b"PK", b"\x80"))


def _rank_files(folder: Folder) -> dict[str, list[str]]:
    """For each checkpoint's name, the paths of its files."""
    paths = defaultdict(list)
    for rank in ["", *sorted(filter(RANK_FOLDER.fullmatch, folder.listing.folders))]:
        for name in (folder / rank if rank else folder).listing.files:
            if name.endswith(SUFFIX) and not name.startswith("."):
                paths[name].append(f"{rank}/{name}".lstrip("/"))
    return dict(paths)


def _distributed(folder: Folder) -> dict[str, Folder]:
    if distributed.COMMON in folder.listing.files:
        return {posixpath.basename(folder.location): folder}
    names = sorted(name for name in folder.listing.folders if not OTHERS_FOLDER.fullmatch(name))
    return {name: folder / name for name in names if distributed.COMMON in (folder / name).listing.files}


def _load(folder: Folder, path: str) -> Saved:
    file = folder.require(path, "it was listed")
    if not isinstance(saved := torch_save.read(folder.storage, file), dict):
        raise BadInputError(f"{file.location} holds a pickled object, and not a Lightning checkpoint.")
    return saved


def _parent(folder: Folder) -> Folder:
    return Folder(folder.storage, posixpath.dirname(folder.location), folder.revision)


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    files, folders = _rank_files(folder), _distributed(folder)
    name = archive.choose([*files, *folders], options.own.get("checkpoint_name"), SUFFIX, folder)
    root = folder.directory
    if RANK_FOLDER.fullmatch(posixpath.basename(root.location)):  # one rank's file stands for all
        root = _parent(root)
        files = _rank_files(root)
    elif folders.get(name) is folder:
        root = _parent(root)
    for marker in (f"{name.removesuffix(SUFFIX)}-unfinished", f"{name}-unfinished"):
        if marker in root.listing.files:
            raise BadInputError(f"{root}/{marker} marks this checkpoint as not completely saved. Choose another.")

    own, paths = (folders[name], [distributed.COMMON]) if name in folders else (root, files[name])
    saved = dict(zip(paths, own.read_headers(partial(_load, own), paths), strict=True))
    first, where = saved[paths[0]], f"{own}/{paths[0]}"
    found = Found(folder.storage, str(own), _config(root, first, where, options))
    found.find = finder = _Finder(root, options.own.get("hparams"))
    if name in folders:
        ranges = {path: file.whole for path, file in own.walk().items()}
        found.whole, found.dropped = distributed.read(folder.storage, ranges, str(own))
    else:
        found.layout, paths = merging.rank_paths(paths, name, found.fields, str(root))
        _require_one_step(root, saved)
        found.ranks = [_rank(saved[path], f"{root}/{path}", found.fields) for path in paths]
    found.dropped += [Dropped(key, TRAINING_STATE_RULE) for key in TRAINING_STATE if first.get(key)]
    if first.get("optimizer_states"):
        found.warnings.append(
            "The optimizer's state is left out, so the output can start a run but not resume this one."
        )
    if others := archive.archives(folder):
        found.warnings.append(f"{folder} also holds {some(others)}. To read an archive, give its path.")
    checkpoint = complete(found, options)
    if finder.declined and nemo_of(checkpoint).refusal and not options.tokenizer:
        outside = finder.declined[0]
        cause = f"The config's {outside.label} is {outside.value}, which leads out of {root} and so is not read."
        return replace(checkpoint, obstacle=f"{cause} If that is the model's tokenizer, give it with --tokenizer.")
    return checkpoint


def _config(root: Folder, saved: Saved, where: str, options: SourceOptions) -> Config:
    try:
        own = hyperparameters.from_pickle(saved.get("hyper_parameters"), where)
    except BadInputError:
        if options.own.get("hparams") is None:
            raise
        own = {}
    if not own and (beside := root.find(HPARAMS)) and root.owns(beside.location):
        own = hyperparameters.from_yaml(yaml_text.read(root.storage, beside))
    if not hyperparameters.is_complete(fields := hyperparameters.overridden(own, options.own.get("hparams"))):
        raise BadInputError(f"{where} has no config of a NeMo Megatron model. Give the run's {HPARAMS} with --config.")
    return fields


def _require_one_step(root: Folder, saved: dict[str, Saved]) -> None:
    (first, step), *others = ((path, content.get("global_step")) for path, content in saved.items())
    for path, other in others:
        if other != step:
            raise BadInputError(
                f"{root}/{first} is from step {step!r:.40}, but {root}/{path} is from step {other!r:.40}. "
                "All ranks must be of one checkpoint."
            )


def _rank(saved: Saved, where: str, fields: Config) -> merging.Rank:
    if "model0" in saved:
        raise BadInputError(
            f"{where} is from an interleaved pipeline (virtual_pipeline_model_parallel_size), "
            "whose rank files ckptflow does not read."
        )
    return merging.as_rank(saved.get("state_dict", saved), where, fields)


class _Finder:
    """Looks for a path of the training machine. It may lead out of the source only if the user has typed it."""

    def __init__(self, root: Folder, given: Config | None) -> None:
        self._root = root
        self._typed = set(_texts(given)) if given and not _is_own(root, given) else set()
        self.declined: list[ArtifactField] = []

    def __call__(self, reference: ArtifactField) -> File | None:
        root, value = self._root, reference.value
        path = os.path.abspath(os.path.expanduser(value)) if value.isprintable() else ""
        for relative in (posixpath.normpath(value), path.removeprefix(f"{root}/")):
            if is_inside(relative) and (file := root.find(relative)):
                return self._own(reference, file)
        if value in self._typed and os.path.isfile(path):
            return open_location(root.storage, os.path.dirname(path)).find(os.path.basename(path))
        if file := root.listing.files.get(reference.base_name):
            return self._own(reference, file)
        self.declined += [reference] if root.is_local and os.path.isfile(path) else []
        return None

    def _own(self, reference: ArtifactField, file: File) -> File | None:
        if self._root.owns(file.location) and "/." not in file.location.removeprefix(str(self._root)):
            return file
        self.declined.append(reference)
        return None


def _is_own(root: Folder, given: Config) -> bool:
    """The run's own file is no more the user's word when --config names it."""
    with suppress(BadInputError):
        return any(yaml_text.read(root.storage, file) == given for file in filter(None, [root.find(HPARAMS)]))
    return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for item in value.values():
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
