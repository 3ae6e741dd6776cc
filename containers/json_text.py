"""JSON as users' editors save it, read strictly where a guess could change the result."""

import json
from typing import Any

from ..errors import BadInputError
from ..storage import File, Storage
from . import signatures


def parse_object(content: bytes, where: str, *, unique_keys: bool = False) -> dict[str, Any]:
    """Accepts UTF-8, -16 and -32, with or without a byte order mark. A key may repeat only with the same value."""

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built: dict[str, Any] = {}
        for key, value in pairs:
            if key in built and (unique_keys or built[key] != value):
                raise BadInputError(f"{where} gives {key!r} twice. Remove one of them.")
            built[key] = value
        return built

    try:
        parsed = json.loads(content, object_pairs_hook=build)
    except (ValueError, RecursionError) as error:
        cause = f"it is {kind}" if (kind := signatures.recognise(content)) else error
        raise BadInputError(f"{where} is not valid JSON: {cause}.") from None
    if not isinstance(parsed, dict):
        raise BadInputError(f"{where} must hold a JSON object, not {type(parsed).__name__}.")
    return parsed


def read(storage: Storage, file: File) -> dict[str, Any]:
    return parse_object(storage.read(file), file.location)


def decode(content: bytes) -> str:
    """Short plain text, in whichever of JSON's encodings it was saved."""
    return content.decode(json.detect_encoding(content), errors="replace")


def render(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
