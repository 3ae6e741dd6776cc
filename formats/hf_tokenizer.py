"""The Hugging Face tokenizer among a checkpoint's side files: what it tells, and its copy for a framework."""

import re
from collections.abc import Mapping

from ..containers import json_text
from ..errors import BadInputError
from ..models import Config
from ..storage import File, Storage
from ..tensors import whole_file
from . import side_files
from .base import Files

SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
COMPANION = re.compile(
    r"(special_tokens_map|added_tokens)\.json|merges\.txt|(additional_)?chat_template.*|tokenization_.*"
)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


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


def token_ids(storage: Storage, files: Mapping[str, File]) -> Config:
    generation = _read_if_sound(storage, files.get(GENERATION))
    return {name: generation[name] for name in TOKEN_IDS if generation.get(name) is not None}


def read_settings(storage: Storage | None, files: Mapping[str, File]) -> Config:
    return _read_if_sound(storage, files.get(SETTINGS)) if storage else {}


def copy(storage: Storage | None, files: Mapping[str, File], prefix: str) -> list[Files]:
    """The tokenizer's files, in a form that transformers 4 loads too, since NeMo and Bridge install that version."""
    if not side_files.has_hugging_face_tokenizer(files):
        return []
    names = [name for name in files if side_files.TOKENIZER.match(name) or COMPANION.fullmatch(name)]
    planned: Files = {name: [whole_file(files[name])] for name in names}
    settings = read_settings(storage, files)
    portable = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        portable["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        portable["additional_special_tokens"] = portable.pop("extra_special_tokens")
    if portable != settings:
        planned[SETTINGS] = [json_text.render(portable)]
    return [{prefix + name: segments} for name, segments in sorted(planned.items())]


def _read_if_sound(storage: Storage, file: File | None) -> Config:
    """Side files are carried whatever they hold."""
    try:
        return json_text.read(storage, file) if file else {}
    except BadInputError:
        return {}
