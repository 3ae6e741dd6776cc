"""Turns a Hugging Face tokenizer's files into the members and fields that NeMo needs, and back."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ....containers import json_text, limits
from ....errors import BadInputError, some
from ....model import Config
from ....storage import File, Storage
from ...tokenizers import hf_tokenizer, sentencepiece
from ...tokenizers.tokenizer_swap import MODEL_FILE
from ..model import NemoModel, Section
from . import tokens
from .artifacts import FILE_FIELDS, Members, member, references, sections
from .tokens import REFERENCE

NO_FILES = dict.fromkeys(FILE_FIELDS[:3])
OTHER_IDS = (
    "It would give other ids, unless it restores the archive with tokenizer.library=huggingface and tokenizer.type set "
    "to the original tokenizer. --to nemo2 keeps the tokenizer as it is."
)
NEEDS = "NeMo needs a sentencepiece model, a byte-level BPE vocabulary with its merges, or a WordPiece vocab.txt"


class Packed(NamedTuple):
    """The fields of a tokenizer section, the members that they name, and why NeMo would give other token ids."""

    fields: Config
    files: Members
    mismatches: tuple[str, ...] = ()


def with_tokenizer(
    storage: Storage, model: NemoModel, members: Members, given: Mapping[str, File]
) -> tuple[NemoModel, Packed]:
    """The model with another tokenizer, and its members. The special tokens that its type adds stay."""
    own = [reference for reference in references(model) if reference.section]
    kept = {name: file for name, file in members.items() if REFERENCE + name not in {item.value for item in own}}
    fields, mismatches = dict(model.fields), tuple[str, ...]()
    bases = {item.section: _original_name(item.base_name) for item in own if item.field == "model"}
    for name in sections(model):
        files = given
        if len(set(bases.values())) > 1:
            if not set(bases.values()) <= given.keys():
                raise BadInputError(
                    f"This model has two tokenizers, so --tokenizer must be a folder with {some(bases.values())}."
                )
            files = {bases[name]: given[bases[name]]}
        old = model.top.get(name, {})
        packed = pack(storage, files, old)
        fields[name] = old | packed.fields | ({"tokenizer_model": None} if "tokenizer_model" in old else {})
        kept, mismatches = kept | packed.files, packed.mismatches
    return replace(model, fields=fields), Packed(fields, kept, mismatches)


def _original_name(name: str) -> str:
    prefix, _, rest = name.partition("_")
    return rest if len(prefix) == 32 and prefix.isalnum() else name


def pack(storage: Storage, files: Mapping[str, File], old: Config) -> Packed:
    """A tokenizer's files as NeMo takes them. `old` is the section that they go into."""

    def packed(library: str, kind: str | None, **contents: tuple[str, bytes]) -> Packed:
        added = {field: member(storage, *named) for field, named in contents.items()}
        named = {field: REFERENCE + name for field, one in added.items() for name in one}
        members = {name: file for one in added.values() for name, file in one.items()}
        return Packed({"library": library, "type": kind} | NO_FILES | named, members)

    models = {
        name: limits.SENTENCEPIECE.read(storage, file.whole)
        for name, file in files.items()
        if MODEL_FILE.fullmatch(name) and "/" not in name
    }
    if len(models := {name: content for name, content in models.items() if sentencepiece.parse(content)}) == 1:
        name, content = models.popitem()
        result, pieces = packed("sentencepiece", None, model=(name, content)), sentencepiece.parse(content)
        listed = (hf_tokenizer.read_settings(storage, files).get("added_tokens_decoder") or {}).values()
        listed = listed or hf_tokenizer.read_if_sound(storage, files.get(hf_tokenizer.FAST)).get("added_tokens") or ()
        texts = [str(token.get("content")) for token in listed if isinstance(token, dict)]
        if pieces and (added := [text for text in texts if text not in pieces.ids and "<extra_id_" not in text]):
            return result._replace(mismatches=(f"NeMo uses {name}, which lacks {some(added)}. {OTHER_IDS}",))
        return result
    fast = json_text.read(storage, files["tokenizer.json"]) if "tokenizer.json" in files else {}
    if pairs := _byte_pairs(storage, files, fast):
        result = packed(
            "megatron", "GPT2BPETokenizer", vocab_file=("vocab.json", pairs[0]), merge_file=("merges.txt", pairs[1])
        )
        if not fast or _splits_as_gpt2(fast):
            return result
        cause = "NeMo splits text by GPT-2's rules, with its one special token, and tokenizer.json has others."
        return result._replace(mismatches=(f"{cause} {OTHER_IDS}",))
    if words := _word_pieces(storage, files, fast):
        is_lower = hf_tokenizer.read_settings(storage, files).get("do_lower_case", not _is_cased(str(old.get("type"))))
        return packed(
            "megatron", f"BertWordPiece{'LowerCase' if is_lower else 'Case'}", vocab_file=("vocab.txt", words)
        )
    found = f"{some(sorted(files))} give none of these" if files else "the source has no tokenizer"
    raise BadInputError(f"{NEEDS}, and {found}. Give one with --tokenizer.")


def _is_cased(tokenizer_type: str) -> bool:
    return tokenizer_type == "BertWordPieceCase" or "-cased" in tokenizer_type


def _byte_pairs(storage: Storage, files: Mapping[str, File], fast: Config) -> tuple[bytes, bytes] | None:
    if "vocab.json" in files and "merges.txt" in files:
        vocabulary = limits.INDEX.read(storage, files["vocab.json"].whole)
        return (
            (vocabulary, limits.INDEX.read(storage, files["merges.txt"].whole))
            if tokens.byte_pairs(vocabulary)
            else None
        )
    with suppress(LookupError, TypeError):
        if fast["model"]["type"] == "BPE" and "ByteLevel" in str(fast["pre_tokenizer"]):
            merges = (pair if isinstance(pair, str) else " ".join(pair) for pair in fast["model"]["merges"])
            return json_text.render(_fast_vocabulary(fast)), "\n".join(["#version: 0.2", *merges, ""]).encode()
    return None


def _word_pieces(storage: Storage, files: Mapping[str, File], fast: Config) -> bytes | None:
    if "vocab.txt" in files:
        return limits.INDEX.read(storage, files["vocab.txt"].whole)
    with suppress(LookupError, TypeError):
        ids = _fast_vocabulary(fast)
        if fast["model"]["type"] == "WordPiece" and sorted(ids.values()) == [*range(len(ids))]:
            return "".join(f"{token}\n" for token in sorted(ids, key=ids.__getitem__)).encode()
    return None


def _fast_vocabulary(fast: Config) -> dict[str, int]:
    return {**fast["model"]["vocab"], **{token["content"]: token["id"] for token in fast.get("added_tokens") or ()}}


def _splits_as_gpt2(fast: Config) -> bool:
    splitter: Any = fast.get("pre_tokenizer") or {}
    is_plain = splitter.get("type") == "ByteLevel" and not splitter.get("add_prefix_space")
    return bool(is_plain and not fast.get("normalizer") and len(fast.get("added_tokens") or ()) <= 1)


def unpack(storage: Storage, model: NemoModel, members: Members) -> Members:
    """The tokenizer's files under the names that transformers looks for, with what it cannot tell from them."""
    section = Section(model.top.get("tokenizer", {}), "tokenizer.")
    found = {item.field: members.get(item.value.removeprefix(REFERENCE)) for item in references(model)}
    settings: Config
    if section.get("library", "") == "sentencepiece" and model.kind == "t5":
        names = {"model": "spiece.model"}
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": section.get("num_sentinel_tokens", 0)}
    elif section.get("library", "") == "sentencepiece":
        return {"tokenizer.model": file} if (file := found.get("model")) else {}  # a job converts it if it has to
    elif found.get("merge_file"):
        names, settings = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}, {"tokenizer_class": "GPT2Tokenizer"}
    else:
        names = {"vocab_file": "vocab.txt"}
        settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": not _is_cased(section.get("type", ""))}
    files = {name: file for field, name in names.items() if (file := found.get(field))}
    settings_file = storage.hold(hf_tokenizer.SETTINGS, json_text.render(settings))
    return files | {hf_tokenizer.SETTINGS: settings_file} if files else {}
