"""One attempt at a recipe on one machine: its storage, its counters, and the flag that stops its threads."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from ..errors import StoppedError
from ..storage import Storage
from .recipe import Recipe, parse_size

Phase = Literal["check", "download", "write", "checksum", "validate"]

CACHE_DIR_VARIABLE = "CKPTFLOW_CACHE_DIR"
PARALLEL_UNITS = 2  # so that one unit's download or final sync overlaps the other's writing
UNIT_SIZE = 1_000_000_000
RETRY_DELAYS = (2.0, 10.0)


def find_cache_dir(chosen: str | os.PathLike[str] | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptflow")
    return Path(chosen or os.environ.get(CACHE_DIR_VARIABLE) or default).expanduser().resolve()


class Progress:
    """Hears how a job is going, from several threads. This one ignores it all."""

    def begin(self, phase: Phase, total_bytes: int) -> None: ...

    def advance(self, phase: Phase, size: int) -> None: ...

    def say(self, message: str) -> None: ...


class Job(ExitStack):
    """Steps register their clean-up with the job, which the caller holds open in a `with` block."""

    def __init__(
        self, recipe: Recipe, cache_dir: Path, progress: Progress | None = None, unit_size: int = UNIT_SIZE
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.progress = progress or Progress()
        self.unit_size = unit_size
        self.memory = parse_size(recipe.memory)
        self.started = time.monotonic()
        self.stop = threading.Event()
        self.storage = Storage(cache_dir, self._count_download, self.stop)
        self.bytes_downloaded = 0
        self._counting = threading.Lock()

    def advance(self, phase: Phase, size: int) -> None:
        """Report progress. Long loops call this often, so it is also where they learn to stop."""
        if self.stop.is_set():
            raise StoppedError("The job was stopped.")
        self.progress.advance(phase, size)

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        """Goes inside the `with` of a thread pool, so that a failure does not wait for the other threads' work."""
        try:
            yield
        except BaseException:
            self.stop.set()
            raise

    def _count_download(self, size: int) -> None:
        with self._counting:
            self.bytes_downloaded += size
        self.progress.advance("download", size)
