"""One attempt at a recipe on one machine: its storage, its counters, and the flag that stops its threads."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from ..errors import BadInputError, StoppedError
from ..storage import Storage
from .recipe import Recipe, parse_size

Phase = Literal["check", "download", "write", "checksum", "validate", "logits", "native", "upload"]
Step = TypeVar("Step", bound=Callable[..., Any])

CACHE_DIR_VARIABLE = "CKPTFLOW_CACHE_DIR"
NATIVE_PYTHON_VARIABLE = "CKPTFLOW_NATIVE_PYTHON"
REMOTE_CODE_VARIABLE = "CKPTFLOW_TRUST_REMOTE_CODE"
UNIT_SIZE_VARIABLE = "CKPTFLOW_UNIT_SIZE"
PARALLEL_UNITS = 2  # so that one unit's download or final sync overlaps the other's writing
UNIT_SIZE = 1_000_000_000
RETRY_DELAYS = (2.0, 10.0)


def find_cache_dir(chosen: str | os.PathLike[str] | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptflow")
    return Path(os.path.expanduser(chosen or os.environ.get(CACHE_DIR_VARIABLE) or default)).resolve()


@dataclass(frozen=True)
class Trust:
    """What this machine may execute. It is never part of a recipe, so whoever submits a job cannot choose it."""

    remote_code: bool = False
    native_python: str | None = None

    @classmethod
    def of_machine(cls, remote_code: bool = False, native_python: str | os.PathLike[str] | None = None) -> "Trust":
        python = native_python or os.environ.get(NATIVE_PYTHON_VARIABLE)
        granted = os.environ.get(REMOTE_CODE_VARIABLE, "").lower() in ("1", "true", "yes")
        return cls(remote_code or granted, os.path.expanduser(python) if python else None)


class Progress:
    """Hears how a job is going, from several threads. This one ignores it all."""

    def begin(self, phase: Phase, total_bytes: int) -> None: ...

    def advance(self, phase: Phase, size: int) -> None: ...

    def finish(self, phase: Phase) -> None:
        """For a phase whose total was an estimate."""

    def say(self, message: str) -> None: ...


class Job(ExitStack):
    """Steps register their clean-up with the job, which the caller holds open in a `with` block."""

    def __init__(
        self,
        recipe: Recipe,
        cache_dir: Path,
        progress: Progress | None = None,
        unit_size: int | None = None,
        trust: Trust | None = None,
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.progress = progress or Progress()
        self.source = recipe.source  # a retry puts here the revision that its first attempt pinned
        self.lora = recipe.lora  # likewise
        self.unit_size = unit_size or _unit_size()
        self.trust = trust or Trust.of_machine()
        self.seconds: dict[str, float] = {}  # by step; steps that overlap, as writes do, count once
        self._running: Counter[str] = Counter()
        self._since: dict[str, float] = {}
        self.runs_models = True  # false where another worker runs --validate logits or native
        self.is_helper = False  # true where it has joined a job of another worker
        self.memory = parse_size(recipe.memory)
        self.started = time.monotonic()
        self.stop = threading.Event()
        self.storage = Storage(
            cache_dir,
            self._count_download,
            self.stop,
            stream=self.memory * 3 // 8 if recipe.stream else None,
            output_memory=self.memory * 3 // 8,
            say=lambda message: self.progress.say(message),  # a flow run replaces `progress`
        )
        self.storage.crcs.is_collecting = True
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

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        self._clock(step, 1)
        try:
            yield
        finally:
            self._clock(step, -1)

    def _clock(self, step: str, change: int) -> None:
        with self._counting:
            now = time.monotonic()
            elapsed = now - self._since[step] if self._running[step] else 0.0
            self.seconds[step] = self.seconds.get(step, 0.0) + elapsed
            self._since[step] = now
            self._running[step] += change

    def _count_download(self, size: int) -> None:
        with self._counting:
            self.bytes_downloaded += size
        self.progress.advance("download", size)


def timed(step: str) -> Callable[[Step], Step]:
    """Adds the time of a function, whose first argument is the job, to `job.seconds`."""

    def decorate(function: Step) -> Step:
        @wraps(function)
        def run(job: Job, /, *args: Any, **options: Any) -> Any:
            with job.timing(step):
                return function(job, *args, **options)

        return cast(Step, run)

    return decorate


def _unit_size() -> int:
    text = os.environ.get(UNIT_SIZE_VARIABLE)
    try:
        return parse_size(text) if text else UNIT_SIZE
    except ValueError as error:
        raise BadInputError(f"{UNIT_SIZE_VARIABLE} is {text}: {error}.") from None


def require_one_worker(recipe: Recipe) -> None:
    if recipe.workers > 1 and not recipe.dry_run:
        raise BadInputError(f"--workers {recipe.workers} needs a deployed job. Pass --submit, or leave it out.")
