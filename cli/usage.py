"""What is wrong with a command line, and where an option belongs that a message names."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from cyclopts import CycloptsError

if TYPE_CHECKING:
    from pydantic import ValidationError

GUESS = re.compile(r"--(?P<typed>\S+)\. Did you mean --(?P<guess>\S+)\?")
FLAG = re.compile(r"(?<![^\s(])--[a-z][a-z-]*(?![\w/-])")


def refusal(error: CycloptsError) -> str:
    from pydantic import ValidationError

    cause = error.__cause__ or error.__context__
    return explained(cause) if isinstance(cause, ValidationError) else f"{GUESS.sub(_if_close, str(error))} See --help."


def _if_close(found: re.Match[str]) -> str:
    """The parser also guesses far afield, such as --public for --submit."""
    is_close = SequenceMatcher(None, found["typed"], found["guess"]).ratio() >= 0.7
    return found[0] if is_close else f"--{found['typed']}."


def explained(error: "ValidationError") -> str:
    causes = []
    for fault in error.errors():
        flag, given = str(fault["loc"][0]).replace("_", "-"), fault["input"]
        typed = " ".join(map(str, given)) if isinstance(given, list | tuple) else given
        causes.append(f"--{flag} {typed}: {fault['msg'].removeprefix('Value error, ')}.")
    return " ".join(causes)


def elsewhere(message: str, own: Collection[str], of_convert: Collection[str]) -> str:
    """The readers of checkpoints advise as for a job, whichever command has asked them."""
    named = [flag for flag in dict.fromkeys(FLAG.findall(message)) if flag in of_convert and flag not in own]
    return f" Only ckptflow convert has {' and '.join(named)}." if named else ""
