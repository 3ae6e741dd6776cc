"""Parses the command line, and turns each failure into a few lines and an exit status."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from ..errors import BadInputError, CkptflowError, StoppedError, TransientError
from . import examine, service
from .cache import cache
from .convert import convert
from .terminal import printable

app = App(
    name="ckptflow",
    help="Convert, truncate and reshard model checkpoints.",
    version=lambda: version("ckptflow"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
app.command(convert)
examine.register(app)
service.register(app)
app.command(cache)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    try:
        status = run(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    failure: CkptflowError
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        status = command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        failure = BadInputError(_usage_message(error))
    except TransientError as error:
        failure = TransientError(f"{error} Gave up for now; the same command continues from the finished work.")
    except CkptflowError as error:
        failure = error
    except KeyboardInterrupt:
        failure = StoppedError("Interrupted. The same command continues from the finished work.")
    else:
        return status if isinstance(status, int) else 0
    print(f"Error: {printable(str(failure))}", file=sys.stderr)
    if "--json" in arguments:
        print(json.dumps({"error": str(failure), "exit_code": failure.exit_code}))
    return failure.exit_code


def _usage_message(error: CycloptsError) -> str:
    cause = error.__cause__ or error.__context__
    if not isinstance(cause, ValidationError):
        return f"{error} See --help."
    return " ".join(
        f"--{str(fault['loc'][0]).replace('_', '-')} {fault['input']}: {fault['msg'].removeprefix('Value error, ')}."
        for fault in cause.errors()
    )
