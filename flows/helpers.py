"""The flows that a deployed job starts on other workers. Each joins the job's staging, and none publishes."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.task_runners import ThreadPoolTaskRunner

from ..checks import MODEL_LEVELS
from ..errors import BadInputError
from ..pipeline.job import PARALLEL_UNITS, Job, find_cache_dir
from ..pipeline.recipe import Recipe
from ..pipeline.run import validation
from ..pipeline.run.sharing import Ticket
from ..pipeline.run.workload import Workload
from ..tasks import steps
from ..tasks.attempt import PHASES, Attempt, Parent
from ..tasks.client.guarded import guarded_flow
from ..tasks.support import Handle, call
from ..tasks.writing import write_units


@guarded_flow(name="write-share", task_runner=ThreadPoolTaskRunner(max_workers=PARALLEL_UNITS), persist_result=False)
def write_share(recipe: Recipe, ticket: Ticket, parent: Parent, units: list[int]) -> None:
    """Write some of the units of a job with several workers. The job starts this itself."""
    with _joined(recipe, ticket, parent) as (attempt, work):
        wanted = set(units)
        share = [unit for unit in work.value.pending() if unit.number in wanted]
        attempt.begin("write", sum(unit.size for unit in share))
        write_units(attempt.job, work, share)


@guarded_flow(name="check-share", persist_result=False)
def check_share(recipe: Recipe, ticket: Ticket, parent: Parent, units: list[int]) -> None:
    """Check some of the output of a job with several workers. The job starts this itself."""
    with _joined(recipe, ticket, parent) as (attempt, work):
        call(steps.check, attempt.job, work, units)


@guarded_flow(name="gpu-preflight", persist_result=False)
def gpu_preflight(recipe: Recipe, ticket: Ticket, parent: Parent) -> None:
    """Show that a GPU worker reaches a job's files and can validate them. The job starts this itself."""
    with _joined(recipe, ticket, parent) as (attempt, work):
        validation.admit(attempt.job, work.value.blueprint)


@guarded_flow(name="gpu-validate", persist_result=False)
def gpu_validate(recipe: Recipe, ticket: Ticket, parent: Parent) -> None:
    """Run the source and the output of a job, and compare them. The job starts this itself."""
    with _joined(recipe, ticket, parent) as (attempt, work):
        attempt.expect(*(phase for phase in PHASES[recipe.validate] if phase in MODEL_LEVELS))
        evidence = call(steps.run_models, attempt.job, work).value
        attempt.keep(evidence)
        for check in evidence.checks:
            attempt.say(f"{check.name}: {check.detail}")


@contextmanager
def _joined(recipe: Recipe, ticket: Ticket, parent: Parent) -> Iterator[tuple[Attempt, Handle[Workload]]]:
    job = Job(recipe, find_cache_dir())
    with Attempt(job, parent) as attempt, job:
        try:
            work = call(steps.join, job, ticket)
        except BadInputError as error:
            raise BadInputError(
                f"{error} Every worker of a job must reach its source and its staging: "
                "put them on S3, or in a folder that all have at the same path (see --staging)."
            ) from None
        yield attempt, work
