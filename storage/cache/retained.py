"""Small ranges of streamed files that are needed later, kept as they pass so that each does not cost a request."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable

from ..files import File, Range, merge_ranges
from .requests import START

LARGEST = 256 << 10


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

    def holds(self, span: Range) -> bool:
        return bool(self._around(span))

    def read_into(self, file: File, offset: int, buffer: memoryview) -> bool:
        """False if these bytes were not kept."""
        if kept := self._around(Range(file, offset, offset + len(buffer))):
            buffer[:] = self._content[kept][offset - kept.start :][: len(buffer)]
        return bool(kept)

    def _around(self, span: Range) -> Range | None:
        wanted = self._wanted.get(span.file, [])
        at = bisect_right(wanted, span.start, key=START) - 1
        return wanted[at] if at >= 0 and wanted[at] in self._content and span.stop <= wanted[at].stop else None
