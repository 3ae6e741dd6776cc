"""Exporting training runs: beside the copy and each framework's own merger, and a dry run of very many ranks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from measuring import (
    HERE,
    Finding,
    convert,
    gigabytes,
    measure,
    median_seconds,
    peak_mb,
    print_table,
    remove,
    script,
)
from speed import COPY, PEER, PLAIN, SHALLOWER, UNCHECKED, Row, timed

from support.oracles import python_for

RUNS = {"ZeRO 3": ("zero3", "zero_to_fp32"), "FSDP2": ("fsdp2", "dcp_to_torch_save")}
RANKS, MANY_RANKS, ALL_LAYERS = 8, 1024, 32


def _made(folder: Path, kind: str, layers: int, ranks: int) -> Path:
    remove(folder)
    measure(script("sharded.py", folder, kind, str(layers), str(ranks)))
    return folder


def speed(folder: Path, layers: int, rounds: int, *, warm: bool) -> Iterator[Finding]:
    exported, output, lines, run = folder / "exported", folder / "output", [], partial(timed, warm=warm)
    for name, (kind, peer) in RUNS.items():
        source = _made(folder / "run", kind, layers // SHALLOWER, RANKS)
        measure(convert(source, exported, UNCHECKED))
        contenders = {
            COPY: partial(run, exported, output, ["cp", "-r", exported, output]),
            PLAIN: partial(run, source, output, convert(source, output, UNCHECKED)),
            PEER: partial(run, source, output, [python_for("training"), HERE / "peers.py", peer, source, output]),
        }
        row = Row(gigabytes(exported), contenders).time(rounds)
        remove(exported)
        ours, theirs = ([row.shown(who), f"{row.peak(who):,.0f}"] for who in (PLAIN, PEER))
        lines.append([name, f"{row.size:.1f}", *ours, f"`{peer}`", *theirs])
        ratio, gain = row.ratio(PLAIN), row.ratio(PEER, to=PLAIN)
        yield Finding(
            f"{name} at {RANKS} ranks, unvalidated",
            "1.25 times the copy, 300 MB, ahead of its merger",
            f"{ratio:.2f}, {row.peak(PLAIN):.0f} MB, {gain:.1f} times as fast",
            ratio <= 1.25 and row.peak(PLAIN) <= 300 and gain > 1,
        )
    print_table(["Run", "GB", "Times the copy", "Peak MB", "Merger", "Times the copy", "Peak MB"], lines)


def planning(folder: Path, rounds: int) -> Iterator[Finding]:
    for name, kind in {"ZeRO 3": "zero3", "FSDP2, with Adam's state in its index": "fsdp2-adam"}.items():
        source = _made(folder / "run", kind, ALL_LAYERS, MANY_RANKS)
        runs = [measure(convert(source, folder / "output", "--dry-run")) for _ in range(rounds)]
        seconds, peak = median_seconds(runs), peak_mb(runs)
        what = f"Dry run of a 7B Llama at {MANY_RANKS:,} ranks: {name}"
        yield Finding(what, "30 s, 600 MB", f"{seconds:.1f} s, {peak:.0f} MB", seconds <= 30 and peak <= 600)
