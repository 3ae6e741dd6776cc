"""The one retry loop."""

import threading

import pytest

from ckptflow import BadInputError, TransientError
from ckptflow.errors import StoppedError
from ckptflow.storage import retries
from ckptflow.storage.retries import BusyError, Retrier


class Clock(threading.Event):
    """A stop flag that notes each wait, and skips it."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def wait(self, timeout=None):
        self.waits.append(timeout)
        return self.is_set()


def failing(*faults):
    left = list(faults)

    def call():
        if left:
            raise left.pop(0)
        return "done"

    return call


def test_each_delay_is_used_once_and_said():
    clock, said = Clock(), []
    retry, fault = Retrier(clock, said.append), TransientError("No.")
    assert retry.repeat(failing(fault, fault), [1, 7], says_from=5) == "done"
    assert (clock.waits, said) == ([1, 7], ["No. Trying again in 7 s."])
    with pytest.raises(TransientError, match="Last"):
        retry.repeat(failing(fault, TransientError("Last")), [1])


@pytest.mark.parametrize("fault", [BadInputError, KeyboardInterrupt, OSError])
def test_nothing_else_is_tried_again(fault):
    with pytest.raises(fault):
        Retrier(Clock()).repeat(failing(fault()), [1])


def test_the_server_says_how_long_and_a_rate_limit_uses_up_no_delay():
    clock, limited = Clock(), BusyError("", 300, is_rate_limit=True)
    assert Retrier(clock).repeat(failing(limited, limited, BusyError("", 9)), [1]) == "done"
    assert clock.waits == [300, 300, 9]


def test_a_step_does_not_wait_out_the_limit_that_its_request_gave_up_on(monkeypatch):
    monkeypatch.setattr(retries, "DELAYS", ())
    retry = Retrier(clock := Clock())
    request = failing(*[BusyError("", retries.RATE_LIMIT_PATIENCE, is_rate_limit=True)] * 9)
    with pytest.raises(TransientError):
        retry.repeat(lambda: retry(request), [2])
    assert clock.waits == [retries.RATE_LIMIT_PATIENCE, 2, retries.RATE_LIMIT_PATIENCE]


def test_a_stop_ends_a_wait_and_starts_no_request():
    stop, requests = threading.Event(), []
    retry = Retrier(stop, lambda _message: threading.Timer(0.01, stop.set).start())
    with pytest.raises(StoppedError):
        retry.repeat(failing(TransientError()), [3600])
    with pytest.raises(StoppedError):
        retry(lambda: requests.append(1))
    assert requests == []
