"""How a job's result is shown."""

import os
from pathlib import Path

from ..errors import BadInputError
from ..pipeline.report.presentation import headline, summary
from ..pipeline.report.report_pages import as_html
from ..pipeline.run.result import Result
from ..storage.local.disk import disk_errors
from .terminal import print_json, print_rows


def check_report_path(report: Path | None) -> None:
    """Before the job, which may take hours."""
    if report is None:
        return
    path = Path(os.path.expanduser(report)).absolute()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise BadInputError(f"--report {report}: give the name of a file that ends in .html.")
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise BadInputError(f"--report {report}: cannot write to {nearest}.")


def show(result: Result, *, json: bool, report: Path | None = None) -> None:
    if report:
        path = Path(os.path.expanduser(report))
        with disk_errors("write the report of the finished job to", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(as_html(result), encoding="utf-8")
    if json:
        print_json(result)
    else:
        print_rows(headline(result), summary(result) + ([("Report", str(report))] if report else []))
