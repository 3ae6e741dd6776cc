"""`ckptflow convert`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..deployments.launching.launch import launch
from ..pipeline.recipe import Recipe
from .options import DEFAULT_MACHINE, Machine
from .summary import check_report_path, show
from .terminal import ProgressBars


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
        Write the report to this file, as one HTML page.
    """
    machine.require_local(submit)
    check_report_path(report)
    with ProgressBars() as progress:
        result = launch(machine.job(recipe, progress), direct=direct, submit=submit, quiet=True)
    show(result, json=json, report=report)
