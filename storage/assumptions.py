"""Headers of remote files that were taken on trust while planning, to spare a request for each tensor.

Such a header lies just before its data. It is downloaded with that data, and checked before any of it is handed out.
"""

import threading
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from ..errors import DamagedDownloadError
from .files import File, Range

DATA_STOP = attrgetter("data.stop")


class Assumption(NamedTuple):
    """`holds` is given the header's bytes. `data` follows them, and overlaps that of no other assumption."""

    header: Range
    data: Range
    holds: Callable[[bytes], bool]


class Assumptions:
    def __init__(self) -> None:
        self._unchecked: dict[File, list[Assumption]] = defaultdict(list)
        self._lock = threading.Lock()

    def add(self, assumption: Assumption) -> None:
        with self._lock:
            if assumption.data.size and assumption.data not in (item.data for item in self._within(assumption.data)):
                insort(self._unchecked[assumption.data.file], assumption, key=DATA_STOP)

    def with_headers(self, ranges: Iterable[Range]) -> Iterator[Range]:
        for span in ranges:
            yield span
            yield from (item.header for item in self._about(span))

    def check(self, span: Range, read: Callable[[Range], bytes]) -> None:
        """Raise unless the headers of all data in this range are as assumed."""
        for item in self._about(span):
            if not item.holds(read(item.header)):
                raise DamagedDownloadError(
                    f"{span.file.location} is damaged, or oddly laid out: the header at byte {item.header.start} is "
                    "not as its neighbours suggest. Download the checkpoint, and give its folder as the source."
                )
            with self._lock:
                unchecked = self._unchecked[span.file]
                at = bisect_right(unchecked, item.data.stop, key=DATA_STOP) - 1
                if at >= 0 and unchecked[at] is item:
                    del unchecked[at]

    def _about(self, span: Range) -> list[Assumption]:
        if not self._unchecked:
            return []
        with self._lock:
            return self._within(span)

    def _within(self, span: Range) -> list[Assumption]:
        unchecked = self._unchecked.get(span.file, [])
        first = last = bisect_right(unchecked, span.start, key=DATA_STOP)
        while last < len(unchecked) and unchecked[last].data.start < span.stop:
            last += 1
        return unchecked[first:last]
