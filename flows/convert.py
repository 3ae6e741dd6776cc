"""The convert flow."""

import math
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from prefect.client.schemas.objects import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner
from pydantic import ValidationError

from ..checks import MODEL_LEVELS
from ..errors import BadInputError, printable
from ..pipeline.job import PARALLEL_UNITS, Job, find_cache_dir, require_one_worker
from ..pipeline.recipe import Recipe
from ..pipeline.recipe.locations import require_absolute, run_name
from ..pipeline.report.presentation import headline
from ..pipeline.run import validation
from ..pipeline.run.result import Result, preview
from ..pipeline.run.workload import Workload
from ..tasks import steps
from ..tasks.attempt import PHASES, Attempt
from ..tasks.child_runs import Crew, dismiss_earlier_helpers
from ..tasks.client.artifacts import for_state, publish_report
from ..tasks.client.events import announce
from ..tasks.client.guarded import guarded_flow
from ..tasks.client.internals import completed_with
from ..tasks.client.names import has_made_up_name
from ..tasks.client.runs import as_label
from ..tasks.gpu import GpuRoute
from ..tasks.shares import check_all
from ..tasks.support import Handle, call, in_users_words
from ..tasks.writing import write_all

LOCK_PATIENCE_SECONDS = 180  # longer than the lease of an attempt that died on another machine


@dataclass
class Caller:
    """The flow's only parameter is the recipe. So the machine's settings and the terminal come to it in `job`.

    `result` is there even if the server then fails to record the run's end.
    """

    job: Job
    result: Result | None = None


caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def _name() -> str:
    """A name that somebody gave the run stays. So does any, if the run is about to refuse its recipe."""
    with suppress(ValidationError, BadInputError):
        if has_made_up_name():
            return run_name(Recipe.model_validate(flow_run.parameters.get("recipe")))
    return str(flow_run.name)


def _announce(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    announce(flow_run, state, cast(Any, state.data).result if state.is_completed() else None)


@guarded_flow(
    name="convert",
    flow_run_name=_name,
    task_runner=ThreadPoolTaskRunner(max_workers=PARALLEL_UNITS),
    persist_result=False,
    on_completion=[_announce],
    on_failure=[_announce],
)
def convert(recipe: Recipe) -> Result:
    """Download, truncate, convert, reshard, validate and upload a model checkpoint."""
    called = caller.get() or Caller(Job(recipe, find_cache_dir()))
    with Attempt(job := called.job) as attempt:
        with job:
            work = _plan(attempt)
            result = preview(job, work.value) if recipe.dry_run else _make(attempt, work)
        called.result = result
        attempt.notes.warnings = as_label(result.report.warnings)
        attempt.keep(result)
        publish_report(result)
    return cast(Result, _completed(attempt, result))  # a caller gets the state's result


def _completed(attempt: Attempt, result: Result) -> State[Result]:
    for warning in result.report.warnings:
        attempt.log.warning("%s", in_users_words(warning))
    message = printable(headline(result))
    more = "ckptflow-plan has the plan" if result.dry_run else "ckptflow-report says how to load it"
    attempt.log.info("%s The artifact %s.", message, more)
    if attempt.is_deployed:
        return completed_with(result, for_state(result), message)
    return Completed(message=message, data=result)


def _plan(attempt: Attempt) -> Handle[Workload]:
    job, notes = attempt.job, attempt.notes
    if attempt.is_deployed:
        require_absolute(job.recipe)
        job.runs_models = False
        if attempt.is_retry:
            dismiss_earlier_helpers(attempt)
    else:
        require_one_worker(job.recipe)
    asked = str(attempt.run.parameters["recipe"]["source"])
    if notes.pinned and notes.asked == asked:
        job.source = notes.pinned
    asked_lora = str(attempt.run.parameters["recipe"].get("lora") or "")
    if notes.pinned_lora and notes.asked_lora == asked_lora:
        job.lora = notes.pinned_lora
    draft = call(steps.download, job)
    adapter = draft.value.adapter
    attempt.pin(asked, draft.value.source.folder.location, asked_lora, adapter.location if adapter else "")
    for step in (*([steps.merge] if adapter else []), steps.truncate, steps.convert):
        draft = call(step, job, draft)
    # An earlier attempt that was only cut off keeps the lock until it ends, and nobody is there to retry again.
    patience = (math.inf if attempt.is_deployed else LOCK_PATIENCE_SECONDS) if attempt.is_retry else 0
    work: Handle[Workload] = call(steps.reshard, job, draft, patience)
    return work


def _make(attempt: Attempt, work: Handle[Workload]) -> Result:
    job, workload = attempt.job, work.value
    output = workload.blueprint.plan.size
    attempt.count_as_written(output - sum(unit.size for unit in workload.pending()))
    if not validation.standing_report(job, workload):
        attempt.expect(*PHASES[job.recipe.validate])
    crew = Crew(attempt, work) if attempt.is_deployed else None
    run_models: validation.ModelRunner = validation.run_models
    if crew and job.recipe.validate in MODEL_LEVELS and not validation.standing_report(job, workload):
        route = GpuRoute(crew, workload)
        route.preflight()
        run_models = route.run_models
    run_checks = partial(check_all, crew) if crew and job.recipe.workers > 1 else validation.run_checks
    writes = write_all(job, work, crew)
    attempt.finish("write")  # even if a helper never told of its last bytes
    report = call(steps.validate, job, work, run_models, run_checks, wait_for=writes)
    result: Result = call(steps.upload, job, work, report).value
    result.bytes_downloaded += crew.bytes_downloaded if crew else 0
    return result
