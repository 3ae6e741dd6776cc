"""Counts a tokenizer's tokens as NeMo does. The config does not store that number, yet the tensors' rows follow it."""

from collections.abc import Mapping
from contextlib import suppress

from ....containers import json_text, limits
from ....errors import BadInputError
from ....storage import File, Storage
from ...tokenizers import sentencepiece
from ...tokenizers.sentencepiece import Tokens
from ..model import NemoModel, Section

REFERENCE = "nemo:"
END_OF_TEXT = "<|endoftext|>"
BERT_SPECIALS = ("[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")
# What NeMo downloads when the config names no vocabulary.
STOCK_SIZES = {"GPT2BPETokenizer": 50257, "BertWordPieceLowerCase": 30522, "BertWordPieceCase": 28996}


def read(storage: Storage, model: NemoModel, name: str, files: Mapping[str, File]) -> Tokens | None:
    """The tokens of the tokenizer in the config's section `name`. None where they cannot be told."""
    section = Section(model.top.get(name, {}), f"{name}.")
    library = section.get("library", "")
    tokens = _stored(storage, section, files) if library in ("sentencepiece", "megatron") else None
    extended = section.fields.get("additional_special_tokens") or section.fields.get("special_tokens")
    if not tokens or extended or model.fields.get("multilingual"):
        return None
    data_type = model.top.get("data", {}).get("dataset_type")
    if model.kind == "nmt":
        if library == "sentencepiece" and section.get("sentencepiece_legacy", False):
            _add_missing(tokens, {"pad": 0, "bos": 0, "eos": 0})
        data_type = "ul2" if model.top.get("train_ds", {}).get("objective") == "nmt-xlm" else data_type
    if model.kind in ("t5", "bart") or (model.kind == "nmt" and data_type):
        _add_sentinels(tokens, section, is_ul2=data_type == "ul2")
    if model.kind == "retro" and "pad" not in tokens.special:
        tokens.add("<pad>")
    return tokens


def _stored(storage: Storage, section: Section, files: Mapping[str, File]) -> Tokens | None:
    is_sentencepiece = section.get("library", "") == "sentencepiece"
    value = section.get("model" if is_sentencepiece else "vocab_file", "")
    if not (file := files.get(value.removeprefix(REFERENCE))):
        stock = None if value or is_sentencepiece else STOCK_SIZES.get(section.get("type", ""))
        is_bert = section.get("type", "").startswith("Bert")
        return Tokens({}, stock, {"pad": 0} if is_bert else {"bos": stock - 1, "eos": stock - 1}) if stock else None
    content = (limits.SENTENCEPIECE if is_sentencepiece else limits.INDEX).read(storage, file.whole)
    if is_sentencepiece:
        return sentencepiece.parse(content)
    if section.get("merge_file", ""):
        return byte_pairs(content)
    return word_pieces(content) if "bert" in section.get("type", "").lower() else None


def byte_pairs(content: bytes) -> Tokens | None:
    with suppress(BadInputError):
        ids = json_text.parse_object(content, "vocab.json")
        tokens = Tokens(ids, len(ids))
        tokens.add(END_OF_TEXT)
        tokens.special = dict.fromkeys(("bos", "eos"), tokens.ids[END_OF_TEXT])
        return tokens
    return None


def word_pieces(content: bytes) -> Tokens | None:
    lines = [line.decode(errors="replace") for line in content.splitlines()]
    tokens = Tokens({token: at for at, token in enumerate(lines)}, len(lines))
    if len(tokens.ids) != len(lines) or "[UNK]" not in tokens.ids:  # versions of transformers count repeats differently
        return None
    tokens.add(*BERT_SPECIALS)
    tokens.special = {"pad": tokens.ids["[PAD]"]}
    return tokens


def _add_missing(tokens: Tokens, lowest: Mapping[str, int]) -> None:
    """NeMo takes an id below `lowest` for none."""
    for role, least in lowest.items():
        if tokens.special.get(role, -1) < least:
            tokens.add(f"<{role}>")
            tokens.special[role] = tokens.ids[f"<{role}>"]


def _add_sentinels(tokens: Tokens, section: Section, *, is_ul2: bool) -> None:
    def add(names: list[object]) -> None:
        tokens.add(*(f"<extra_id_{name}>" for name in names if f"▁<extra_id_{name}>" not in tokens.ids))

    numbers: list[object] = [*range(min(section.get("num_sentinel_tokens", 0), 1 << 20))]
    if section.get("library", "") == "sentencepiece":
        come_first = section.get("add_sentinel_tokens_first", False)
        add(numbers if come_first else [])
        tokens.add("<cls>", "<sep>", "<mask>")
        _add_missing(tokens, {"pad": 0 if come_first else 1, "bos": 1, "eos": 1})
    add(numbers + ([*"rsx"] if is_ul2 else []))
