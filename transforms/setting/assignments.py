"""FIELD=VALUE, as people type it. A value is JSON, or else plain text."""

import json
import re
from collections.abc import Iterable
from typing import Any

ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*(?:\.\w+)*)\s*=\s*(\S.*?)\s*", re.ASCII | re.DOTALL)
AS_IN_PYTHON = {"True": "true", "False": "false", "None": "null"}
NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def parsed(assignments: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for text in assignments:
        if not (match := ASSIGNMENT.fullmatch(text)):
            raise ValueError("give FIELD=VALUE, such as eos_token_id=2")
        if values.setdefault(match[1], value := _value(match[2])) != value:
            raise ValueError(f"{match[1]} is given two values")
    return values


def spelled(name: str, value: Any) -> str:
    """In the one spelling, since recipes are compared."""
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value) and _value(value) == value:
        return f"{name}={value}"
    try:
        return f"{name}={json.dumps(value, separators=(',', ':'), sort_keys=True, allow_nan=False)}"
    except (TypeError, ValueError):
        raise ValueError(f"the value of {name} is nothing that a config.json can hold") from None


def _value(text: str) -> Any:
    if NUMBER.fullmatch(text):
        return float(text) if re.search("[.eE]", text) else int(text)
    try:
        return json.loads(AS_IN_PYTHON.get(text, text))
    except (json.JSONDecodeError, RecursionError):
        if text.startswith(("[", "{", '"')):
            raise ValueError("a list or an object must be JSON, which in a shell needs single quotes") from None
        return text
