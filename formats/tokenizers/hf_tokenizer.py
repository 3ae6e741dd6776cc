"""The Hugging Face tokenizer among a checkpoint's side files: what it tells, and its copy for a framework."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ...containers import json_text, limits
from ...errors import BadInputError
from ...model import Config
from ...storage import File, Storage
from ...tensors import whole_file
from ..base import Files
from ..files import side_files
from . import sentencepiece

SETTINGS = "tokenizer_config.json"
FAST = "tokenizer.json"
GENERATION = "generation_config.json"
COMPANION = re.compile(
    r"(special_tokens_map|added_tokens)\.json|merges\.txt|(additional_)?chat_template.*|tokenization_.*"
)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
HEAD_SIZE = 2_000_000  # of a tokenizer.json, whose added tokens come first


def vocab_size(storage: Storage, files: Mapping[str, File], *, with_added: bool = True) -> int | None:
    """One more than the highest id."""
    if "tokenizer.json" not in files:
        return None
    content = json_text.read(storage, files["tokenizer.json"])
    try:
        vocab = content["model"]["vocab"]
        ids = set(map(int, vocab.values() if isinstance(vocab, dict) else range(len(vocab))))
        added = {int(token["id"]) for token in content.get("added_tokens") or ()}
        added |= set(map(int, read_settings(storage, files).get("added_tokens_decoder") or ()))
        return 1 + max(ids | added if with_added else ids - added)
    except (KeyError, TypeError, ValueError):
        return None


def special_id(storage: Storage, files: Mapping[str, File], role: str) -> int | None:
    """The id of the token that the settings name as, say, `eos_token`."""
    settings = read_settings(storage, files)
    token = settings.get(role) or read_if_sound(storage, files.get("special_tokens_map.json")).get(role)
    token = token.get("content") if isinstance(token, dict) else token
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for ids in _vocabularies(storage, files, settings) if token else ():
            if isinstance(token, str) and token in ids:
                return int(ids[token])
    return None


def listed_ids(storage: Storage, files: Mapping[str, File]) -> dict[str, int]:
    """Of all tokens that the files list, as far as they are sound."""
    found: dict[str, int] = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for ids in _vocabularies(storage, files, read_settings(storage, files)):
            found = {**ids, **found}
    return found


def _vocabularies(storage: Storage, files: Mapping[str, File], settings: Config) -> Iterator[Mapping[str, int]]:
    """From the cheapest on: a whole tokenizer.json takes more time and memory than the rest of a small job."""
    if file := files.get(FAST):
        head = storage.read(file, 0, min(file.size, HEAD_SIZE)).decode(errors="replace")
        with suppress(json.JSONDecodeError):
            added = json.JSONDecoder().raw_decode(head, match.end())[0] if (match := ADDED_TOKENS.search(head)) else ()
            yield {token["content"]: token["id"] for token in added}
    yield {token["content"]: at for at, token in (settings.get("added_tokens_decoder") or {}).items()}
    if content := read_if_sound(storage, file):
        yield {token["content"]: token["id"] for token in content.get("added_tokens") or ()}
        vocab = content["model"]["vocab"]
        yield vocab if isinstance(vocab, dict) else {piece: at for at, (piece, _) in enumerate(vocab)}
    yield from (read_if_sound(storage, files.get(name)) for name in ("added_tokens.json", "vocab.json"))
    for name in files.keys() & {"tokenizer.model", "spiece.model"}:
        pieces = sentencepiece.parse(limits.SENTENCEPIECE.read(storage, files[name].whole))
        yield pieces.ids if pieces else {}


def token_ids(storage: Storage, files: Mapping[str, File]) -> Config:
    generation = read_if_sound(storage, files.get(GENERATION))
    return {name: generation[name] for name in TOKEN_IDS if generation.get(name) is not None}


def read_settings(storage: Storage | None, files: Mapping[str, File]) -> Config:
    return read_if_sound(storage, files.get(SETTINGS)) if storage else {}


def copy(storage: Storage | None, files: Mapping[str, File], prefix: str) -> list[Files]:
    """The tokenizer's files, in a form that transformers 4 loads too, since NeMo and Bridge install that version."""
    if not side_files.has_hugging_face_tokenizer(files):
        return []
    names = [name for name in files if side_files.TOKENIZER.match(name) or COMPANION.fullmatch(name)]
    planned: Files = {name: [whole_file(files[name])] for name in names}
    if (portable := portable_settings(storage, files)) is not None:
        planned[SETTINGS] = [json_text.render(portable)]
    return [{prefix + name: segments} for name, segments in sorted(planned.items())]


def portable_settings(storage: Storage | None, files: Mapping[str, File]) -> Config | None:
    """None if transformers 4 loads them as they are."""
    settings = read_settings(storage, files)
    portable = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        portable["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        portable["additional_special_tokens"] = portable.pop("extra_special_tokens")
    return portable if portable != settings else None


def read_if_sound(storage: Storage, file: File | None) -> Config:
    """Side files are carried whatever they hold."""
    try:
        return json_text.read(storage, file) if file else {}
    except BadInputError:
        return {}
