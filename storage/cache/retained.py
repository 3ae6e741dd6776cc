"""Small ranges of streamed files that are needed later, kept as they pass so that each does not cost a request."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from ..files import File, Range, merge_ranges

LARGEST = 256 << 10
START = attrgetter("start")


class Retained:
    def __init__(self, ranges: Iterable[Range] = (), memory: int = 0) -> None:
        self._wanted: dict[File, list[Range]] = defaultdict(list)
        self._content: dict[Range, bytes] = {}
        for span in merge_ranges(ranges):
            if span.size <= min(LARGEST, memory):
                self._wanted[span.file].append(span)
                memory -= span.size

    def keep_from(self, file: File, offset: int, content: memoryview) -> None:
        wanted, stop = self._wanted.get(file, []), offset + len(content)
        for span in wanted[bisect_left(wanted, offset, key=START) : bisect_left(wanted, stop, key=START)]:
            if span.stop <= stop:
                self._content[span] = bytes(content[span.start - offset : span.stop - offset])

    def read_into(self, file: File, offset: int, buffer: memoryview) -> bool:
        """False if these bytes were not kept."""
        wanted = self._wanted.get(file, [])
        at = bisect_right(wanted, offset, key=START) - 1
        if at < 0 or wanted[at] not in self._content or offset + len(buffer) > wanted[at].stop:
            return False
        buffer[:] = self._content[wanted[at]][offset - wanted[at].start :][: len(buffer)]
        return True
