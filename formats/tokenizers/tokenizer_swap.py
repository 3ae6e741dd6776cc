"""--tokenizer: finding the files of a tokenizer, and putting them in place of a checkpoint's own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...containers import json_text, limits
from ...errors import BadInputError, some
from ...families.common.registry import known_model
from ...model import Checkpoint, Dropped
from ...storage import File, Folder, Storage
from ...storage.opening import open_location
from ..files import download_faults, side_files
from ..padding import is_used, with_rows_of_padding
from . import hf_tokenizer, sentencepiece

SENTENCEPIECE = "tokenizer.model"
TEMPLATES = "additional_chat_templates"
REPLACED = "tokenizer that --tokenizer replaces"
MODEL_FILE = re.compile(r".*\.(model(\.v\d+)?|spm)")
STANDS_FOR_FOLDER = re.compile(r"(config|special_tokens_map)\.json$|\.safetensors$")


def belongs(name: str) -> bool:
    return bool(
        side_files.TOKENIZER.match(name) or hf_tokenizer.COMPANION.fullmatch(name) or MODEL_FILE.fullmatch(name)
    )


def collect(storage: Storage, location: str) -> dict[str, File]:
    """The tokenizer in a folder or repository, or the one whose main file `location` is."""
    try:
        folder = open_location(storage, location)
    except BadInputError as error:
        raise BadInputError(f"--tokenizer: {error}") from None
    named = folder.location.rpartition("/")[2]
    if folder.directory is folder or STANDS_FOR_FOLDER.search(named):
        files = {name: file for name, file in folder.directory.listing.files.items() if belongs(name)}
        if TEMPLATES in folder.directory.listing.folders:
            files |= {f"{TEMPLATES}/{name}": file for name, file in (folder.directory / TEMPLATES).walk().items()}
    else:
        files = _from_file(folder.directory, named)
    models = [name for name in files if MODEL_FILE.fullmatch(name)]
    if not side_files.has_tokenizer(files) and len(models) == 1:
        files[SENTENCEPIECE] = files.pop(models[0])
    if not (side_files.has_tokenizer(files) or models):
        raise BadInputError(
            f"--tokenizer {location} has no tokenizer.json, tokenizer.model, spiece.model, vocab.json or vocab.txt."
        )
    if pointer := download_faults.missing_tokenizer(storage, files):
        raise BadInputError(pointer)
    return files


def _from_file(folder: Folder, name: str) -> dict[str, File]:
    file = folder.require(name, "--tokenizer names it")
    if name.endswith("vocab.json"):
        merges = name.removesuffix("vocab.json") + "merges.txt"
        return {"vocab.json": file, "merges.txt": folder.require(merges, f"{name} needs it")}
    if name.endswith(".json"):
        return {"tokenizer.json": file}
    return {"vocab.txt" if name.endswith(".txt") else name if name == "spiece.model" else SENTENCEPIECE: file}


def swap(checkpoint: Checkpoint, files: Mapping[str, File], storage: Storage) -> Checkpoint:
    if not side_files.has_tokenizer(files):
        raise BadInputError(f"--tokenizer has {some(files)}. Name the one file that belongs to this model.")
    count = token_count(storage, files)
    checkpoint = _with_rows(checkpoint, storage, count)
    size = _vocab_size(checkpoint)
    if count and type(size) is int and count > size:
        found = f"--tokenizer has {count} tokens, but the model has embeddings for only {size}."
        if (hf_tokenizer.vocab_size(storage, files, with_added=False) or count) > size:
            raise BadInputError(found)
        if count != token_count(storage, checkpoint.side_files):
            cause = (
                f"{found} The rest are added tokens, on which it would fail. Give the tokenizer that it was made for."
            )
            checkpoint = checkpoint.risk("tokenizer-mismatch", cause)
    old = [name for name in checkpoint.side_files if belongs(name)]
    kept = {name: file for name, file in checkpoint.side_files.items() if name not in old}
    dropped = (*checkpoint.dropped, *(Dropped(name, REPLACED) for name in old))
    settings = {name: value for name, value in checkpoint.settings.items() if not name.startswith("tokenizer_")}
    return replace(checkpoint, side_files=kept | dict(files), dropped=dropped, settings=settings)


def with_trained_rows(checkpoint: Checkpoint, storage: Storage) -> Checkpoint:
    """A row that the checkpoint's own tokenizer has a token for is no padding, whatever the config says."""
    has_rows = _is_used(checkpoint, storage)
    return _with_rows(checkpoint, storage, token_count(storage, checkpoint.side_files)) if has_rows else checkpoint


def token_count(storage: Storage, files: Mapping[str, File]) -> int | None:
    with suppress(BadInputError):
        if (count := hf_tokenizer.vocab_size(storage, files)) is not None:
            return count
        if "vocab.json" in files:
            count = len(json_text.read(storage, files["vocab.json"]))
        contents = (
            limits.SENTENCEPIECE.read(storage, files[name].whole) for name in files if MODEL_FILE.fullmatch(name)
        )
        count = count or next((model.count for model in map(sentencepiece.parse, contents) if model), None)
        added = [*hf_tokenizer.read_if_sound(storage, files.get("added_tokens.json")).values()]
        added += map(str, hf_tokenizer.read_settings(storage, files).get("added_tokens_decoder") or ())
        return count and max([count, *(int(at) + 1 for at in added if str(at).isdecimal())])
    return None


def _is_used(checkpoint: Checkpoint, storage: Storage) -> bool:
    return any(is_used(item.rows, storage) for item in checkpoint.padding)


def _with_rows(checkpoint: Checkpoint, storage: Storage, count: int | None) -> Checkpoint:
    size, stored = _vocab_size(checkpoint), min((item.rows.shape[0] for item in checkpoint.padding), default=0)
    if not (count and type(size) is int and count > size and _is_used(checkpoint, storage)):
        return checkpoint
    return with_rows_of_padding(checkpoint, size, min(count - size, stored))


def _vocab_size(checkpoint: Checkpoint[Any]) -> object:
    model = known_model(checkpoint.config)
    return model.facts.vocab_size if model else checkpoint.config.get("vocab_size")
