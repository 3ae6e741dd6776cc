"""Forward passes that advance together, layer by layer and read by read, so that one download serves them all.

A pass cannot be suspended but as a thread. Only one runs at a time.
"""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from ...storage.threads import map_in_threads
from . import devices

Answer = TypeVar("Answer")

_own = threading.local()


class _Abandoned(BaseException):
    """Another pass has ended them all. A model's code must not catch this."""


@dataclass(order=True)
class _Seat:
    """The least goes next."""

    position: int
    expert: int
    arrival: int


class Lockstep:
    """`layers` are in the order in which they run. A pass goes through any others while the rest wait."""

    def __init__(self, layers: Sequence[str], device: str, stop: threading.Event) -> None:
        self._positions = {name: 2 * number + 1 for number, name in enumerate(layers)}
        self._device, self._stop = device, stop
        self._turn = threading.Condition()
        self._arrivals = itertools.count()
        self._seats: list[_Seat] = []
        self._is_over = False

    def run(self, passes: Mapping[str, Callable[[], Answer]], own: type[Exception]) -> dict[str, Future[Answer]]:
        """An error of the kind `own` ends only its pass. Each starts from the same random state."""
        self._seats = [_Seat(0, -1, next(self._arrivals)) for _ in passes]
        outcomes: dict[str, Future[Answer]] = {name: Future() for name in passes}
        seats, random_state = dict(zip(passes, self._seats, strict=True)), devices.random_state(self._device)

        def take_part(name: str) -> None:
            _own.place = self, seats[name]
            with self._turn:
                try:
                    self._await(seats[name], random_state)
                    outcomes[name].set_result(passes[name]())
                except own as error:
                    outcomes[name].set_exception(error)
                except _Abandoned:
                    pass
                except BaseException:
                    self._is_over = True
                    raise
                finally:
                    self._seats.remove(seats[name])
                    self._turn.notify_all()

        map_in_threads(take_part, passes, len(passes), self._stop)
        return outcomes

    def _queue(self, seat: _Seat, expert: int) -> None:
        seat.expert, seat.arrival = expert, next(self._arrivals)
        self._turn.notify_all()
        self._await(seat, devices.random_state(self._device))

    def _await(self, seat: _Seat, random_state: list[Any]) -> None:
        self._turn.wait_for(lambda: self._is_over or min(self._seats) is seat)
        if self._is_over:
            raise _Abandoned
        devices.restore_random_state(self._device, random_state)


def reach(layer: str, *, is_done: bool) -> None:
    """Waits for the passes that are not as far. Outside a lockstep it does nothing."""
    if place := getattr(_own, "place", None):
        lockstep, seat = place
        if layer in lockstep._positions:
            seat.position = max(seat.position, lockstep._positions[layer] + is_done)
            lockstep._queue(seat, -1)


def give_way(expert: int) -> None:
    """Before a download, lets the others catch up. They may choose other experts, but take them in the same order."""
    if place := getattr(_own, "place", None):
        lockstep, seat = place
        lockstep._queue(seat, expert)
