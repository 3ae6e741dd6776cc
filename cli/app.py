"""Parses the command line, and turns each failure into a few lines and an exit status."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from .. import pasted, process
from ..errors import BadInputError, CkptflowError, LeftRunning, StoppedError, TransientError
from . import usage
from .help_pages import Grouped, examples

# A command's module is imported only when it runs, so its line in --help has to stand here.
COMMANDS = {
    "cache": ("cache:cache", "Show or prune the download cache."),
    "compat": ("compat:app", "Run the command line of an old conversion script."),
    "convert": ("convert:convert", "Make a checked checkpoint from another one."),
    "deploy": (
        "service.serve:deploy",
        "Register the work pools and deployments on the Prefect server that PREFECT_API_URL names.",
    ),
    "diff": (
        "diff_command:diff",
        "Compare two checkpoints of any formats and layouts, and exit with 1 if they differ.",
    ),
    "inspect": ("inspect_command:inspect", "Describe a checkpoint, reading only its headers."),
    "jobs": ("service.jobs:jobs", "List runs, newest first, or show one with its cause, report and log."),
    "retry": (
        "service.jobs:retry",
        "Continue runs from their finished units: deployed ones on the workers, and the others here.",
    ),
    "run": ("service.run:run", "Run the jobs of a YAML file, and end with a table of outcomes."),
    "up": ("service.serve:up", "Start a Prefect server, a CPU worker and a GPU worker on this machine, until Ctrl-C."),
    "watch": ("service.watch:app", "Convert new releases on a schedule."),
    "worker": ("service.serve:worker", "Join this machine to a work pool, until Ctrl-C."),
}


def _version() -> str:
    from importlib.metadata import version

    return version("ckptflow")


def _make_app() -> App:
    root = App(
        name="ckptflow",
        help="Convert, truncate and reshard model checkpoints.",
        version=_version,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        help_formatter=Grouped(),
    )
    for name, (path, line) in COMMANDS.items():
        root.command(f"{__package__}.{path}", name=name, help=line)
    return root


app = _make_app()


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    process.tune()
    try:
        status = run(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    failure: CkptflowError
    if "compat" in arguments[1:2] and arguments[0].startswith(("--local-rank=", "--local_rank=")):
        arguments = [*arguments[1:], arguments[0]]  # torch.distributed.launch puts it before all others
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        if command.__name__ == App.help_print.__name__:
            print(examples(arguments))
        status = command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        failure = BadInputError(usage.refusal(error) + pasted.hint(" ".join(arguments)))
        _note_in_report(arguments, failure)
    except TransientError as error:
        failure = TransientError(f"{error} Gave up for now; the same command continues from the finished work.")
    except CkptflowError as error:
        failure = type(error)(f"{error}{hint}") if (hint := _elsewhere(arguments, str(error))) else error
    except LeftRunning as interrupt:
        failure = StoppedError(f"Interrupted. {interrupt}")
    except KeyboardInterrupt:
        failure = StoppedError("Interrupted. The same command continues from the finished work.")
    else:
        return status if isinstance(status, int) else 0
    print(f"Error: {failure}", file=sys.stderr)
    if "--json" in arguments:
        print(json.dumps({"error": str(failure), "exit_code": failure.exit_code}))
    return failure.exit_code


def _elsewhere(arguments: Sequence[str], message: str) -> str:
    if "--" not in message or arguments[0] not in ("inspect", "diff"):
        return ""
    own, of_convert = (
        {flag for argument in app[name].assemble_argument_collection() for flag in argument.names}
        for name in (arguments[0], "convert")
    )
    return usage.elsewhere(message, own, of_convert)


def _note_in_report(arguments: Sequence[str], refusal: CkptflowError) -> None:
    """The command line could not be parsed, and the page of an earlier job would pass for this one's."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--report=") else [word])]
    if words[:1] == ["convert"] and "--report" in words[:-1]:
        from .report_file import ReportFile

        with suppress(BadInputError):
            ReportFile(Path(words[words.index("--report") + 1])).refused(str(refusal))
