"""`ckptflow convert`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..pipeline import direct as direct_run
from ..pipeline.job import Job, Trust, find_cache_dir
from ..pipeline.recipe import Recipe
from .summary import show
from .terminal import ProgressBars


def convert(
    recipe: Annotated[Recipe, Parameter(name="*")],
    *,
    direct: bool = False,
    json: bool = False,
    report: Path | None = None,
    cache_dir: Path | None = None,
    native_python: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Make a checked checkpoint from another one.

    Parameters
    ----------
    direct
        Run the steps in this process, without Prefect.
    json
        Print the result as one JSON object.
    report
        Write the report to this file, as one HTML page.
    cache_dir
        Where downloads are kept. Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    native_python
        The Python of the environment that --validate native runs in. Default: this one.
    trust_remote_code
        Let --validate logits and native run the model's own Python files.
    """
    with ProgressBars() as progress:
        job = Job(recipe, find_cache_dir(cache_dir), progress, trust=Trust.of_machine(trust_remote_code, native_python))
        if direct or recipe.dry_run:
            result = direct_run.run(job)
        else:
            from ..flows import local  # Prefect takes seconds to import

            local.silence_console()
            result = local.run(job)
    show(result, json=json, report=report)
