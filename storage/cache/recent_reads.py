"""The latest reads of remote files, for readers that follow one another closely through the same bytes."""

import threading
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator

from ..files import File, Range
from .requests import START, STOP


class RecentReads:
    def __init__(self, read: Callable[[File, int, memoryview], None], memory: int) -> None:
        self._read, self._room = read, memory
        self._content: OrderedDict[Range, bytes] = OrderedDict()
        self._kept: dict[File, list[Range]] = defaultdict(list)  # sorted, and apart
        self._lock = threading.Lock()

    def missing(self, ranges: Iterable[Range]) -> list[Range]:
        """What reading these would download."""
        with self._lock:
            return [gap for span in ranges if not span.file.is_local for gap in self._gaps(span)]

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        if file.is_local:
            return self._read(file, offset, buffer)
        wanted = Range(file, offset, offset + len(buffer))
        with self._lock:
            for kept in self._within(wanted):
                start, stop = max(kept.start, offset), min(kept.stop, wanted.stop)
                content = memoryview(self._content[kept])
                buffer[start - offset : stop - offset] = content[start - kept.start : stop - kept.start]
                self._content.move_to_end(kept)
            gaps = list(self._gaps(wanted))
        for gap in gaps:
            self._read(file, gap.start, part := buffer[gap.start - offset : gap.stop - offset])
            self._keep(gap, part)
        return None

    def _keep(self, span: Range, content: memoryview) -> None:
        with self._lock:
            for gap in list(self._gaps(span)):  # another thread may have read some of it too
                self._content[gap] = bytes(content[gap.start - span.start : gap.stop - span.start])
                insort(self._kept[gap.file], gap, key=START)
                self._room -= gap.size
            while self._room < 0:
                oldest, _ = self._content.popitem(last=False)
                own = self._kept[oldest.file]
                del own[bisect_left(own, oldest.start, key=START)]
                self._room += oldest.size

    def _within(self, span: Range) -> list[Range]:
        own = self._kept[span.file]
        return own[bisect_right(own, span.start, key=STOP) : bisect_left(own, span.stop, key=START)]

    def _gaps(self, span: Range) -> Iterator[Range]:
        file, position, stop = span
        for kept in self._within(span):
            if position < kept.start:
                yield Range(file, position, kept.start)
            position = kept.stop
        if position < stop:
            yield Range(file, position, stop)
