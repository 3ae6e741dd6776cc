"""`ckptflow compat`: an old script's command line, run as the `ckptflow convert` that does the same."""

import os
import shlex
import sys
from typing import Annotated

from cyclopts import App, Parameter

from ...errors import printable
from ..app import run
from . import flags as compat_flags

# The script's own parser reads every word, --help too.
app = App(name="compat", help="Run the command line of an old conversion script.", help_flags=(), version_flags=())


@app.default
def compat(*words: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> int:
    if {"-h", "--help"} & set(words):
        print(compat_flags.help_for(words[0]))
        return 0
    if rank := _rank("RANK"):
        return _idle(rank)
    script, flags = compat_flags.parse(words)
    if "RANK" not in os.environ and (rank := max(flags.local_rank, _rank("LOCAL_RANK"))):
        return _idle(rank)

    from .jobs import convert_arguments

    arguments = convert_arguments(script, flags)
    print(printable(shlex.join(["ckptflow", *arguments])), file=sys.stderr if flags.json else sys.stdout, flush=True)
    return run(arguments)


def _rank(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _idle(rank: int) -> int:
    print(f"Rank {rank} has nothing to do: rank 0 converts the whole checkpoint.", file=sys.stderr)
    return 0
