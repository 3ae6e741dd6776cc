"""How a run ends. An expected failure is one line, in the words of whoever started the run."""

import inspect
import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from prefect import get_run_logger
from prefect.runtime import flow_run
from prefect.states import Failed
from pydantic import TypeAdapter, ValidationError

from ..errors import BadInputError, CkptflowError, DestinationBusyError, printable
from ..pipeline.recipe.form_words import blamed, title
from .support import has_form, in_users_words, run_log

Arguments = ParamSpec("Arguments")

TO_CHANGE = "To change a field, choose Copy to new run in this run's menu."
# Prefect's lines that repeat the cause, or tell of our own plumbing.
REPEATS = ("Finished in state Failed", "Finished in state Cancelled", "Running hook '_announce", "Hook '_announce")


class _WithoutRepeats(logging.Filter):
    """Only for our own runs, which log the cause of a failure themselves."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if getattr(record, "flow_run_id", None) not in self.runs:
            return True
        is_expected = bool(record.exc_info and isinstance(record.exc_info[1], CkptflowError))
        return not is_expected and not str(record.msg).startswith(REPEATS)


_without_repeats = _WithoutRepeats()


def ending_plainly(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """For a flow's function. It checks the parameters, and returns a failure as a state.

    Prefect would pickle a raised error onto the worker's disk, where no other machine finds it.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Any:
        _without_repeats.runs.add(str(flow_run.id))
        for logger in ("prefect.flow_runs", "prefect.task_runs"):
            logging.getLogger(logger).addFilter(_without_repeats)
        try:
            call = signature.bind(*args, **options)
            for name, value in call.arguments.items():
                call.arguments[name] = _checked(signature.parameters[name], value)
            return function(*call.args, **call.kwargs)
        except CkptflowError as error:
            run_log().error("%s", message := _explained(error))
            return Failed(message=message, data=error)
        except Exception as error:
            get_run_logger().exception("%s", message := printable(f"{type(error).__name__}: {error}"))
            return Failed(message=message, data=error)

    return run


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    try:
        return TypeAdapter(parameter.annotation).validate_python(value)
    except ValidationError as error:
        faults = {str((*fault["loc"], parameter.name)[0]): fault for fault in error.errors()}
    causes = (
        f"{title(name) if has_form() else name}: {fault['msg'].removeprefix('Value error, ')}."
        for name, fault in faults.items()
    )
    raise BadInputError(" ".join(causes))


def _explained(error: CkptflowError) -> str:
    message = in_users_words(str(error))
    is_job = has_form() and flow_run.parameters.keys() == {"recipe"}
    if not is_job or not isinstance(error, BadInputError) or isinstance(error, DestinationBusyError):
        return message
    recipe = flow_run.parameters["recipe"]
    return f"{blamed(message, recipe if isinstance(recipe, dict) else {})} {TO_CHANGE}"
