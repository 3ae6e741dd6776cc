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

_Opened = tuple[GrowingOutput, OutputCheck, SourceChecksums]


class EarlyCheck:
    """Of the `units` that this worker is given, it checks those that are still to be written."""

    def __init__(self, job: Job, work: Workload, units: Iterable[Unit]) -> None:
        self._job, self._work = job, work
        self._share = [unit for unit in units if not (work.is_finished(unit) or unit.is_last)]
        self._is_on = job.recipe.validate != "none" and not work.reused and bool(self._share)
        self._turn = threading.Lock()
        self._shown: set[int] = set()
        self._released: set[int] = set()
        self._opened: _Opened | None = None

    def catch_up(self) -> None:
        """For a thread that has written a unit. One at a time does this, so the other keeps the storage busy."""
        if self._is_on and not all(map(self._work.is_finished, self._share)) and self._turn.acquire(blocking=False):
            try:
                self._check_what_is_new()
            finally:
                self._turn.release()

    def finish(self) -> None:
        """Once the share is written. Among several workers, none is better placed to check the rest of it."""
        if self._is_on and self._job.recipe.workers > 1:
            self._check_what_is_new()
        self._opened = None

    def _check_what_is_new(self) -> None:
        self._is_on = False  # unless this gets to its end
        with suppress(CheckFailedError, TransientError), self._job.timing("validate"):
            output, check, source = self._opened = self._opened or self._open()
            finished = dict(self._work.finished)
            new = finished.keys() - self._shown
            for number in new:
                output.show(finished[number])
            self._shown |= new
            own = {unit.number for unit in self._share}
            staged = (unit for unit in check.pending() if unit.needs <= self._shown and own & unit.needs)
            check.run([unit for unit in staged if source.can_tell(unit.source_ranges())], source)
            for number in self._shown - self._released - {need for unit in check.pending() for need in unit.needs}:
                output.release(finished[number])
                self._released.add(number)
            self._is_on = True

    def _open(self) -> _Opened:
        job, work = self._job, self._work
        output = GrowingOutput(job.storage, work.blueprint.plan, work.staging)
        try:
            check = OutputCheck(job, work, output.folder, job.memory // PARALLEL_UNITS, self._look_for_stop)
        except CkptflowError as error:  # a reader may object to the zeros that stand in for weights
            raise CheckFailedError(str(error)) from error
        return output, check, SourceChecksums(job, work, source_ranges(self._share))

    def _look_for_stop(self, _size: int) -> None:
        self._job.advance("validate", 0)
