"""The convert flow."""

from contextvars import ContextVar
from typing import Any

from prefect import Task, flow, get_run_logger
from prefect.futures import PrefectFuture, as_completed, wait
from prefect.task_runners import ThreadPoolTaskRunner

from ..pipeline.job import PARALLEL_UNITS, Job, find_cache_dir
from ..pipeline.recipe import Recipe
from ..pipeline.result import Result, preview
from ..pipeline.workload import Workload
from ..tasks import steps
from ..tasks.support import Handle

# Settings of the machine, and the terminal, reach the flow here: its only parameter is the recipe.
local_job: ContextVar[Job | None] = ContextVar("local_job", default=None)


@flow(name="convert", task_runner=ThreadPoolTaskRunner(max_workers=PARALLEL_UNITS), persist_result=False)
def convert(recipe: Recipe) -> Result:
    """Download, truncate, convert, reshard, validate and upload a model checkpoint."""
    job = local_job.get() or Job(recipe, find_cache_dir())
    with job:
        draft = _call(steps.download, job)
        for step in (steps.truncate, steps.convert):
            draft = _call(step, job, draft)
        work = _call(steps.reshard, job, draft)
        if recipe.dry_run:
            return preview(job, work.value)
        report = _call(steps.validate, job, work, wait_for=_write_units(job, work))
        result: Result = _call(steps.upload, job, work, report).value
    for warning in result.report.warnings:
        get_run_logger().warning(warning)
    get_run_logger().info("Load it in %s", result.how_to_load)
    return result


def _call(task: Task[..., Any], *args: Any, **options: Any) -> Any:
    """A task that returns a state hands a plain caller that state, and not its result."""
    return task(*args, return_state=True, **options).result()


def _write_units(job: Job, work: Handle[Workload]) -> list[PrefectFuture[Any]]:
    futures: list[PrefectFuture[Any]] = []
    try:
        with job.stopping_on_error():
            for wave in work.value.waves():
                earlier = list(futures)
                for unit in wave:
                    futures.append(steps.write.submit(job, work, unit.number, wait_for=earlier, return_state=False))
                for future in as_completed(futures):
                    future.result()
    finally:
        wait(futures)  # no thread may still be writing when the job gives up its lock
    return futures
