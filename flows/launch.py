"""The one place that chooses how a job runs. It imports Prefect, which takes seconds, only when that is the choice."""

from ..errors import BadInputError
from ..pipeline import direct as direct_run
from ..pipeline.job import Job
from ..pipeline.result import Result


def launch(job: Job, *, direct: bool = False, quiet: bool = False) -> Result:
    """Run a job in this process. `quiet` keeps Prefect's log off the terminal."""
    if job.recipe.workers > 1 and not job.recipe.dry_run:
        raise BadInputError(f"--workers {job.recipe.workers} needs a deployed job. Pass --submit, or leave it out.")
    if direct or job.recipe.dry_run:
        return direct_run.run(job)
    from . import local

    if quiet:
        local.silence_console()
    return local.run(job)
