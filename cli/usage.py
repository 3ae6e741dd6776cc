"""What is wrong with a command line, and where an option belongs that a message names."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from cyclopts import CycloptsError

if TYPE_CHECKING:
    from pydantic import ValidationError

FLAG = re.compile(r"(?<![^\s(])--[a-z][a-z-]*(?![\w/-])")


def refusal(error: CycloptsError) -> str:
    from pydantic import ValidationError

    cause = error.__cause__ or error.__context__
    return explained(cause) if isinstance(cause, ValidationError) else f"{error} See --help."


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
