"""The one place that chooses how a job runs. It imports Prefect, which takes seconds, only when that is the choice."""

from ...errors import BadInputError
from ...pipeline.job import Job, require_one_worker
from ...pipeline.recipe.locations import FIELDS, require_no_password
from ...pipeline.run import direct as direct_run
from ...pipeline.run.result import Result


def launch(job: Job, *, direct: bool = False, submit: bool = False, quiet: bool = False) -> Result:
    """Run a job in this process or, with `submit`, on the workers. `quiet` keeps Prefect's log off the terminal."""
    require_one_way(direct, submit)
    if not submit:
        require_one_worker(job.recipe)
        if direct or job.recipe.dry_run:
            return direct_run.run(job)
    require_no_password(getattr(job.recipe, name) for name in FIELDS)
    from ...tasks.client import connection

    if quiet:
        connection.silence_console()
    if submit:
        from ...tasks.client import remote

        with connection.connect() as client:
            return remote.follow(client, remote.submit(client, job.recipe, **remote.as_child(client)), job.progress)
    from . import local

    return local.run(job)


def require_one_way(direct: bool, submit: bool) -> None:
    if direct and submit:
        raise BadInputError("--direct runs without Prefect, and --submit on its workers. Choose one.")
