"""Why a folder does not read, where the cause lies in how it was fetched and is the same for every format."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from ...containers import signatures
from ...errors import BadInputError, some
from ...model import Checkpoint
from ...storage import File, Folder, Storage
from .side_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, PARAMS, TOKENIZER, UNFINISHED, WEIGHTS

POINTER_SIZES = range(120, 160)
ARIA = ".aria2"  # beside a file that has its full size already, but not its content
RESUME = "Finish the download, and run the command again."


def explain(folder: Folder, symptom: str) -> str:
    """The cause, if a file that the symptom names shows one. Else the symptom."""
    for place, name, file in _files_seen(folder):
        awaited = match["name"] if (match := UNFINISHED.fullmatch(name)) else ""
        is_lost = WEIGHTS.search(awaited) and awaited not in place.listing.files
        if is_lost or (awaited and _is_named(place, awaited, symptom)):
            return f"{symptom} {name} shows that a download was interrupted."
        is_marker = name.endswith("-unfinished")  # NeMo's, which is meant to be empty
        if not is_marker and _is_named(place, name, symptom) and (cause := _without_content(folder.storage, file)):
            return symptom if cause in symptom else f"{file.location} is {cause}."
    return symptom


def of_other_kind(folder: Folder, names: Collection[str]) -> str | None:
    """Complete the sentence 'It is ...' for files that are no checkpoint."""
    if unfinished := [name for name in names if UNFINISHED.fullmatch(name)]:
        return f"an interrupted download ({some(unfinished)}). {RESUME}"
    if any(name == ADAPTER_CONFIG or ADAPTER_WEIGHTS.fullmatch(name) for name in names):
        return f"a PEFT adapter without all its files: it takes {ADAPTER_CONFIG} and adapter_model.safetensors."
    if any(name.lower().endswith(".gguf") for name in names):
        return (
            "a GGUF model, which ckptflow does not read. Start from the release that it was made from, "
            "or load it in transformers with gguf_file= and save that."
        )
    return None


def of_nothing_found(folder: Folder) -> str:
    """What a folder without a checkpoint holds."""
    listing = folder.listing
    if cause := of_other_kind(folder, listing.files):
        return f"It is {cause}"
    if links := sorted(listing.unreadable):
        return f"It holds dangling links ({some(links)}). Copy the files that they point to, as with cp -L."
    for name, file in listing.files.items():
        if WEIGHTS.search(name) and (cause := _without_content(folder.storage, file)):
            return f"Its {name} is {cause}."
    content = some(sorted([*listing.files, *(f"{name}/" for name in listing.folders)]), limit=6)
    if not any(map(WEIGHTS.search, listing.files)) and not listing.files.keys().isdisjoint((CONFIG, PARAMS)):
        return f"It holds {content}, but no weights: a download was interrupted, or left them out."
    return f"It holds {content}." if content else "It is empty."


def unfinished_weights(folder: Folder, checkpoint: Checkpoint) -> str | None:
    """For weights that read without a fault, and are not all there."""
    marked = {file.location.removesuffix(ARIA) for _, name, file in _files_seen(folder) if name.endswith(ARIA)}
    for file in sorted((*checkpoint.weight_files(), *checkpoint.side_files.values())) if marked else ():
        if file.location in marked:
            return f"{file.location}{ARIA} shows that the file's download was interrupted. {RESUME}"
    return None


def missing_tokenizer(storage: Storage, files: Mapping[str, File]) -> str | None:
    """Side files are copied unread, so nothing else would notice."""
    for name, file in files.items():
        if TOKENIZER.match(name) and not name.endswith("config.json") and _is_pointer(storage, file):
            return f"{file.location} is {signatures.POINTER}, or give another tokenizer with --tokenizer."
    return None


def _files_seen(folder: Folder) -> Iterator[tuple[Folder, str, File]]:
    for place in folder.directory.listed():
        yield from ((place, name, file) for name, file in place.listing.files.items())


def _is_named(folder: Folder, name: str, message: str) -> bool:
    return name in message and bool(re.search(rf"{re.escape(f'{folder}/{name}')}(?![\w-]|\.\w)", message))


def _is_pointer(storage: Storage, file: File) -> bool:
    return file.size in POINTER_SIZES and signatures.recognise(storage.read(file)) == signatures.POINTER


def _without_content(storage: Storage, file: File) -> str | None:
    with suppress(BadInputError):
        start = storage.read(file, 0, min(file.size, signatures.LONGEST))
        if (kind := signatures.recognise(start)) in signatures.STAND_INS:
            return kind
    return None
