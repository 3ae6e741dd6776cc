"""Turns the bare tokenizer file of Meta, Mistral or NeMo into a tokenizer that transformers 4 and 5 load."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...containers import json_text, limits
from ...model import Checkpoint, Config
from ...storage import Storage
from ...transforms.in_transformers import internals
from ..files import side_files
from . import hf_tokenizer

LLAMA_3_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    5: "step_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
    11: "image",
}
LLAMA_3_SPECIALS = 256
LLAMA_3_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
SAMPLE = "It's 12,345  naïve tokens:\n\tthe quick brown fox, 日本語."


def converted(checkpoint: Checkpoint, storage: Storage) -> Checkpoint:
    """The raw file stays beside the new ones. One that is no tokenizer at all is only carried."""
    files = checkpoint.side_files
    names = sorted(name for name in files if side_files.RAW_TOKENIZER.fullmatch(name) and not name.endswith(".chk"))
    if not names or side_files.has_hugging_face_tokenizer(files):
        return checkpoint
    content = limits.SENTENCEPIECE.read(storage, files[names[0]].whole)
    try:
        tokenizer, special, sample_ids = _convert(names[0], content, checkpoint.config.get("vocab_size"))
    except Exception as error:  # a file can make the libraries fail in any way at all
        cause = " ".join(str(error).split())[:200]
        return checkpoint.risk(
            "no-tokenizer", f"transformers cannot convert {names[0]} ({cause}). Give a tokenizer with --tokenizer."
        )
    if sample_ids and tokenizer.encode(SAMPLE, add_special_tokens=False).ids != sample_ids:
        cause = f"transformers' conversion of {names[0]} gives other ids than sentencepiece does."
        checkpoint = checkpoint.risk("tokenizer-mismatch", f"{cause} Give a tokenizer with --tokenizer.")
    ids = {f"{role}_id": tokenizer.token_to_id(special[role]) for role in ("bos_token", "eos_token") if role in special}
    made = {
        hf_tokenizer.FAST: _starting_with(tokenizer, special.get("bos_token")).to_str().encode(),
        hf_tokenizer.SETTINGS: json_text.render({"tokenizer_class": "PreTrainedTokenizerFast", **special}),
    }
    stops = [at for at in map(tokenizer.token_to_id, LLAMA_3_STOPS) if at is not None]
    if stops and hf_tokenizer.GENERATION not in files:  # as in Meta's code, so that a chat model ends its turn
        made[hf_tokenizer.GENERATION] = json_text.render(ids | {"eos_token_id": stops})
    config = checkpoint.config | ids if checkpoint.config_is_derived else checkpoint.config
    return replace(
        checkpoint, config=config, side_files=files | {name: storage.hold(name, made[name]) for name in made}
    )


def _convert(name: str, content: bytes, rows: int | None) -> tuple[Any, Config, list[int]]:
    """The tokenizer, its special tokens by role, and the ids that the raw file's own library gives for `SAMPLE`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.model")
        path.write_bytes(content)
        if name.endswith(".json"):
            return internals.tokenizer_from_tekken(path), {"bos_token": "<s>", "eos_token": "</s>"}, []
        return _from_pieces(path) if content.startswith(b"\n") else _from_ranks(path, rows)


def _from_pieces(path: Path) -> tuple[Any, Config, list[int]]:
    from sentencepiece import SentencePieceProcessor
    from transformers import TokenizersBackend

    own = SentencePieceProcessor(model_file=str(path))
    ids = {"bos_token": own.bos_id(), "eos_token": own.eos_id(), "unk_token": own.unk_id(), "pad_token": own.pad_id()}
    special: Config = {role: own.id_to_piece(at) for role, at in ids.items() if at >= 0}
    return TokenizersBackend.from_pretrained(path.parent, **special).backend_tokenizer, special, own.encode(SAMPLE)


def _from_ranks(path: Path, rows: int | None) -> tuple[Any, Config, list[int]]:
    """Llama 3's file lists only the merges. Its special tokens follow them, and stand in Meta's code."""
    ranks = len(path.read_bytes().split()) // 2
    reserved = iter(range(LLAMA_3_SPECIALS))
    count = min(LLAMA_3_SPECIALS, (rows or ranks + LLAMA_3_SPECIALS) - ranks)
    names = [f"<|{LLAMA_3_NAMED.get(at) or f'reserved_special_token_{next(reserved)}'}|>" for at in range(count)]
    return internals.tokenizer_from_ranks(path, names), dict(zip(("bos_token", "eos_token"), names, strict=False)), []


def _starting_with(tokenizer: Any, first: str | None) -> Any:
    from tokenizers.processors import TemplateProcessing

    if first:
        special = [(first, tokenizer.token_to_id(first))]
        tokenizer.post_processor = TemplateProcessing([first, "$A"], [first, "$A", first, "$B:1"], special)
    return tokenizer
