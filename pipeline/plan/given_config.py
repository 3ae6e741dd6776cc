"""--config: reading the file from wherever it is, and telling which kind of config it is."""

import os

from ...containers import json_text, limits, yaml_text
from ...errors import BadInputError
from ...formats import SourceOptions
from ...formats.files.side_files import CONFIG, PARAMS
from ...formats.nemo1.lightning import HPARAMS
from ...storage import Storage
from ...storage.access import STREAM_MEMORY
from ...storage.local.disk import disk_errors
from ...storage.opening import open_location
from ...storage.spelling import normalise
from ..job import find_cache_dir


def read_config(location: str) -> SourceOptions:
    where, content = _fetch(normalise(location))
    if where.lower().endswith((".yaml", ".yml")):
        return SourceOptions(own={"hparams": yaml_text.parse_mapping(content, where)})
    config = json_text.parse_config(content, where)
    if "model_type" in config:
        return SourceOptions(config)
    if "peft_type" in config:
        return SourceOptions(own={"adapter_config": config})
    if "dim" in config:
        return SourceOptions(own={"params": config})
    raise BadInputError(
        f"{where} has no model_type, so it is not a Hugging Face config.json, and no dim, so it is not a params.json."
    )


def _fetch(location: str) -> tuple[str, bytes]:
    """A folder or repository stands for the config that it holds."""
    path = os.path.expanduser(location)
    if "://" not in path and not os.path.isdir(path):  # it may be a pipe
        with disk_errors("read the config", path), open(path, "rb") as stream:
            return path, stream.read(limits.CONFIG.most + 1)
    folder = open_location(Storage(find_cache_dir(), stream=STREAM_MEMORY), location)
    names = (CONFIG, PARAMS, HPARAMS) if folder.directory is folder else folder.listing.files
    if not (file := next(filter(None, map(folder.listing.files.get, names)), None)):
        raise BadInputError(f"--config {folder} has no {CONFIG}, {PARAMS} or {HPARAMS}. Give the file itself.")
    return file.location, limits.CONFIG.read(folder.storage, file.whole)
