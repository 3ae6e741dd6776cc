"""`ckptflow convert`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..deployments.launching.launch import launch
from ..pipeline.recipe import Recipe
from ..pipeline.report.presentation import headline, summary
from .options import DEFAULT_MACHINE, Machine
from .report_file import ReportFile
from .terminal import ProgressBars, print_json, print_rows


def convert(
    recipe: Annotated[Recipe, Parameter(name="*")],
    *,
    direct: bool = False,
    submit: bool = False,
    json: bool = False,
    report: Path | None = None,
    machine: Machine = DEFAULT_MACHINE,
) -> None:
    """Make a checked checkpoint from another one.

    Parameters
    ----------
    direct
        Run the steps in this process, without Prefect.
    submit
        Hand the job to the workers, and follow it.
    json
        Print the result as one JSON object.
    report
        Write the report to this file, as one HTML page, however the job ends.
    """
    page = ReportFile(report) if report else None
    with page.of_job(recipe) if page else nullcontext(), ProgressBars() as progress:
        machine.require_local(submit)
        result = launch(machine.job(recipe, progress), direct=direct, submit=submit, quiet=True)
    if page:
        page.succeeded(result)
    if json:
        print_json(result)
    else:
        print_rows(headline(result), summary(result, str(report) if report else None))
