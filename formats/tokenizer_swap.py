"""--tokenizer: finding the files of a tokenizer, and putting them in place of a checkpoint's own."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ..containers import json_text, limits
from ..errors import BadInputError, some
from ..models import Checkpoint, Dropped
from ..storage import File, Folder, Storage
from . import causes, hf_tokenizer, sentencepiece, side_files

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
        folder = storage.open(location)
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
    if pointer := causes.missing_tokenizer(storage, files):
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
    size, count = checkpoint.config.get("vocab_size"), hf_tokenizer.vocab_size(storage, files)
    if count is None and "vocab.json" in files:
        count = len(json_text.read(storage, files["vocab.json"]))
    contents = (limits.SENTENCEPIECE.read(storage, files[name].whole) for name in filter(MODEL_FILE.fullmatch, files))
    models = map(sentencepiece.parse, contents)
    count = count or next((model.count for model in models if model), None)
    if count and type(size) is int and count > size:
        found = f"--tokenizer has {count} tokens, but the model has embeddings for only {size}."
        if (hf_tokenizer.vocab_size(storage, files, with_added=False) or count) > size:
            raise BadInputError(found)
        checkpoint = checkpoint.warn(f"{found} The rest are added tokens, which its input must not contain.")
    old = [name for name in checkpoint.side_files if belongs(name)]
    kept = {name: file for name, file in checkpoint.side_files.items() if name not in old}
    dropped = (*checkpoint.dropped, *(Dropped(name, REPLACED) for name in old))
    settings = {name: value for name, value in checkpoint.settings.items() if not name.startswith("tokenizer_")}
    return replace(checkpoint, side_files=kept | dict(files), dropped=dropped, settings=settings)
