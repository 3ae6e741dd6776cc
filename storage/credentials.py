"""Tokens, keys and endpoints as people paste them. A refusal names the setting and the character, never the value."""

import re

from .. import pasted
from ..errors import BadInputError

STRAY = re.compile(rf"{pasted.ANY.pattern}|[\t\r\n\ud800-\udfff]|^ | $")
NAMES = {"\n": "a line break", "\r": "a line break", "\t": "a tab", " ": "a space"}


def require_clean(setting: str, value: object, stray: re.Pattern[str] = STRAY) -> None:
    if isinstance(value, str) and (found := stray.search(value)):
        character = NAMES.get(found[0]) or pasted.named(found[0])
        raise BadInputError(f"{setting} has {character}, as pasted text may. Set it again without that.")
