"""Sending a request again after a fault that may pass, in a way that Ctrl-C can end."""

import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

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

    def __init__(self, message: str, wait: float = 0, *, is_rate_limit: bool = False) -> None:
        super().__init__(message)
        self.wait = wait
        self.is_rate_limit = is_rate_limit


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
    stop: threading.Event
    say: Callable[[str], None] = lambda _message: None

    def __call__(self, request: Callable[[], Answer], seconds: float = math.inf) -> Answer:
        """`seconds` bounds each attempt."""
        delays, limited_for = iter(DELAYS), 0.0
        while not self.stop.is_set():
            try:
                return abandonable(request, self.stop, seconds)
            except TimeoutError:
                fault = TransientError(f"The server did not answer within {seconds:.0f} s.")
            except TransientError as error:
                fault = error
            asked = min(fault.wait, RATE_LIMIT_PATIENCE) if isinstance(fault, BusyError) else 0
            if isinstance(fault, BusyError) and fault.is_rate_limit and limited_for < RATE_LIMIT_PATIENCE:
                wait = max(asked, min(max(limited_for, 0.25), LONGEST_GUESSED_WAIT))
                limited_for += wait
            elif (delay := next(delays, None)) is not None:
                wait = max(asked, delay)
            else:
                raise fault
            if wait >= WAIT_WORTH_SAYING:
                self.say(f"{fault} Waiting {wait:.0f} s.")
            self.stop.wait(wait)
        raise StoppedError("The job was stopped.")
