"""Checks written units while others are being written, when their source is still at hand.

It only leaves receipts. The validate step reads the finished output, takes the receipts that fit what it finds
there, and checks all the rest. So whatever fails here is left for that step to judge and to report.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress

from ...errors import CheckFailedError, CkptflowError, TransientError
from ..job import PARALLEL_UNITS, Job
from ..plan.units import Unit, source_ranges
from .growing_output import GrowingOutput
from .output_check import OutputCheck
from .source_checksums import SourceChecksums
from .workload import Workload


class EarlyCheck:
    """Of the `units` that this worker is given, it checks those that are still to be written."""

    def __init__(self, job: Job, work: Workload, units: Iterable[Unit]) -> None:
        self._job, self._work = job, work
        self._share = [unit for unit in units if not (work.is_finished(unit) or unit.is_last)]
        self._is_wanted = job.recipe.validate != "none" and not work.reused and bool(self._share)
        self._has_failed = False
        self._turn = threading.Lock()
        self._follower: _Follower | None = None

    def catch_up(self) -> None:
        """For a thread that has written a unit. One at a time does this, so the other keeps the storage busy."""
        if not all(map(self._work.is_finished, self._share)) and self._turn.acquire(blocking=False):
            try:
                self._try()
            finally:
                self._turn.release()

    def finish(self) -> None:
        """Once the share is written. Among several workers, none is better placed to check the rest of it."""
        if self._job.recipe.workers > 1:
            self._try()
        self._follower = None

    def _try(self) -> None:
        if not self._is_wanted or self._has_failed:
            return
        self._has_failed = True  # unless this gets to its end
        with suppress(CheckFailedError, TransientError), self._job.timing("validate"):
            self._follower = self._follower or _Follower(self._job, self._work, self._share)
            self._follower.check_what_is_new()
            self._has_failed = False


class _Follower:
    """Holds the output as far as it is written, and lets go of what no check needs any more."""

    def __init__(self, job: Job, work: Workload, share: list[Unit]) -> None:
        self._work, self._own = work, {unit.number for unit in share}
        self._output = GrowingOutput(job.storage, work.blueprint.plan, work.staging)
        memory = job.memory // PARALLEL_UNITS
        try:
            self._check = OutputCheck(job, work, self._output.folder, memory, lambda _: job.advance("validate", 0))
        except CkptflowError as error:  # a reader may object to the zeros that stand in for weights
            raise CheckFailedError(str(error)) from error
        self._source = SourceChecksums(job, work, source_ranges(share))
        self._shown: set[int] = set()
        self._released: set[int] = set()

    def check_what_is_new(self) -> None:
        check, finished = self._check, dict(self._work.finished)
        for number in finished.keys() - self._shown:
            self._output.show(finished[number])
            self._shown.add(number)
        staged = (unit for unit in check.pending() if unit.needs <= self._shown and self._own & unit.needs)
        check.run([unit for unit in staged if self._source.can_tell(unit.source_ranges())], self._source)
        for number in self._shown - self._released - {need for unit in check.pending() for need in unit.needs}:
            self._output.release(finished[number])
            self._released.add(number)
