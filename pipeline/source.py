"""Opening a source: pinning it, detecting its format, and reading its headers."""

from dataclasses import dataclass
from pathlib import Path

from .. import formats
from ..containers import json_text
from ..errors import BadInputError
from ..formats import Format, SourceOptions
from ..models import Checkpoint, Config
from ..storage import Folder, Storage
from ..storage.local import disk_errors
from .job import Job


@dataclass(frozen=True)
class Source:
    folder: Folder
    format: Format
    checkpoint: Checkpoint


def open_source(storage: Storage, location: str, config: str | None, model_type: str | None = None) -> Source:
    options = SourceOptions(_read_config(Path(config).expanduser()) if config else None, model_type)
    folder = storage.open(location)
    try:
        found = formats.detect(folder)
        checkpoint = found.read(folder, options)
    except BadInputError:
        storage.distrust(folder)  # a header that was damaged on its way must not fail every later job too
        raise
    if checkpoint.obstacle:
        storage.distrust(folder)
    return Source(folder, found, checkpoint)


def open_job_source(job: Job) -> Source:
    source = open_source(job.storage, job.source, job.recipe.config, job.recipe.model_type)
    if source.checkpoint.obstacle:
        raise BadInputError(source.checkpoint.obstacle)
    return source


def _read_config(path: Path) -> Config:
    with disk_errors("read the config", path):
        config = json_text.parse_object(path.read_bytes(), str(path))
    if "model_type" not in config:
        raise BadInputError(f"{path} has no model_type, so it is not a Hugging Face config.json.")
    return config
