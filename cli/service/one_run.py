"""`ckptflow jobs RUN`."""

import re
from datetime import datetime
from typing import TYPE_CHECKING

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


def rows(run: "WholeRun") -> Rows:
    remedies = dict.fromkeys(REMEDY.findall(run.cause or ""))
    lines = [
        ("Cause", run.cause or ""),
        ("Retry", " ".join(["ckptflow retry", short_id(run), *remedies]) if run.cause else ""),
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
