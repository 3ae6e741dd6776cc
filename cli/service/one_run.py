"""`ckptflow jobs RUN`."""

import re
from datetime import datetime
from typing import TYPE_CHECKING

from ...pipeline.recipe import Recipe
from ...pipeline.recipe.form_words import places_in
from ...pipeline.recipe.templates import LISTS
from ...pipeline.report.presentation import Rows, headline, summary
from ...pipeline.report.report_pages import as_html, unfinished_as_html
from ..recipe_options import as_flags

if TYPE_CHECKING:
    from ...deployments.launching.history import ListedRun, WholeRun

REMEDY = re.compile(r"--overwrite(?= to|\.)|--allow [a-z]+(?:-[a-z]+)+")


def short_id(run: "ListedRun") -> str:
    return str(run.id)[:8]


def moment(when: datetime | None) -> str:
    return f"{when.astimezone():%Y-%m-%d %H:%M}" if when else ""


def progress(run: "ListedRun") -> str:
    return "" if run.progress is None else f"{run.phase or ''} {int(run.progress)}%".strip()


def _retry_command(run: "WholeRun", cause: str) -> str:
    """Where the cause leaves a choice, a comment names the options that it concerns."""
    command = f"ckptflow retry {short_id(run)}"
    if remedies := dict.fromkeys(REMEDY.findall(cause)):
        return " ".join([command, *remedies])
    named = [name for name in re.findall(r"--([a-z-]+)", cause) if name.replace("-", "_") in Recipe.model_fields]
    named = named or places_in(cause, {"source": run.source, "destination": run.destination})
    replaced = {name: f"--unset {name} --{name}" for name in LISTS if run.recipe.get(name)}  # or it would lengthen them
    options = " or ".join(replaced.get(name, f"--{name}") for name in dict.fromkeys(named))
    return f"{command}  # to change the job, add {options}" if options else command


def rows(run: "WholeRun") -> Rows:
    lines = [
        ("Cause", run.cause or ""),
        ("Retry", _retry_command(run, run.cause) if run.cause else ""),
        ("Outcome", headline(run.result) if run.result else ""),
        *(summary(run.result) if run.result else [("Warning", text) for text in run.warnings]),
        ("Progress", "" if run.result else progress(run)),
        ("Job", f"{run.source} to {run.destination} {as_flags(run.recipe)}".strip()),
        ("Watch", run.watch or ""),
        ("Run", f"{run.id}, created {moment(run.created)}"),
        ("Worker", f"{run.worker}, attempt {run.attempts}" if run.worker else ""),
    ]
    for entry in run.log:
        start = f"{entry.time.astimezone():%H:%M:%S} {entry.level:7}"
        lines += [("Log", f"{start} {line}") for line in entry.message.splitlines()]
    return [(label, text) for label, text in lines if text]


def page(run: "WholeRun") -> str:
    if run.result:
        return as_html(run.result, run.changed)
    job = [("Source", run.source), ("Destination", run.destination)]
    return unfinished_as_html(
        f"The run {run.name} is {run.state}.", run.cause or "", job, run.changed or datetime.now()
    )
