"""The side files that training saved beside an adapter. They take the place of the source's."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ...containers import json_text
from ...errors import BadInputError
from ...model import Checkpoint, Dropped
from ...model.config_parts import language_parts
from ...model.wrappers import VALUE_HEAD
from ...storage import File, Storage
from ...transforms.merge.adapter import Adapter
from .. import peft
from ..carrying import selection
from ..files import belonging, side_files
from ..tokenizers import hf_tokenizer, tokenizer_swap

Files = Mapping[str, File]

REPLACED = "file that the adapter's replaces"
VOCABULARY = re.compile(
    r"tokenizer\.json|vocab\.(json|txt)|merges\.txt|.*\.(model(\.v\w+)?|spm)|.*tiktoken|tekken\.json"
)
SETTINGS = (hf_tokenizer.SETTINGS, "special_tokens_map.json", "added_tokens.json")
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
MAIN_TEMPLATE = "chat_template.jinja"
TRL_FILES = {"pytorch_model.bin": "value_head.bin", "model.safetensors": "value_head.safetensors"}


def with_adapters_files(merged: Checkpoint, adapter: Adapter, used: list[str], wishes: selection.Wishes) -> Checkpoint:
    """The tensors of the files in `used` are merged already."""
    storage, found = adapter.folder.storage, _choose(merged, adapter, used, wishes)
    own = {
        name: file
        for name, file in found.side_files.items()
        if not (belonging.is_document(name) and (name in merged.side_files or name.lower().startswith("readme")))
        and not (wishes.gives_tokenizer and tokenizer_swap.belongs(name))
    }
    stale = _outdated(storage, merged.side_files, own)
    files = {name: file for name, file in merged.side_files.items() if name not in stale}
    files |= _template_of_source(storage, merged.side_files, own) | own
    left = [Dropped(name, REPLACED) for name in sorted(stale - own.keys())]
    left += [Dropped(f"{item.name} beside the adapter", item.rule) for item in found.dropped]
    settings = merged.settings
    if any(map(VOCABULARY.fullmatch, own)):
        settings = {name: value for name, value in settings.items() if not name.startswith("tokenizer_")}
    hazards = (*merged.hazards, *(hazard for hazard in found.hazards if hazard.name != "unmerged-adapter"))
    return replace(merged, side_files=files, dropped=(*merged.dropped, *left), settings=settings, hazards=hazards)


def held_to_tokenizer(base: Checkpoint, merged: Checkpoint, adapter: Adapter, *, is_given: bool) -> Checkpoint:
    """Trained rows need their tokens, and tokens their rows. The tokenizer `is_given` by --tokenizer."""
    storage, old, new = adapter.folder.storage, _vocab_size(base), _vocab_size(merged)
    trained = max((index + 1 for rows in adapter.trained_rows for index in rows.indices), default=0)
    changed = (name for name, file in merged.side_files.items() if base.side_files.get(name) != file)
    is_new = is_given or any(VOCABULARY.fullmatch(name) or name in SETTINGS for name in changed)
    if new != old:  # so far, the tokenizer was held to the source's rows
        merged = replace(merged, hazards=tuple(item for item in merged.hazards if item.name != "tokenizer-mismatch"))
    if not (old and new) or (new == old and not trained and not is_new):
        return merged
    count, before = (tokenizer_swap.token_count(storage, side.side_files) for side in (merged, base))
    if not count:
        return merged if new == old or is_new else merged.warn("No tokenizer shows that the new rows have tokens.")
    if count > new and (new != old or count > (before or 0)):
        cause = f"The tokenizer has {count} tokens, but the merged model has embeddings for only {new}."
        return merged.risk("tokenizer-mismatch", f"{cause} Save the adapter again with save_embedding_layers=True.")
    if count < trained or (new > old >= count and not is_new):
        cause = (
            f"The adapter has rows for {trained if count < trained else new} tokens, but the tokenizer only {count}."
        )
        return merged.risk("tokenizer-mismatch", f"{cause} Give the one that training used with --tokenizer.")
    return merged


def _choose(merged: Checkpoint, adapter: Adapter, used: list[str], wishes: selection.Wishes) -> Checkpoint:
    """By the rules for a source's own. TRL saves a value head under the name of a whole model's weights."""
    folder = adapter.folder
    heads = {name: new for name, new in TRL_FILES.items() if name in adapter.beside and _is_value_head(adapter, name)}
    copies = filter(peft.FSDP_COPY.fullmatch, folder.listing.files)
    carried, left = (
        (dict(adapter.found.side_files), adapter.found.dropped)
        if adapter.found
        else side_files.collect(folder, used=[peft.CONFIG, *peft.WEIGHTS, *used, *heads, *copies])
    )
    carried |= {new: folder.listing.files[name] for name, new in heads.items()}
    found = Checkpoint(merged.naming, merged.tensors, merged.config, carried, dropped=left)
    found = selection.choose(found, folder, wishes)
    if found.obstacle:
        raise BadInputError(found.obstacle)
    return side_files.as_plain_text(found, folder)


def _is_value_head(adapter: Adapter, file: str) -> bool:
    return {name.startswith(VALUE_HEAD) for name in adapter.beside[file]} == {True}


def _outdated(storage: Storage, source: Files, own: Files) -> set[str]:
    """The source's files that a loader would mix with the adapter's, or prefer to them."""
    stale: set[str] = set()
    if any(map(VOCABULARY.fullmatch, own)) and not _have_same_vocabulary(storage, source, own):
        stale |= set(filter(VOCABULARY.fullmatch, source))
    if hf_tokenizer.SETTINGS in own:
        stale |= source.keys() & SETTINGS
    if any(map(TEMPLATE.fullmatch, own)):
        stale |= set(filter(TEMPLATE.fullmatch, source))
    elif hf_tokenizer.read_settings(storage, own).get("chat_template"):  # a processor reads only the files
        stale |= set(filter(TEMPLATE.fullmatch, source)) - {"chat_template.json"}
    return stale


def _have_same_vocabulary(storage: Storage, source: Files, own: Files) -> bool:
    """Apart from added tokens. Then the source's tokenizer.model, which transformers 5 does not save, still holds."""
    with suppress(BadInputError, KeyError, TypeError):
        first, second = (json_text.read(storage, files[hf_tokenizer.FAST])["model"]["vocab"] for files in (source, own))
        return bool(first == second)
    return False


def _template_of_source(storage: Storage, source: Files, own: Files) -> dict[str, File]:
    """One within the source's tokenizer_config.json would be lost with that file."""
    if hf_tokenizer.SETTINGS not in own or any(map(TEMPLATE.fullmatch, own)) or MAIN_TEMPLATE in source:
        return {}
    old, new = (hf_tokenizer.read_settings(storage, files).get("chat_template") for files in (source, own))
    return {MAIN_TEMPLATE: storage.hold(MAIN_TEMPLATE, old.encode())} if isinstance(old, str) and not new else {}


def _vocab_size(checkpoint: Checkpoint) -> int | None:
    sizes = (part.fields.get("vocab_size") for part in language_parts(checkpoint.config))
    return next((size for size in sizes if type(size) is int), None)
