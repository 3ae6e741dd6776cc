"""Opening a source: pinning it, detecting its format, and reading its headers."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .. import formats
from ..containers import json_text
from ..errors import BadInputError
from ..formats import Format, SourceOptions, hf
from ..models import Checkpoint, Config
from ..models.blank import UnknownShapesError, blank_from_config, blank_from_headers
from ..storage import Folder, Storage
from ..storage.local import disk_errors
from .job import Job
from .recipe import DTYPES


@dataclass(frozen=True)
class Source:
    folder: Folder
    format: Format
    checkpoint: Checkpoint


def open_source(storage: Storage, location: str, config: str | None, model_type: str | None = None) -> Source:
    options = source_options(config, model_type)
    return _read(storage.open(location), options)


def open_job_source(job: Job) -> Source:
    """Under --fill, the checkpoint's tensors are blanks of the right shapes."""
    options = source_options(job.recipe.config, job.recipe.model_type)
    folder = job.storage.open(job.source)
    return _sound(_read(folder, options)) if job.recipe.fill == "real" else _blank(job, folder, options)


def _blank(job: Job, folder: Folder, options: SourceOptions) -> Source:
    """A Hugging Face folder's weight files are opened only if its config does not give the shapes."""
    dtype = DTYPES[job.recipe.dtype] if job.recipe.dtype else None
    found = [known for known in formats.FORMATS.values() if known.detect(folder)]
    if any(known not in hf.FORMATS for known in found):
        source = _sound(_read(folder, options))
        return replace(source, checkpoint=blank_from_config(source.checkpoint, dtype))
    try:
        return Source(folder, found[0] if found else hf.HF, blank_from_config(hf.describe(folder, options), dtype))
    except UnknownShapesError:
        with suppress(BadInputError):
            source = _sound(_read(folder, options))
            return replace(source, checkpoint=blank_from_headers(source.checkpoint, dtype))
        raise


def _read(folder: Folder, options: SourceOptions) -> Source:
    storage = folder.storage
    try:
        found = formats.detect(folder)
        checkpoint = found.read(folder, options)
    except BadInputError:
        storage.distrust(folder)  # a header that was damaged on its way must not fail every later job too
        raise
    if checkpoint.obstacle:
        storage.distrust(folder)
    return Source(folder, found, checkpoint)


def _sound(source: Source) -> Source:
    if source.checkpoint.obstacle:
        raise BadInputError(source.checkpoint.obstacle)
    return source


def source_options(config: str | None, model_type: str | None) -> SourceOptions:
    return SourceOptions(_read_config(Path(config).expanduser()) if config else None, model_type)


def _read_config(path: Path) -> Config:
    with disk_errors("read the config", path):
        config = json_text.parse_object(path.read_bytes(), str(path))
    if "model_type" not in config:
        raise BadInputError(f"{path} has no model_type, so it is not a Hugging Face config.json.")
    return config
