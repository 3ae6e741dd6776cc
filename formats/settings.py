"""Typed access to the settings that Megatron and NeMo store with a checkpoint."""

from collections.abc import Mapping
from typing import Any

from ..errors import BadInputError

WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}


def typed(fields: Mapping[str, Any], name: str, kind: type, holder: str = "The checkpoint's settings have ") -> Any:
    """The field's value as that type, or None. Numbers are from 0 to 2**63. A refusal starts with `holder`."""
    if (value := fields.get(name)) is None:
        return None
    if kind is bool and value in (0, 1):
        return bool(value)
    if type(value) not in ((int, float) if kind is float else (kind,)) or (
        kind in (int, float) and not 0 <= value < 2**63
    ):
        raise BadInputError(f"{holder}{name} = {value!r:.80}, where {WANTED.get(kind, f'a {kind.__name__}')} belongs.")
    return kind(value)
