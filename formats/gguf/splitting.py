"""Which of llama.cpp's built-in ways to split a text a `tokenizer.json` describes."""

import json
from collections.abc import Iterator
from typing import Any

from ...errors import BadInputError
from ...families.common.llama_cpp import BYTE_LEVEL, DIGIT, SPLITTERS
from ...model import Config

SPACE = "\u2581"
# With this, Metaspace adds its space even where the text starts with one, as llama.cpp does.
KEEPING_FIRST_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}
REMEDY = "Give another with --tokenizer, or write a file that takes ids with --exclude 'tokenizer*'."


def unknown(what: str, value: Any) -> BadInputError:
    shown = json.dumps(value, ensure_ascii=False)
    return BadInputError(f"llama.cpp has nothing like the {what} of this tokenizer.json: {shown:.300}. {REMEDY}")


def steps(step: Config | None) -> Iterator[Config]:
    """Of a normalizer, a pre-tokenizer or a post-processor."""
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or ():
            yield from steps(inner)
    elif step:
        yield step


def is_byte_level(content: Config) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(content.get("pre_tokenizer")))


def splitter(content: Config) -> tuple[str, list[str]]:
    """For a byte-level vocabulary: the name of its rule, and warnings of the differences that remain."""
    normalizers = [step["type"] for step in steps(content.get("normalizer"))]
    if set(normalizers) - {"NFC"}:
        raise unknown("normalizer", content["normalizer"])
    *before, last = steps(content["pre_tokenizer"])
    patterns = (*map(_pattern, before), *[BYTE_LEVEL] * last.get("use_regex", True))
    is_plain = last["type"] == "ByteLevel" and not last.get("add_prefix_space", True)
    if not (is_plain and (names := [name for name, (own, _) in SPLITTERS.items() if own == patterns])):
        raise unknown("pre-tokenizer (pre_tokenizer)", content["pre_tokenizer"])
    whole_words = bool(content["model"].get("ignore_merges"))
    name = max(names, key=lambda name: SPLITTERS[name][1] == whole_words)
    differences = {
        "llama.cpp does not apply the tokenizer's NFC, so give it text in that form.": normalizers,
        f"llama.cpp's {name} does not follow the tokenizer's ignore_merges. That matters only for a token that its "
        "merges do not lead to.": SPLITTERS[name][1] != whole_words,
    }
    return name, [warning for warning, holds in differences.items() if holds]


def _pattern(step: Config) -> str | None:
    if step["type"] == "Digits":
        return DIGIT if step.get("individual_digits") else None
    keeps_matches = (step.get("behavior"), step.get("invert", False)) in (("Isolated", False), ("Removed", True))
    if step["type"] != "Split" or not keeps_matches:
        return None
    pattern = str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
    # Only a pattern that matches every character loses nothing when the rest is removed.
    return pattern if not step.get("invert") or pattern.endswith(r"|\s+") else None


def adds_space(content: Config) -> bool:
    """For a vocabulary of pieces, whether a space is put before the text. Refuses any other treatment of it."""
    is_added = is_replaced = False
    for step in steps(content.get("normalizer")):
        if (step["type"], step.get("prepend")) == ("Prepend", SPACE):
            is_added = True
        elif (step["type"], step.get("pattern"), step.get("content")) == ("Replace", {"String": " "}, SPACE):
            is_replaced = True
        elif step != KEEPING_FIRST_SPACE:
            raise unknown("normalizer", content["normalizer"])
    for step in steps(content.get("pre_tokenizer")):
        if (step["type"], step.get("replacement")) == ("Metaspace", SPACE) and not _splits_pieces(step, content):
            is_added |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            is_replaced = True
        elif not (is_replaced and (step["type"], step.get("pattern")) == ("Split", {"String": " "})):  # none is left
            raise unknown("pre-tokenizer (pre_tokenizer)", content["pre_tokenizer"])
    if not is_replaced:
        raise unknown("pre-tokenizer (pre_tokenizer)", content.get("pre_tokenizer"))
    return is_added


def _splits_pieces(step: Config, content: Config) -> bool:
    return step.get("split", True) and any(SPACE in piece[1:] for piece in content["model"]["vocab"])
