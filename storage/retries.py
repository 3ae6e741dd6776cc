"""Trying again after a fault that may pass, in a way that Ctrl-C can end."""

import math
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..errors import BadInputError, StoppedError, TransientError
from .threads import abandonable

Answer = TypeVar("Answer")

TIMEOUT_VARIABLE = "CKPTFLOW_TIMEOUT"
TIMEOUT = 30.0
DELAYS = (0.1, 0.3, 0.6, 1.0, 2.0, 4.0, 4.0)
RATE_LIMIT_PATIENCE = 1800.0  # the Hub's limits last five minutes, and other jobs may use up the next ones
LONGEST_GUESSED_WAIT = 30.0
WAIT_WORTH_SAYING = 5.0


class BusyError(TransientError):
    """A fault for which the server said how long to wait, or that is a rate limit, which always ends."""

    def __init__(
        self, message: str, wait: float = 0, *, is_rate_limit: bool = False, patience: float = RATE_LIMIT_PATIENCE
    ) -> None:
        super().__init__(message)
        self.wait = wait
        self.patience = patience if is_rate_limit else 0


def silence_limit() -> float:
    """The seconds for which a connection may stay silent."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        seconds = float(text or TIMEOUT)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise BadInputError(f"{TIMEOUT_VARIABLE} is {text}: give a positive number of seconds.")
    return seconds


@dataclass(frozen=True)
class Retrier:
    stop: threading.Event = field(default_factory=threading.Event)
    say: Callable[[str], None] = lambda _message: None

    def __call__(self, request: Callable[[], Answer], seconds: float = math.inf) -> Answer:
        """For one request, which a stop abandons. `seconds` bounds each attempt."""
        try:
            return self.repeat(lambda: abandonable(request, self.stop, seconds), DELAYS, WAIT_WORTH_SAYING)
        except BusyError as error:  # or the step around it would wait as long again
            raise TransientError(*error.args) from None

    def repeat(self, call: Callable[[], Answer], delays: Iterable[float], says_from: float = 0) -> Answer:
        """Call again, in this thread, after each `TransientError`. Waiting out a rate limit uses up no delay."""
        from tenacity import Retrying, retry_if_exception_type  # --help need not load it

        left, limited_for = iter(delays), 0.0

        def wait(state: Any) -> float:
            nonlocal limited_for
            fault = state.outcome.exception()
            asked = min(fault.wait, RATE_LIMIT_PATIENCE) if isinstance(fault, BusyError) else 0
            if isinstance(fault, BusyError) and limited_for < fault.patience:
                seconds = max(asked, min(max(limited_for, 0.25), LONGEST_GUESSED_WAIT))
                limited_for += seconds
            else:
                seconds = max(asked, next(left, math.inf))
            if says_from <= seconds < math.inf:
                self.say(f"{fault} Trying again in {seconds:.0f} s.")
            return seconds

        return Retrying(
            retry=retry_if_exception_type(TransientError),
            wait=wait,
            stop=lambda state: state.upcoming_sleep == math.inf,
            sleep=self.sleep,
            reraise=True,
        )(call)

    def sleep(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise StoppedError("The job was stopped.")
