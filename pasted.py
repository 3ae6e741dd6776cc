"""Characters that come with text pasted from a web page or a chat: they cannot be seen, or look like plain ones."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from .errors import BadInputError

SPACES = r"\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u2800\u3000\u3164"
NO_WIDTH = r"\xad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff"
CONTROLS = r"\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f"
QUOTES = r"\u2018\u2019\u201c\u201d\u201e"
UNSEEN = rf"[{SPACES}{NO_WIDTH}{CONTROLS}]"
ANY = re.compile(rf"{UNSEEN}|[{QUOTES}]")
# Within words and in other scripts these may be meant. At an end, or where a separator belongs, they are not.
STRAY = re.compile(
    rf"^{UNSEEN}{{1,200}}[ -~]|(?<=[ -~]){UNSEEN}{{1,200}}(\Z|[-#])|(?<=[-:,])[{SPACES}]"
    rf"|(?<=[ -~])[{NO_WIDTH}]{{1,200}}[ -~]|^[{QUOTES}][ -~]*[{QUOTES}]\Z"
)
WORD = re.compile(r"[\w./+-]+", re.ASCII)
COMMENT = re.compile(r"(^|[ \t])#.*", re.MULTILINE)


def named(character: str) -> str:
    """Such as `a no-break space (U+00A0)`."""
    name = unicodedata.name(character, "control character").lower()
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name} (U+{ord(character):04X})"


def stray(value: str) -> str | None:
    """The pasted character in a key, an option or a location."""
    found = (place := STRAY.search(value)) and ANY.search(place[0])
    return found[0] if found else None


def stray_in_word(value: str) -> str | None:
    """For quoted text, which may be prose or a token: only if all the rest of it is one plain word."""
    return stray(value) if not value.isascii() and WORD.fullmatch(re.sub(UNSEEN, "", value)) else None


def hint(location: str) -> str:
    """A sentence for a location that is not found."""
    found = ANY.search(location)
    return f" It has {named(found[0])}, as pasted text may." if found else ""


def refusal(where: object, line: int, character: str) -> BadInputError:
    return BadInputError(
        f"{where}, line {line}, has {named(character)}, as pasted text may. Remove it, or type the line again."
    )


def require_none_in_yaml(text: str, root: Any, where: object) -> None:
    """YAML takes such a character for a letter. `root` is the document's node."""
    for node in _scalars(root):
        if character := (stray_in_word if node.style else stray)(node.value):
            at = text.find(character, node.start_mark.index, node.end_mark.index)
            if at >= 0:  # else it is spelt as an escape, on purpose
                raise refusal(where, text.count("\n", 0, at) + 1, character)


def blame_in_yaml(text: str, last_line: int | None, where: object) -> None:
    """For YAML that does not parse. The parser stumbles only some way after the character."""
    for number, line in enumerate(text.split("\n")[:last_line], 1):
        content = COMMENT.sub("", line).rstrip("\r")
        found = re.search(f"[{CONTROLS}]", line) or re.fullmatch(f" *({UNSEEN})+", content)
        if character := found[0][-1] if found else stray(content) or stray(content.partition(": ")[2]):
            raise refusal(where, number, character)


def _scalars(node: Any) -> Iterator[Any]:
    if getattr(node, "id", None) == "scalar":
        yield node
    elif node is not None:
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                yield from _scalars(child)
