"""Writing ranges of a local file, quickly and durably."""

import ctypes
import os
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..files import Range
from .disk import disk_errors

WRITEBACK_EVERY = 32 << 20
RELEASE_BEHIND = 256 << 20
SMALLEST_KERNEL_COPY = 1 << 20
RACE_ROUNDS = 5
WINNING_RATIO = 0.75


def reserve(path: Path, size: int) -> None:
    """Make a file of this size, keeping what it holds. Where its blocks can be reserved, writing is faster."""
    path.touch()
    os.truncate(path, size)
    # Not os.posix_fallocate, which writes to every block where the file system cannot reserve them.
    if fallocate := getattr(ctypes.CDLL(None), "fallocate64", None):
        with path.open("r+b") as stream:
            fallocate(stream.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))


def release(span: Range) -> None:
    """Take written bytes out of the page cache, so that a job reuses a few pages instead of flushing all of it."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(span.file.location, "rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), span.start, span.size, os.POSIX_FADV_DONTNEED)


class CopyRace:
    """Finds out whether `copy_file_range` beats `pwrite` between a job's source and its staging folder.

    It wins where the file system shares blocks or copies on the server. On ext4 it does not, since the bytes
    have been read for hashing anyway. So the first few untouched ranges are timed both ways.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._lock = threading.Lock()
        self._paces: dict[bool, list[float]] = {True: [], False: []}
        self._verdict: bool | None = None if hasattr(os, "copy_file_range") else False

    def use_kernel(self) -> bool:
        return len(self._paces[True]) <= len(self._paces[False]) if self._verdict is None else self._verdict

    def record(self, kernel: bool, seconds_per_byte: float) -> None:
        with self._lock:
            if self._verdict is None:
                self._paces[kernel].append(seconds_per_byte)
                if min(map(len, self._paces.values())) >= RACE_ROUNDS:
                    copying, writing = (statistics.median(self._paces[way]) for way in (True, False))
                    self._verdict = copying < writing * WINNING_RATIO

    def give_up(self) -> None:
        self._verdict = False


class FileWriter:
    """Writes into a file that exists. Several writers can work on different ranges of it.

    One that `keeps_pages` leaves what it wrote in the page cache, for a reader who will `release` it.
    """

    def __init__(self, path: Path, race: CopyRace, *, keeps_pages: bool = False) -> None:
        self._path = path
        self._release_behind = 0 if keeps_pages else RELEASE_BEHIND
        self._race = race
        self._unflushed_from: int | None = None
        with disk_errors("write", path):
            self._descriptor = os.open(path, os.O_WRONLY)

    def write(self, offset: int, data: memoryview, origin: Range | None = None) -> None:
        """`origin` is the source range that holds these same bytes, if there is one."""
        with disk_errors("write", self._path):
            if origin and origin.size >= SMALLEST_KERNEL_COPY and os.path.isabs(origin.file.location):
                kernel, started = self._race.use_kernel(), self._race.clock()
                if not (kernel and self._copy(offset, origin)):
                    self._write(offset, data)
                self._race.record(kernel, (self._race.clock() - started) / origin.size)
            else:
                self._write(offset, data)
            self._start_writeback(offset, offset + len(data))

    def sync(self) -> None:
        with disk_errors("write", self._path):
            os.fsync(self._descriptor)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1

    def _write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], offset + done)

    def _copy(self, offset: int, origin: Range) -> bool:
        done = 0
        try:
            with open(origin.file.location, "rb", buffering=0) as source:
                while count := os.copy_file_range(
                    source.fileno(), self._descriptor, origin.size - done, origin.start + done, offset + done
                ):
                    done += count
        except OSError:
            done = 0  # not supported here; a real fault comes back in the plain write
        if done < origin.size:
            self._race.give_up()
        return done == origin.size

    def _start_writeback(self, start: int, stop: int) -> None:
        """Let the disk work while the next blocks are made, so that the final sync has little left to do."""
        if self._unflushed_from is None:
            self._unflushed_from = start
        if stop - self._unflushed_from >= WRITEBACK_EVERY and hasattr(os, "posix_fadvise"):
            # This advice starts writing dirty pages, without waiting. Reaching back releases the clean ones.
            first = max(0, self._unflushed_from - self._release_behind)
            os.posix_fadvise(self._descriptor, first, stop - first, os.POSIX_FADV_DONTNEED)
            self._unflushed_from = stop
