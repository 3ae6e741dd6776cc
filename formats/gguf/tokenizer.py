"""The tokenizer and the chat templates, as llama.cpp's keys. `tokenizer.json` says what they are."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from ...containers import json_text, limits
from ...errors import BadInputError, some
from ...families.common.llama_cpp import BYTES, PIECES, Gguf
from ...model import Checkpoint, Config
from ...storage import File, Storage
from ..files import side_files
from ..files.side_files import no_tokenizer_warning
from ..tokenizers import hf_tokenizer, raw_tokenizer
from ..tokenizers.hf_tokenizer import FAST, GENERATION
from ..tokenizers.tokenizer_swap import TEMPLATES, belongs
from . import splitting
from .splitting import REMEDY, SPACE

Key = Keys.Tokenizer
ROLES = {"bos": Key.BOS_ID, "eos": Key.EOS_ID, "unk": Key.UNK_ID, "pad": Key.PAD_ID}
BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}
# llama.cpp stops at these by itself.
KNOWN_STOP = re.compile(r"<\|(eo[tm]_id|im_end|end|return|call|endoftext|end_of_text)\|>|<end_of_turn>|</s>|<eos>")
NEVER_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}  # under a `stripping_name`, which needs these and </s>


@dataclass
class Vocabulary:
    keys: dict[str, Any]
    warnings: list[str] = field(default_factory=list)


def is_inside(name: str) -> bool:
    return belongs(name) or name == GENERATION


def with_fast_tokenizer(checkpoint: Checkpoint[Any], storage: Storage) -> Checkpoint[Any]:
    """transformers makes a `tokenizer.json` from older files, if the settings say which class reads those."""
    checkpoint = raw_tokenizer.converted(checkpoint, storage)
    files = checkpoint.side_files
    if FAST in files or hf_tokenizer.SETTINGS not in files:
        return checkpoint
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, side_files.CONFIG).write_bytes(json_text.render({"model_type": checkpoint.config["model_type"]}))
        for name in (name for name in files if belongs(name) and "/" not in name):
            Path(folder, name).write_bytes(limits.INDEX.read(storage, files[name].whole))
        try:
            loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            made = loaded.backend_tokenizer.to_str().encode()
            if loaded.backend_tokenizer.get_vocab_size(with_added_tokens=False) < len(BYTE_TOKENS):
                raise ValueError("there is no vocabulary")
        except Exception as error:  # a file can make the library fail in any way at all
            cause = " ".join(str(error).replace(folder, "").split())[:200]
            return checkpoint.risk(
                "no-tokenizer", f"There is no {FAST}, and transformers cannot make one ({cause}). Give --tokenizer."
            )
    return replace(checkpoint, side_files=files | {FAST: storage.hold(FAST, made)})


def describe(checkpoint: Checkpoint, storage: Storage, rows: int, own: Gguf) -> Vocabulary:
    """`rows` are those of the embedding."""
    files = checkpoint.side_files
    if FAST not in files:
        warning = f"The source has no {FAST}, so the file takes only token ids. Give a tokenizer with --tokenizer."
        return Vocabulary({Key.MODEL: "none"}, [*no_tokenizer_warning(checkpoint, warning)])
    try:
        vocabulary = _Reader(checkpoint, storage, rows).vocabulary(own)
        vocabulary.keys |= _template_keys(dict(_templates(storage, files)))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        found = f"{type(error).__name__}: {error!s:.80}"
        raise BadInputError(f"The source's {FAST}, or its settings, are malformed ({found}). {REMEDY}") from None
    return vocabulary


class _Reader:
    def __init__(self, checkpoint: Checkpoint, storage: Storage, rows: int) -> None:
        files, self._config, self._rows = checkpoint.side_files, checkpoint.config, rows
        self._content = json_text.read(storage, files[FAST])
        self._generation = hf_tokenizer.read_if_sound(storage, files.get(GENERATION))
        settings = json_text.read(storage, files[hf_tokenizer.SETTINGS]) if hf_tokenizer.SETTINGS in files else {}
        model = self._content["model"]
        stated = {name: model.get(name) for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")}
        if model.get("type", "BPE") != "BPE" or any(stated.values()):
            raise splitting.unknown("model", {"type": model.get("type")} | stated)
        self._pieces: dict[str, int] = model["vocab"]
        self._merges = [own if isinstance(own, str) else " ".join(own) for own in model.pop("merges")]
        self._added = {token["id"]: token for token in self._content.get("added_tokens") or ()}
        contents = {token["content"] for token in self._added.values()}
        for at, token in (settings.get("added_tokens_decoder") or {}).items():
            if token["content"] not in contents:
                self._added.setdefault(int(at), token)
        self._ids = self._pieces | {token["content"]: at for at, token in self._added.items()}
        named = hf_tokenizer.read_if_sound(storage, files.get("special_tokens_map.json"))
        named = {role: settings.get(f"{role}_token") or named.get(f"{role}_token") for role in ROLES}
        texts = {role: own["content"] if isinstance(own, dict) else own for role, own in named.items()}
        self._special = {role: self._ids[text] for role, text in texts.items() if self._ids.get(text, rows) < rows}
        self._warnings: list[str] = []

    def vocabulary(self, own: Gguf) -> Vocabulary:
        is_bytes = splitting.is_byte_level(self._content)
        keys = self._byte_keys() if is_bytes else self._piece_keys()
        tokens, kinds = self._tokens(is_bytes)
        keys |= {Key.LIST: tokens, Key.TOKEN_TYPE: kinds}
        return Vocabulary(keys | self._special_keys(tokens) | self._stripping_keys(own), self._warnings)

    def _byte_keys(self) -> dict[str, Any]:
        name, self._warnings = splitting.splitter(self._content)
        if not self._merges or any(merge.count(" ") != 1 for merge in self._merges):
            raise splitting.unknown("merges", [merge for merge in self._merges if merge.count(" ") != 1])
        return {Key.MODEL: BYTES, Key.PRE: name, Key.MERGES: self._merges}

    def _piece_keys(self) -> dict[str, Any]:
        """llama.cpp joins the neighbours that give the best score, so a piece scores minus its first merge's rank."""
        adds_space = splitting.adds_space(self._content)
        if not (self._content["model"].get("byte_fallback") and self._pieces.keys() >= BYTE_TOKENS):
            raise splitting.unknown("model", {"byte_fallback": False})
        scores = [-float(len(self._merges))] * self._rows
        for rank in reversed(range(len(self._merges))):
            if (at := self._pieces[self._merges[rank].replace(" ", "", 1)]) < self._rows:
                scores[at] = -float(rank)
        return {Key.MODEL: PIECES, Key.PRE: "default", Key.SCORES: scores, Key.ADD_PREFIX: adds_space}

    def _tokens(self, is_bytes: bool) -> tuple[list[str], list[int]]:
        if any(not 0 <= at < self._rows and at not in self._added for at in self._pieces.values()):
            raise BadInputError(f"{FAST} has {len(self._pieces)} tokens, but the model only {self._rows}. {REMEDY}")
        if beyond := [token["content"] for at, token in self._added.items() if not 0 <= at < self._rows]:
            self._warnings.append(f"The model has no rows for the added tokens {some(beyond)}, which are left out.")
        found = {
            at: (text, TokenType.BYTE if not is_bytes and text in BYTE_TOKENS else TokenType.NORMAL)
            for text, at in self._pieces.items()
        }
        for at, token in self._added.items():
            text = token["content"]
            if token.get("special"):
                found[at] = text, TokenType.CONTROL
            elif is_bytes or not ((SPACE in text or text in BYTE_TOKENS) and text in self._pieces):  # else it is merged
                found[at] = text if is_bytes else text.replace(SPACE, " "), TokenType.USER_DEFINED
        for role, at in self._special.items():
            found[at] = found[at][0], TokenType.UNKNOWN if role == "unk" and not is_bytes else TokenType.CONTROL
        listed = [found.get(at) or (f"[PAD{at}]", TokenType.UNUSED) for at in range(self._rows)]
        tokens = [text for text, _ in listed]
        if len(set(tokens)) < len(tokens):
            raise BadInputError(f"{FAST} has two ids for {Counter(tokens).most_common(1)[0][0]!r}. {REMEDY}")
        return tokens, [kind.value for _, kind in listed]

    def _special_keys(self, tokens: list[str]) -> dict[str, Any]:
        before, after = self._around()
        stated = {role: self._stated_ids(role) for role in ("bos", "eos")}
        ids = {role: own[0] for role, own in stated.items() if own} | self._special
        ids |= {role: own[0] for role, own in (("bos", before), ("eos", after)) if own}
        stops = dict.fromkeys([*stated["eos"], self._special.get("eos")])
        others = [at for at in stops if at is not None and at != ids["eos"] and not KNOWN_STOP.fullmatch(tokens[at])]
        if others[2:]:
            self._warnings.append(f"llama.cpp has room for three stop tokens, so not for the ids {some(others[2:])}.")
        keys = {ROLES[role]: at for role, at in ids.items()} | dict(zip((Key.EOM_ID, Key.EOT_ID), others, strict=False))
        return keys | {Key.ADD_BOS: bool(before), Key.ADD_EOS: bool(after)}

    def _stated_ids(self, role: str) -> list[int]:
        stated = self._generation.get(f"{role}_token_id", self._config.get(f"{role}_token_id"))
        return [
            at for at in (stated if isinstance(stated, list) else [stated]) if type(at) is int and 0 <= at < self._rows
        ]

    def _around(self) -> tuple[list[int], list[int]]:
        """The ids that are put before a text, and after it."""
        sides: tuple[list[int], list[int]] = ([], [])
        for step in splitting.steps(stated := self._content.get("post_processor")):
            if step["type"] not in ("TemplateProcessing", "ByteLevel"):
                raise splitting.unknown("post_processor", stated)
            side = sides[0]
            for item in step.get("single", ()):
                side = sides[1] if "Sequence" in item else side
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"] if "SpecialToken" in item else []
        if any(len(side) > 1 or not all(0 <= at < self._rows for at in side) for side in sides):
            raise splitting.unknown("post_processor", stated)
        return sides

    def _stripping_keys(self, own: Gguf) -> dict[str, Any]:
        left, right = (
            {own["content"] for own in self._added.values() if own.get(side)} for side in ("lstrip", "rstrip")
        )
        has_tokens = all(self._ids.get(text, self._rows) < self._rows for text in (*NEVER_STRIPPING, "</s>"))
        stripped = {token["content"] for token in self._added.values()} - NEVER_STRIPPING
        is_named = own.stripping_name and has_tokens and 2 * len(right & stripped) > len(stripped)
        if differing := left | (right ^ stripped if is_named else right):
            self._warnings.append(f"llama.cpp treats the spaces beside {some(sorted(differing))} otherwise.")
        return {Keys.General.NAME: own.stripping_name} if is_named else {}


def _templates(storage: Storage, files: Mapping[str, File]) -> Iterator[tuple[str, str]]:
    """By name. As in transformers, files of their own replace those in the settings."""
    names = {"chat_template.jinja": "default"}
    names |= {name: Path(name).stem for name in files if name.startswith(f"{TEMPLATES}/") and name.endswith(".jinja")}
    if own := [name for name in names if name in files]:
        for name in own:
            text = json_text.decode(limits.CONFIG.read(storage, files[name].whole))
            yield names[name], re.sub(r"\r\n?", "\n", text)
        return
    settings: Config = hf_tokenizer.read_if_sound(storage, files.get("chat_template.json"))
    stated = hf_tokenizer.read_settings(storage, files).get("chat_template") or settings.get("chat_template") or {}
    if isinstance(stated, list):
        stated = {item["name"]: item["template"] for item in stated}
    yield from (stated if isinstance(stated, dict) else {"default": stated}).items()


def _template_keys(templates: dict[str, str]) -> dict[str, Any]:
    """The package's own method lists them in an order that changes from run to run."""
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): str(text) for name, text in sorted(templates.items())}
    keys: dict[str, Any] = {Key.CHAT_TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {Key.CHAT_TEMPLATE_N.format(name=name): text for name, text in named.items()}
    return keys | ({Key.CHAT_TEMPLATES: [*named]} if named else {})
