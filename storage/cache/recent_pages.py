"""The recent pages of streamed files whose bytes are read again and again, as an adapter's are for each block."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from ..files import File, Range

PAGE = 1 << 18
LEAST_MEMORY = 16 << 20


class Revisited:
    def __init__(self, read: Callable[[File, int, memoryview], None], memory: int) -> None:
        self.files: set[File] = set()
        self._read, self._most_pages = read, max(memory, LEAST_MEMORY) // PAGE
        self._pages: OrderedDict[tuple[File, int], bytearray] = OrderedDict()
        self._lock = threading.Lock()

    def first_reads(self, ranges: Iterable[Range]) -> Iterator[Range]:
        """What reading these will ask of the server."""
        with self._lock:
            seen = set(self._pages)
        for file, start, stop in ranges:
            if file not in self.files:
                yield Range(file, start, stop)
                continue
            for number in range(start // PAGE, (stop - 1) // PAGE + 1):
                if (file, number) not in seen:
                    seen.add((file, number))
                    yield Range(file, number * PAGE, min((number + 1) * PAGE, file.size))

    def read_into(self, file: File, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            number, start = divmod(offset, PAGE)
            part = memoryview(self._page(file, number))[start : start + len(buffer)]
            buffer[: len(part)] = part
            offset, buffer = offset + len(part), buffer[len(part) :]

    def _page(self, file: File, number: int) -> bytearray:
        with self._lock:  # held while reading, since the other threads want the same page
            if (file, number) not in self._pages:
                page = bytearray(min(PAGE, file.size - number * PAGE))
                self._read(file, number * PAGE, memoryview(page))
                self._pages[file, number] = page
                if len(self._pages) > self._most_pages:
                    self._pages.popitem(last=False)
            self._pages.move_to_end((file, number))
            return self._pages[file, number]
