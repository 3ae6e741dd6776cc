"""What every task shares: opaque arguments, the retry rule, the Cached state, and the run's log."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar
from uuid import UUID

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import TerminationSignal
from prefect.states import Cancelled, Completed, Failed, State

from ..errors import CkptflowError, StoppedError, TransientError, printable
from ..pipeline.job import RETRY_DELAYS
from ..pipeline.recipe.form_words import in_form_words

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")


# A caller that sets this list learns which task runs have started.
started_runs: ContextVar[list[UUID]] = ContextVar("started_runs")


class Handle(Generic[Value]):
    """Prefect walks the dataclasses and containers in a task's arguments, which takes seconds for a large model.

    It does not look into a plain object, but still draws an edge from the task that returned it, `maker`.
    """

    def __init__(self, value: Value) -> None:
        context = TaskRunContext.get()
        self.value, self.maker = value, context.task_run.id if context else None


class RunLog(logging.LoggerAdapter[Any]):
    """It reaches the worker's terminal and the server, and shows names from other people's files."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        self.logger.log(level, "%s", printable(str(msg) % args if args else str(msg)), **options)


def run_log() -> RunLog:
    return RunLog(get_run_logger())


def has_form() -> bool:
    """Whether this is a deployed run of a recipe."""
    run = context.flow_run if (context := FlowRunContext.get()) else None
    return bool(run and run.deployment_id and "recipe" in run.parameters)


def in_users_words(message: str) -> str:
    return in_form_words(message) if has_form() else message


def finished(value: Value, *, cached: bool) -> State[Handle[Value]]:
    return Completed(name="Cached" if cached else "Completed", data=Handle(value))


def call(step: Task[..., Any], *args: Any, **options: Any) -> Any:
    """A task that returns a state hands a plain caller that state, and not its result."""
    state = step(*args, return_state=True, **options)
    if isinstance(signal := getattr(state.data, "result", None), TerminationSignal):
        raise signal  # here, since Prefect reads results in an event loop, which it would end
    return state.result()


def step(name: str, run_name: str | None = None) -> Callable[[Callable[Arguments, Any]], Task[Arguments, Any]]:
    """Prefect's own cache is off: it would report a hit after the files are gone. Manifests say what is done."""

    def decorate(function: Callable[Arguments, Any]) -> Task[Arguments, Any]:
        @wraps(function)
        def noted(*args: Arguments.args, **options: Arguments.kwargs) -> Any:
            if context := TaskRunContext.get():
                started_runs.get([]).append(context.task_run.id)
            try:
                return function(*args, **options)
            except (StoppedError, TerminationSignal) as reason:
                return Cancelled(message="The job was stopped.", data=reason)
            except TransientError:
                raise
            except CkptflowError as error:
                return Failed(message=in_users_words(str(error)), data=error)

        configured: Task[Arguments, Any] = task(
            name=name,
            task_run_name=run_name or name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_DELAYS),
            retry_delay_seconds=list(RETRY_DELAYS),
            retry_condition_fn=_may_pass,
        )(noted)
        return configured

    return decorate


def _may_pass(_task: Any, _run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)
