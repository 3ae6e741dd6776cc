"""Waiting for the network in a way that Ctrl-C can end."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from ..errors import StoppedError, TransientError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

POLL_SECONDS = 0.1


def results_as_they_come(futures: Iterable[Future[Answer]]) -> Iterator[Answer]:
    """Wakes often, because Python misses a signal that arrives just as an endless wait begins."""
    waiting = set(futures)
    while waiting:
        done, waiting = wait(waiting, POLL_SECONDS, FIRST_COMPLETED)
        yield from (future.result() for future in done)


def map_in_threads(
    function: Callable[[Item], Answer], items: Iterable[Item], workers: int, stop: threading.Event
) -> list[Answer]:
    """An interrupt sets `stop`. An error does not, since the caller may try again."""
    pool = ThreadPoolExecutor(workers, "ckptflow-io")
    try:
        futures = [pool.submit(function, item) for item in items]
        return [next(results_as_they_come([future])) for future in futures]
    except BaseException as error:
        if not isinstance(error, Exception):
            stop.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def abandonable(call: Callable[[], Answer], stop: threading.Event, seconds: float = float("inf")) -> Answer:
    """A blocked socket cannot be interrupted, so the call runs in a thread that nothing ever has to wait for."""
    future: Future[Answer] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    deadline = time.monotonic() + seconds
    if not stop.is_set():
        threading.Thread(target=work, daemon=True).start()
    while not wait([future], POLL_SECONDS).done:
        if stop.is_set():
            raise StoppedError("The job was stopped.")
        if time.monotonic() > deadline:
            raise TransientError(f"The server did not answer within {seconds:.0f} s.")
    return future.result()


def with_grace(call: Callable[[threading.Event], Answer], stop: threading.Event, seconds: float) -> Answer:
    """After a stop or an interrupt, the call has this long to end before the flag that it was given is set."""
    give_up = threading.Event()
    with ThreadPoolExecutor(1, "ckptflow-grace") as pool:
        future = pool.submit(call, give_up)
        try:
            while not wait([future], POLL_SECONDS).done and not stop.is_set():
                pass
        finally:
            try:
                wait([future], seconds)
            finally:
                give_up.set()
    return future.result()
