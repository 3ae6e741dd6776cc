"""JSON as users' editors save it, read strictly where a guess could change the result."""

import json
import re
from typing import Any

from .. import pasted
from ..errors import BadInputError
from ..storage import File, Storage
from . import limits, signatures

STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"')


def parse_object(content: bytes, where: str) -> dict[str, Any]:
    """Accepts UTF-8, -16 and -32, with or without a byte order mark. A key may repeat only with the same value."""

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built: dict[str, Any] = {}
        for key, value in pairs:
            if key in built and built[key] != value:
                raise BadInputError(f"{where} gives {key!r} twice. Remove one of them.")
            built[key] = value
        return built

    limits.INDEX.require(len(content), where)
    limits.require_few_json_values(content, where)
    if (start := content.find(b'"weight_map"')) >= 0:  # an index of shards
        limits.require_few_tensors(content, start, where)
    try:
        parsed = json.loads(content, object_pairs_hook=build)
    except RecursionError:
        raise limits.NESTING.exceeded(where) from None
    except ValueError as error:
        _blame_pasted(error, where)
        raise BadInputError(f"{where} is not valid JSON: {_cause(error, content)}.") from None
    if not isinstance(parsed, dict):
        raise BadInputError(f"{where} must hold a JSON object, not {type(parsed).__name__}.")
    limits.require_bounded([parsed], len(content), where)
    return parsed


def parse_config(content: bytes, where: str) -> dict[str, Any]:
    limits.CONFIG.require(len(content), where)
    config = parse_object(content, where)
    limits.require_counts(config, where)
    require_none_pasted(content, where)
    return config


def require_none_pasted(content: bytes, where: str) -> None:
    """In settings, where a key with a character that cannot be seen would be another key, and be ignored."""
    if (text := decode(content)).isascii():
        return
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        _blame_pasted(error, where)
        return
    for string in STRING.finditer(text):
        if character := pasted.stray_in_word(string[1]):
            raise pasted.refusal(where, text.count("\n", 0, string.start()) + 1, character)


def read(storage: Storage, file: File) -> dict[str, Any]:
    return parse_object(limits.INDEX.read(storage, file.whole), file.location)


def read_config(storage: Storage, file: File) -> dict[str, Any]:
    return parse_config(limits.CONFIG.read(storage, file.whole), file.location)


def decode(content: bytes) -> str:
    """Short plain text, in whichever of JSON's encodings it was saved."""
    return content.decode(json.detect_encoding(content), errors="replace")


def render(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _blame_pasted(error: Exception, where: str) -> None:
    if not isinstance(error, json.JSONDecodeError):
        return
    character = error.doc[error.pos : error.pos + 1]
    if not character.isascii() and pasted.ANY.match(character):
        raise pasted.refusal(where, error.lineno, character) from None


def _cause(error: ValueError, content: bytes) -> str:
    if not content.strip():
        return "it is empty. Download or copy it again"
    if kind := signatures.recognise(content):
        return f"it is {kind}"
    if isinstance(error, UnicodeDecodeError):
        line = content.count(b"\n", 0, error.start) + 1
        return f"line {line} is not in {error.encoding.upper()}. Save the file as UTF-8"
    return str(error)
