"""Compares what two checkpoints' tokenizers, chat templates and generation configs say, however they are stored."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ...containers import json_text, limits
from ...errors import BadInputError, some
from ...families.common.hugging_face import HUGGING_FACE
from ...formats import portable
from ...formats.files.side_files import TOKENIZER, has_tokenizer
from ...formats.tokenizers import hf_tokenizer
from ...formats.tokenizers.hf_tokenizer import FAST, GENERATION, SETTINGS
from ...formats.tokenizers.stop_tokens import END, listed
from ...formats.tokenizers.tokenizer_swap import MODEL_FILE, TEMPLATES
from ...model import Checkpoint, Config
from ...storage import File, Storage
from .alignment import BOOKKEEPING

ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
OTHER_ROLES = ("cls_token", "sep_token", "mask_token")  # Megatron fills these in
SWITCHES = ("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "padding_side", "model_max_length")
RULES = ("merges", "normalizer", "pre_tokenizer", "post_processor", "decoder")
MODEL_RULES = ("type", "scores", "unk_id", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")
MODEL_SWITCHES = ("byte_fallback", "ignore_merges", "fuse_unk", "dropout")
MATCHING = ("lstrip", "rstrip", "single_word", "normalized")
# What generation does where a file is silent. Some releases of transformers write these out.
USUAL: Config = {
    **dict.fromkeys(("do_sample", "early_stopping", "return_dict_in_generate"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores"), False),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "diversity_penalty"), 0),
    "top_k": 50,
    "use_cache": True,
}
SAMPLE = " Hello,  World's END!\n\n\tx_1 = f(1234567.89); e\u0301 \u00e9 \ufb01 \u4f60\u597d \U0001f642 \r\n"


@dataclass(frozen=True)
class Files:
    storage: Storage
    files: Mapping[str, File]
    may_be_rebuilt: bool  # another framework saves the tokenizer as transformers' class for the model has made it

    def content(self, name: str) -> bytes:
        return limits.INDEX.read(self.storage, self.files[name].whole)

    def fields(self, name: str) -> Config:
        return hf_tokenizer.read_if_sound(self.storage, self.files.get(name))


def compare(storage: Storage, *sides: Checkpoint[Any]) -> tuple[dict[str, list[str]], list[str]]:
    """The differences by subject, and notes. Many formats carry no such files, so their absence is only a note."""
    a, b = (Files(storage, _as_in_transformers(side), side.naming is not HUGGING_FACE) for side in sides)
    found: dict[str, list[str]] = {}
    notes: list[str] = []
    if _both_have("a tokenizer", has_tokenizer(a.files), has_tokenizer(b.files), notes):
        found["tokenizer"] = [*_vocabularies(a, b, notes), *_settings(a, b)]
    templates = _templates(a), _templates(b)
    if all(own or SETTINGS in side.files for own, side in zip(templates, (a, b), strict=True)):
        found["chat_template"] = [*_template_differences(*templates)]
    else:
        _both_have("a chat template", bool(templates[0]), bool(templates[1]), notes)
    if _both_have("a generation config", GENERATION in a.files, GENERATION in b.files, notes):
        found["generation_config"] = [*_generation(a, b, notes)]
    return {subject: texts for subject, texts in found.items() if texts}, notes


def _as_in_transformers(checkpoint: Checkpoint[Any]) -> Mapping[str, File]:
    with suppress(BadInputError):
        return portable(checkpoint).side_files
    return checkpoint.side_files


def _both_have(what: str, in_a: bool, in_b: bool, notes: list[str]) -> bool:
    notes += [f"Only {'A' if in_a else 'B'} has {what}."] if in_a != in_b else []
    return in_a and in_b


def _differing(ours: Config, theirs: Config) -> Iterator[str]:
    pairs = {name: (ours.get(name), theirs.get(name)) for name in sorted(ours | theirs)}
    return (f"{name}: {a!r:.80} in A, {b!r:.80} in B" for name, (a, b) in pairs.items() if a != b)


def _vocabularies(a: Files, b: Files, notes: list[str]) -> Iterator[str]:
    shared = [
        name
        for name in sorted(a.files.keys() & b.files.keys())
        if (TOKENIZER.match(name) or MODEL_FILE.fullmatch(name) or name in ("merges.txt", "added_tokens.json"))
        and name != SETTINGS
    ]
    if not shared:
        notes.append("The tokenizers are stored in different kinds of files, so their vocabularies are not compared.")
    elif FAST not in shared and not (a.may_be_rebuilt or b.may_be_rebuilt):
        yield from _added_tokens(a, b)
    for name in [FAST] if FAST in shared else shared:
        if (ours := a.content(name)) == (theirs := b.content(name)):
            continue
        if name == FAST and (tokenizers := _loaded(ours, theirs)):
            yield from _tokens(*tokenizers)
            rules, is_read_alike = _rules(*tokenizers)
            reading = "alike" if is_read_alike else "otherwise"
            found = f"{FAST} differs in its {some(rules, 5)}, and a sample text is read {reading}"
            matters = not is_read_alike or {"merges", "scores"} & {*rules}
            if rules and matters and not (a.may_be_rebuilt or b.may_be_rebuilt):
                yield found
            elif rules:
                notes.append(f"{found}.")
        elif name.endswith(".json") and (fields := a.fields(name)) and fields == b.fields(name):
            continue
        elif not name.endswith(".txt") or ours.splitlines() != theirs.splitlines():
            yield f"{name} differs"


def _added_tokens(*sides: Files) -> Iterator[str]:
    """Without a tokenizer.json they are listed beside the vocabulary, in one of two files."""
    stated: list[Config] = []
    for side in sides:
        by_id = side.fields(SETTINGS).get("added_tokens_decoder")
        pairs = by_id.items() if isinstance(by_id, dict) else ()
        own = {str(_content(token)): at for at, token in pairs} | side.fields("added_tokens.json")
        stated.append({token: str(at) for token, at in own.items()})
    for letter, own, other in (("A", stated[0], sides[1]), ("B", stated[1], sides[0])):
        known = hf_tokenizer.listed_ids(other.storage, other.files) if stated[0] != stated[1] else own
        is_listed = bool(other.files.keys() & {FAST, "vocab.json", "tokenizer.model", "spiece.model"})
        if is_listed and (alone := [token for token, at in own.items() if str(known.get(token)) != at]):
            yield f"only {letter} has {some(f'{token!r:.40} ({own[token]})' for token in alone)}"


def _loaded(*contents: bytes) -> list[Any]:
    from tokenizers import Tokenizer

    with suppress(Exception):  # the library has no class of its own for a bad file
        return [Tokenizer.from_str(json_text.decode(content)) for content in contents]
    return []


def _tokens(*both: Any) -> Iterator[str]:
    ours, theirs = (own.get_vocab() for own in both)
    for letter, own, other in (("A", ours, theirs), ("B", theirs, ours)):
        if alone := sorted(own.keys() - other.keys(), key=own.get):
            yield f"only {letter} has {some(f'{token!r:.40} ({own[token]})' for token in alone)}"
    if moved := sorted((token for token in ours if theirs.get(token, ours[token]) != ours[token]), key=ours.get):
        yield f"other ids for {some(f'{token!r:.40} ({ours[token]} in A, {theirs[token]} in B)' for token in moved)}"
    special = [{token.content: token.special for token in own.get_added_tokens_decoder().values()} for own in both]
    if changed := [token for token, mark in special[0].items() if special[1].get(token, mark) != mark]:
        yield f"special in only one: {some(map(repr, changed))}"


def _rules(*both: Any) -> tuple[list[str], bool]:
    """Those that differ, in the spelling of this release of the library, and whether the sample is read alike."""
    first, second = map(_stored, both)
    names = [name for name in RULES + MODEL_RULES + MODEL_SWITCHES if first.get(name) != second.get(name)]
    ours, theirs = first["added_tokens"], second["added_tokens"]
    matched = [token for token in ours if theirs.get(token, ours[token]) != ours[token]]
    text = SAMPLE + "".join(f"a {token} b{token}c" for token in matched)
    return names + ["added_tokens"] * bool(matched), _reading(both[0], text) == _reading(both[1], text)


def _stored(tokenizer: Any) -> Config:
    stored = json.loads(tokenizer.to_str())
    model = {name: value for name, value in stored["model"].items() if value not in ("", None)}
    added = {token["content"]: [token[name] for name in MATCHING] for token in stored["added_tokens"]}
    scores = {piece: f"{score:.4g}" for piece, score in model["vocab"]} if model["type"] == "Unigram" else None
    return {**stored, **model, "added_tokens": added, "scores": scores}


def _reading(tokenizer: Any, text: str) -> object:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with suppress(Exception):  # a small vocabulary may have no token for some of the text
        return (encoded := tokenizer.encode(text)).tokens, tokenizer.decode(encoded.ids)
    return None


def _settings(a: Files, b: Files) -> Iterator[str]:
    """A switch that only one states is left to its tokenizer's class."""
    if not all(stated := [own.fields("special_tokens_map.json") | own.fields(SETTINGS) for own in (a, b)]):
        return
    names = [*ROLES, *(name for name in OTHER_ROLES + SWITCHES if all(own.get(name) is not None for own in stated))]
    ours, theirs = ({name: _content(own.get(name)) for name in names} for own in stated)
    yield from _differing(ours, theirs)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _templates(side: Files) -> dict[str, list[str]]:
    """The lines of each, by its name. As in transformers, files of their own come before the tokenizer's settings."""
    files = {name.removeprefix(f"{TEMPLATES}/"): name for name in side.files if name.startswith(f"{TEMPLATES}/")}
    files |= {"default": "chat_template.jinja"} if "chat_template.jinja" in side.files else {}
    texts = {own.removesuffix(".jinja"): json_text.decode(side.content(name)) for own, name in files.items()}
    stated = None if texts else (side.fields(SETTINGS) | side.fields("chat_template.json")).get("chat_template")
    if isinstance(stated, list):
        stated = {own.get("name"): own.get("template") for own in stated if isinstance(own, dict)}
    texts |= stated if isinstance(stated, dict) else {"default": stated} if stated else {}
    return {str(name): str(text).replace("\r\n", "\n").removesuffix("\n").split("\n") for name, text in texts.items()}


def _template_differences(ours: dict[str, list[str]], theirs: dict[str, list[str]]) -> Iterator[str]:
    for name in sorted(ours | theirs):
        if name not in ours or name not in theirs:
            yield f"only {'A' if name in ours else 'B'} has the {name} template"
        elif ours[name] != theirs[name]:
            lines = enumerate(zip_longest(ours[name], theirs[name]), 1)
            number, (one, other) = next((number, pair) for number, pair in lines if pair[0] != pair[1])
            column = next((at for at, (x, y) in enumerate(zip_longest(one or "", other or "")) if x != y), 0)
            start = max(0, column - 20)
            a, b = ((line or "")[start : start + 60] for line in (one, other))
            yield f"the {name} template differs from line {number} on: {a!r} in A, {b!r} in B"


def _generation(a: Files, b: Files, notes: list[str]) -> Iterator[str]:
    ours, theirs = (
        {name: value for name, value in own.fields(GENERATION).items() if name not in BOOKKEEPING and name[:1] != "_"}
        for own in (a, b)
    )
    for name, usual in USUAL.items():
        if all(own.get(name) in (None, usual) for own in (ours, theirs)):
            ours[name] = theirs[name] = None
    stops = [{*map(repr, listed(own.get(END)))} for own in (ours, theirs)]
    ends = {
        repr(hf_tokenizer.special_id(own.storage, own.files, "eos_token")) for own in (a, b) if stops[0] != stops[1]
    }
    if stops[0] == stops[1] or (len(ends) == 1 and stops[1] == stops[0] | ends):  # a conversion adds that token
        notes += [f"Only B's generation stops at {end}, the end token of both tokenizers." for end in ends]
        ours[END] = theirs[END] = None
    yield from _differing(ours, theirs)
