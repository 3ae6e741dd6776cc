"""Reading remote files with no disk: announced ranges are fetched ahead in their order, in a bounded amount of memory.

When the budget is used up, a read fetches just its own bytes, so reading in another order than was announced costs
requests, and little traffic.
"""

import itertools
import threading
from bisect import bisect_left, bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..files import File, Range, merge_ranges
from .requests import START, STOP, Bounds, in_order_of_need

CONNECTIONS = 8
SMALLEST_BUDGET = 128 << 10
LARGEST_WINDOW = 32 << 20
MOST_AHEAD = 64  # windows
STALE_AFTER_BUDGETS = 4
CRUMB_OVERHEAD = 400  # in Python objects
SMALL_READ = 16 << 10
PAGE = 4 << 10
PAGES = 2048


@dataclass(eq=False, slots=True)
class _Window:
    """One request. `unread` is what was announced of it and is still to be read, and `left` is the size of that."""

    span: Range
    unread: list[Range]
    left: int
    announcement: int
    following: "_Window | None" = None
    content: Future[bytearray] | bytearray | None = None
    touched: int = 0
    headers: list[Range] = field(default_factory=list)  # small reads, which are often repeated much later

    def awaits(self, offset: int) -> bool:
        at = bisect_right(self.unread, offset, key=STOP)
        return at < len(self.unread) and self.unread[at].start <= offset

    def strike(self, start: int, stop: int) -> None:
        first, last = bisect_right(self.unread, start, key=STOP), bisect_left(self.unread, stop, key=START)
        if struck := self.unread[first:last]:
            ends = struck[0]._replace(stop=start), struck[-1]._replace(start=stop)
            self.unread[first:last] = rests = [end for end in ends if end.size > 0]
            self.left -= sum(span.size for span in struck) - sum(span.size for span in rests)


class ReadAhead:
    """`download` fills a buffer from a file's offset. A further quarter of the budget holds crumbs."""

    def __init__(self, download: Callable[[File, int, memoryview], None], budget: int) -> None:
        self._download = download
        self._budget = budget = max(budget, SMALLEST_BUDGET)
        # Two units are read at once, and each holds two stages as it passes from one to the next.
        self._bounds = Bounds(budget // 4, min(budget // 8, LARGEST_WINDOW), budget // 64, budget // 4)
        self._lock = threading.Lock()
        self._announcements = itertools.count()
        self._cells: dict[tuple[File, int], list[_Window]] = defaultdict(list)  # all windows, by where they lie
        self._held: list[_Window] = []
        self._crumbs: deque[_Window] = deque()
        self._crumb_bytes = 0
        self._pages: OrderedDict[tuple[File, int], bytes] = OrderedDict()
        self._clock = 0  # bytes read so far

    def announce(self, needs: Sequence[Range]) -> None:
        """In the order in which they will be read. Bytes that were read before are downloaded anew."""
        number = next(self._announcements)
        windows = [_window(spans, number) for spans in in_order_of_need(needs, self._bounds)]
        for window, following in itertools.pairwise(windows):
            window.following = following
        with self._lock:
            for window in windows:
                self._list(window)

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        position, stop = offset, offset + len(buffer)
        while position < stop:
            with self._lock:
                content, first, end = self._route(Range(file, position, stop))
            target = buffer[position - offset : end - offset]
            if content:
                whole = content.result() if isinstance(content, Future) else content
                target[:] = memoryview(whole)[position - first : end - first]
            elif len(buffer) <= SMALL_READ:
                self._read_pages(file, position, target)
            else:
                self._download(file, position, target)
            position = end

    def _route(self, wanted: Range) -> tuple[Future[bytearray] | bytearray | None, int, int]:
        """The download that holds the start of `wanted`, if any, where it begins, and how far this answer holds."""
        _, start, stop = wanted
        near = [window for cell in self._cells_of(wanted) for window in self._cells.get(cell, ())]
        holders = [w for w in near if w.span.start <= start < w.span.stop and (w.content or w.awaits(start))]
        if not holders:
            stop = min([stop, *(window.span.start for window in near if window.left and window.span.start > start)])
            self._clock += stop - start
            return None, start, stop
        window = max(holders, key=lambda w: (bool(w.content) and w.awaits(start), w.announcement, bool(w.content)))
        if not window.content:
            if self._held_bytes() + window.span.size > self._budget:
                self._release(spent_after=0, stale_after=self._budget)
            self._start(window, self._budget)
        content, first, stop = window.content, window.span.start, min(stop, window.span.stop)
        if stop - start <= PAGE and window.awaits(start):
            window.headers.append(wanted._replace(stop=stop))
        window.strike(start, stop)
        window.touched = self._clock = self._clock + stop - start
        if not (content or window.left):
            self._unlist(window)
        # Neighbouring blocks may read the same bytes, so a window outlasts its last read a little.
        self._release(spent_after=self._budget // 16, stale_after=self._budget * STALE_AFTER_BUDGETS)
        self._look_ahead(window)
        return content, first, stop

    def _look_ahead(self, window: _Window) -> None:
        """It leaves a part of the budget to windows that are needed at once."""
        free = CONNECTIONS - sum(isinstance(held.content, Future) for held in self._held)
        distance = 0
        for _ in range(MOST_AHEAD):
            if not window.following or free <= 0 or distance >= self._bounds.stage * 3 // 2:
                return
            window = window.following
            distance += window.left
            if window.left and not window.content:
                if not self._start(window, self._budget * 3 // 4):
                    return
                free -= 1

    def _start(self, window: _Window, room: int) -> bool:
        if self._held_bytes() + window.span.size > room:
            return False
        self._unlist(window)
        window.span = window.unread[0]._replace(stop=window.unread[-1].stop)
        window.content, window.touched = Future(), self._clock
        self._list(window)
        self._held.append(window)
        threading.Thread(target=self._fill, args=[window, window.content], daemon=True).start()
        return True

    def _fill(self, window: _Window, future: Future[bytearray]) -> None:
        try:
            self._download(window.span.file, window.span.start, memoryview(content := bytearray(window.span.size)))
        except Exception as error:
            with self._lock:  # so that a retry asks again
                self._forget(window)
            future.set_exception(error)
        else:
            with self._lock:
                window.content = content
            future.set_result(content)

    def _release(self, spent_after: int, stale_after: int) -> None:
        """Both count the bytes that were read since a window was touched. A stale one is fetched again if needed."""
        for window in [*self._held]:
            idle = self._clock - window.touched
            if idle < spent_after or not isinstance(window.content, bytearray):
                continue
            if window.left <= max(self._bounds.crumb_run, window.span.size // 8):
                self._keep_crumbs(window, window.content)
                self._forget(window)
            elif idle > stale_after:
                self._held.remove(window)
                window.content, window.headers = None, []

    def _keep_crumbs(self, window: _Window, content: bytearray) -> None:
        for span in merge_ranges([*window.unread, *window.headers]):
            own = content[span.start - window.span.start : span.stop - window.span.start]
            self._list(crumb := _Window(span, [], 0, window.announcement, content=own))
            self._crumbs.append(crumb)
            self._crumb_bytes += span.size + CRUMB_OVERHEAD
        while self._crumb_bytes > self._bounds.crumbs:
            self._unlist(oldest := self._crumbs.popleft())
            self._crumb_bytes -= oldest.span.size + CRUMB_OVERHEAD

    def _forget(self, window: _Window) -> None:
        self._held.remove(window)
        self._unlist(window)
        window.content, window.unread, window.headers, window.left = None, [], [], 0

    def _held_bytes(self) -> int:
        return sum(window.span.size for window in self._held)

    def _cells_of(self, span: Range) -> list[tuple[File, int]]:
        size = self._bounds.request // 4
        return [(span.file, cell) for cell in range(span.start // size, (span.stop - 1) // size + 1)]

    def _list(self, window: _Window) -> None:
        for cell in self._cells_of(window.span):
            self._cells[cell].append(window)

    def _unlist(self, window: _Window) -> None:
        for cell in self._cells_of(window.span):
            self._cells[cell].remove(window)
            if not self._cells[cell]:
                del self._cells[cell]

    def _read_pages(self, file: File, offset: int, target: memoryview) -> None:
        """Headers are read in small steps, and more than once."""
        starts = range(offset - offset % PAGE, offset + len(target), PAGE)
        with self._lock:
            pages = [self._pages.get((file, start)) for start in starts]
        if None in pages:
            content = bytearray(min(starts[-1] + PAGE, file.size) - starts[0])
            self._download(file, starts[0], memoryview(content))
            with self._lock:
                for start in starts:
                    self._pages[file, start] = bytes(content[start - starts[0] : start - starts[0] + PAGE])
                while len(self._pages) > PAGES:
                    self._pages.popitem(last=False)
        else:
            content = bytearray().join(filter(None, pages))
        target[:] = content[offset % PAGE : offset % PAGE + len(target)]


def _window(spans: list[Range], announcement: int) -> _Window:
    return _Window(spans[0]._replace(stop=spans[-1].stop), spans, sum(span.size for span in spans), announcement)
