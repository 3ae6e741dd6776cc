"""Reading remote files with no disk: ranges that were announced are fetched ahead, in a bounded amount of memory.

No announced byte is fetched ahead twice. When the budget is used up, a read fetches just its own bytes, so reading
in a bad order costs requests but never multiplies the traffic.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..files import File, Range, merge_ranges

WINDOWS = 8
WINDOWS_PER_FILE = 3
SMALLEST_WINDOW = 16 << 10
LARGEST_WINDOW = 32 << 20
CELLS_AHEAD = 3
USED_UP = 0.98  # headers and bridged gaps within a window are never read
STALE_AFTER_BUDGETS = 4
SMALL_READ = 16 << 10
PAGE = 4 << 10
PAGES = 2048


@dataclass(eq=False)
class _Window:
    span: Range
    touched: int
    served: int = 0
    content: Future[bytearray] = field(default_factory=Future)


class ReadAhead:
    """`download` fills a buffer from a file's offset."""

    def __init__(self, download: Callable[[File, int, memoryview], None], budget: int) -> None:
        self._download = download
        self._budget = max(budget, SMALLEST_WINDOW)
        self._cells: dict[File, int] = {}  # a file is fetched in cells of this size
        self._side_by_side = 1
        self._lock = threading.Lock()
        self._announced: dict[tuple[File, int], list[Range]] = defaultdict(list)
        self._windows: list[_Window] = []
        self._pages: OrderedDict[tuple[File, int], bytes] = OrderedDict()
        self._clock = 0  # bytes read so far

    def announce(self, ranges: Sequence[Range]) -> None:
        """The files of one call may be read side by side, as those of ranks are, so each gets a part of the budget."""
        files = {span.file for span in ranges}
        self._side_by_side = max(1, sum(file.size > self._budget // WINDOWS // len(files) for file in files))
        share = self._budget // max(WINDOWS, WINDOWS_PER_FILE * self._side_by_side)
        added: dict[tuple[File, int], list[Range]] = defaultdict(list)
        for file, start, stop in ranges:
            size = self._cells.setdefault(file, min(max(share, SMALLEST_WINDOW), LARGEST_WINDOW))
            for cell in range(start // size, (stop - 1) // size + 1):
                added[file, cell].append(Range(file, max(start, cell * size), min(stop, (cell + 1) * size)))
        with self._lock:
            for key, spans in added.items():
                self._announced[key] = merge_ranges([*self._announced[key], *spans])

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        stop = offset + len(buffer)
        is_header = len(buffer) <= SMALL_READ
        position = offset
        while position < stop:
            window, end = self._route(Range(file, position, stop))
            target = buffer[position - offset : end - offset]
            if window:
                self._copy(window, position, target)
            elif is_header:
                self._read_pages(file, position, target)
            else:
                self._download(file, position, target)
            position = end

    def _route(self, wanted: Range) -> tuple[_Window | None, int]:
        """The window that holds the start of `wanted`, if any, and how far this answer holds."""
        file, start, stop = wanted
        cell = start // self._cells.get(file, LARGEST_WINDOW)
        with self._lock:
            window = next((window for window in self._windows if _holds(window.span, file, start)), None)
            spans = self._announced.get((file, cell), [])
            if not window and (span := next((s for s in spans if _holds(s, file, start)), None)):
                window = self._start(span, spans)
                stop = min(stop, span.stop)
                if not window:
                    spans.remove(span)
                    spans += [rest for rest in (span._replace(stop=start), span._replace(start=stop)) if rest.size]
            if window:
                stop = min(stop, window.span.stop)
                window.served += stop - start
                window.touched = self._clock
                if window.served >= window.span.size:
                    self._windows.remove(window)
                self._look_ahead(file, cell)
            self._clock += stop - start
        return window, stop

    def _look_ahead(self, file: File, cell: int) -> None:
        spare = min(self._cells[file] * self._side_by_side, self._budget // 2)
        for number in range(cell + 1, cell + 1 + max(1, CELLS_AHEAD // self._side_by_side)):
            spans = self._announced.get((file, number), [])
            if spans and not self._start(spans[0], spans, spare):
                return

    def _start(self, span: Range, among: list[Range], spare: int = 0) -> _Window | None:
        """Guesses leave `spare` bytes of the budget for a window that is certainly needed."""
        if not self._make_room(span.size + spare):
            return None
        among.remove(span)
        window = _Window(span, self._clock)
        self._windows.append(window)
        threading.Thread(target=self._fill, args=[window], daemon=True).start()
        return window

    def _make_room(self, size: int) -> bool:
        def fits() -> bool:
            return sum(window.span.size for window in self._windows) + size <= self._budget

        if not fits():
            oldest = self._clock - STALE_AFTER_BUDGETS * self._budget
            self._windows = [w for w in self._windows if w.served < w.span.size * USED_UP and w.touched >= oldest]
        return fits()

    def _fill(self, window: _Window) -> None:
        content = bytearray(window.span.size)
        try:
            self._download(window.span.file, window.span.start, memoryview(content))
        except Exception as error:
            with self._lock:  # so that a retry asks again
                self._windows = [other for other in self._windows if other is not window]
            window.content.set_exception(error)
        else:
            window.content.set_result(content)

    @staticmethod
    def _copy(window: _Window, position: int, target: memoryview) -> None:
        first = position - window.span.start
        target[:] = memoryview(window.content.result())[first : first + len(target)]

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


def _holds(span: Range, file: File, offset: int) -> bool:
    return span.start <= offset < span.stop and span.file == file
