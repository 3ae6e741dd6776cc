"""Terminal output: progress on standard error, and summaries on standard output."""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, Self

from pydantic import BaseModel
from rich import progress as bars
from rich.console import Console

from ..errors import human_size, printable
from ..pipeline.job import Phase, Progress

LOG_EVERY_SECONDS = 15


def print_rows(headline: str, rows: list[tuple[str, str]]) -> None:
    """Plain lines that are never wrapped, so that paths and flags can be copied. A repeated label is left out."""
    print(printable(headline))
    width, previous = max((len(label) for label, _ in rows), default=0), None
    for label, text in rows:
        print(f"  {'' if label == previous else label:{width}}  {printable(text)}")
        previous = label


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Plain lines that are never wrapped, so that ids and paths can be copied. An empty column is left out."""
    filled = [any(row[at] for row in rows) for at in range(len(heading))]
    lines = [[*compress(map(printable, row), filled)] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_json(content: Mapping[str, Any] | BaseModel) -> None:
    """In ASCII, since pydantic's own JSON lets some escape codes through."""
    content = json.loads(content.model_dump_json()) if isinstance(content, BaseModel) else content
    print(json.dumps(content, indent=2))


class ProgressBars(Progress):
    """A bar per phase, with bytes, rate and time left. In a log file, a line now and then stands in for them."""

    def __init__(self, label: str | None = None) -> None:
        """With a `label`, the command has one phase, and that is its name."""
        self._label = label
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.DownloadColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._tasks: dict[Phase, bars.TaskID] = {}
        self._logged = time.monotonic()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._tasks:
            self._bars.stop()

    def begin(self, phase: Phase, total_bytes: int) -> None:
        if phase in self._tasks and total_bytes:
            self._bars.reset(self._tasks[phase], total=total_bytes)
        elif total_bytes:
            self._logged = time.monotonic()
            self._bars.start()
            self._tasks[phase] = self._bars.add_task(self._label or phase, total=total_bytes)

    def advance(self, phase: Phase, size: int) -> None:
        if phase not in self._tasks:
            return
        self._bars.advance(self._tasks[phase], size)
        with self._lock:
            if time.monotonic() - self._logged > LOG_EVERY_SECONDS and not self._console.is_terminal:
                self._logged = time.monotonic()
                self.say("; ".join(_log_line(task) for task in self._bars.tasks if not task.finished) or "finishing")

    def finish(self, phase: Phase) -> None:
        for task in self._bars.tasks:
            if task.id == self._tasks.get(phase):
                self._bars.update(task.id, completed=task.total)

    def say(self, message: str) -> None:
        self._console.print(printable(message))


def _log_line(task: bars.Task) -> str:
    left = f", {task.time_remaining:.0f} s left" if task.time_remaining else ""
    done = f"{human_size(task.completed)} of {human_size(task.total or 0)}"
    return f"{task.description} {done}, {human_size(task.speed or 0)}/s{left}"
