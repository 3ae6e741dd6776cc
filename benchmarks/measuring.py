"""Times a command as a whole process, until its output is on disk."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent

Command = list[str | Path]


class Run(NamedTuple):
    seconds: float
    peak_mb: float


class Finding(NamedTuple):
    """A line of the table of targets."""

    what: str
    target: str
    measured: str
    is_met: bool


def ckptflow(*arguments: str | Path) -> Command:
    return [sys.executable, "-m", "ckptflow", *arguments]


def convert(source: str | Path, destination: str | Path, options: str = "") -> Command:
    return ckptflow("convert", source, destination, "--direct", *shlex.split(options))


def script(name: str, *arguments: str | Path) -> Command:
    return [sys.executable, HERE / name, *arguments]


def synthetic(folder: Path, kind: str, layers: int = 0) -> Path:
    measure(script("synthetic.py", folder, kind, str(layers)))
    return folder


def measure(command: Command, environment: Mapping[str, str] | None = None) -> Run:
    """Through a small process between, because a child inherits its parent's peak memory."""
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    launcher: Command = [sys.executable, "-S", __file__, *command]
    done = subprocess.run(launcher, capture_output=True, text=True, env=settings | dict(environment or {}))
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return Run(*map(float, done.stdout.split()))


def alternate(contenders: Mapping[str, Callable[[], Run]], rounds: int) -> dict[str, list[Run]]:
    """Each round runs them all, in the opposite order to the round before."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in reversed(runs) if turn % 2 else runs:
            runs[name].append(contenders[name]())
    return runs


def median_seconds(runs: Iterable[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def peak_mb(runs: Iterable[Run]) -> float:
    return max(run.peak_mb for run in runs)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in files_in(folder)) / 1e9


def remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def set_page_cache(folder: Path, *, warm: bool) -> None:
    os.sync()
    buffer = bytearray(4 << 20)
    for path in files_in(folder):
        with path.open("rb", buffering=0) as stream:
            while warm and stream.readinto(buffer):
                pass
            if not warm:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def print_table(heads: list[str], rows: Iterable[Iterable[str]]) -> None:
    print("\n| " + " | ".join(heads) + " |\n|" + "---|" * len(heads), flush=True)
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def _launch(command: list[str]) -> None:
    os.sync()
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    os.sync()
    print(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6)
    sys.exit(status != 0)


if __name__ == "__main__":
    _launch(sys.argv[1:])
