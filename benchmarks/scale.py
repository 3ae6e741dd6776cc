"""What must not grow with the model, or must grow no faster: memory, time, start-up, planning and Prefect's cost."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from measuring import (
    Command,
    Finding,
    Run,
    alternate,
    ckptflow,
    convert,
    gigabytes,
    measure,
    median_seconds,
    peak_mb,
    remove,
    set_page_cache,
    synthetic,
)
from servers import prefect_server

RANKS = "--to megatron-ranks --tp 4 --pp 2"
SAME_MEMORY = 1.1  # allocators and threads make equal jobs differ by a few percent
UNITS = 100


def _into(output: Path, command: Command, environment: Mapping[str, str] | None = None) -> Run:
    remove(output)
    return measure(command, environment)


def depth(folder: Path, rounds: int) -> Iterator[Finding]:
    output = folder / "output"
    few, many = (synthetic(folder / f"layers-{layers}", "narrow", layers) for layers in (10, 100))
    for source in (few, many):
        set_page_cache(source, warm=True)
    commands = {
        "few": convert(few, output, RANKS),
        "many": convert(many, output, RANKS),
        "bounded": convert(few, output, f"{RANKS} --memory 64MB"),
        "planned": convert(few, output, f"{RANKS} --dry-run"),
    }
    runs = alternate({name: partial(_into, output, command) for name, command in commands.items()}, rounds)
    peaks = {name: peak_mb(own) for name, own in runs.items()}
    sizes = f"{gigabytes(few):.1f} and {gigabytes(many):.1f} GB"
    measured = f"{peaks['few']:.0f} and {peaks['many']:.0f} MB, for {sizes}"
    is_flat = peaks["many"] <= SAME_MEMORY * peaks["few"]
    yield Finding("Peak memory at 10 and at 100 layers", "the same, within 10%", measured, is_flat)
    buffers = peaks["bounded"] - peaks["planned"]
    yield Finding("`--memory 64MB`", "64 MB above a dry run", f"{buffers:.0f} MB above", buffers <= 64)
    slower = median_seconds(runs["many"]) / median_seconds(runs["few"])
    yield Finding("Time at ten times the layers", "11 times", f"{slower:.1f} times", slower <= 11)

    starts = {"`--help`": (ckptflow("--help"), 0.5), "`inspect` of a local model": (ckptflow("inspect", many), 1)}
    for what, (command, limit) in starts.items():
        seconds = median_seconds(measure(command) for _ in range(2 * rounds + 1))
        yield Finding(what, f"{limit} s", f"{seconds:.2f} s", seconds <= limit)
    remove(few, many, output)


def deepseek(folder: Path, rounds: int) -> Iterator[Finding]:
    source = synthetic(folder / "deepseek", "deepseek")
    command = convert(source, folder / "output", "--dry-run --to megatron --dtype bf16 --ep 8")
    runs = [measure(command) for _ in range(rounds)]
    what = f"Dry run of DeepSeek-V3 to `megatron`, bf16, EP 8 ({_extent(source)})"
    seconds, peak = median_seconds(runs), peak_mb(runs)
    yield Finding(what, "15 s, 600 MB", f"{seconds:.1f} s, {peak:.0f} MB", seconds <= 15 and peak <= 600)
    remove(source)


def trillion(folder: Path, rounds: int) -> Iterator[Finding]:
    source = synthetic(folder / "kimi", "kimi", 61)

    def dry_run(to: str, tp: int) -> Run:
        return measure(convert(source, folder / "output", f"--dry-run --to {to} --dtype bf16 --tp {tp} --ep 16"))

    for to in ("megatron", "megatron-ranks", "bridge"):
        runs = [dry_run(to, 8) for _ in range(rounds)]
        what = f"Dry run of Kimi K2 to `{to}`, bf16, TP 8, EP 16 ({_extent(source)})"
        seconds, peak = median_seconds(runs), peak_mb(runs)
        yield Finding(what, "15 s, 400 MB", f"{seconds:.1f} s, {peak:.0f} MB", seconds <= 15 and peak <= 400)
    peaks = [peak_mb([dry_run("megatron", tp)]) for tp in (1, 8, 64)]
    measured = "{:.0f}, {:.0f} and {:.0f} MB".format(*peaks)
    yield Finding("Its peak memory to `megatron` at TP 1, 8 and 64", "400 MB at each", measured, max(peaks) <= 400)
    remove(source)


def _extent(source: Path) -> str:
    tensors = len(json.loads((source / "model.safetensors.index.json").read_text())["weight_map"])
    return f"{tensors:,} tensors, {gigabytes(source):,.0f} GB"


def prefect(folder: Path, rounds: int) -> Iterator[Finding]:
    """The same tiny job with and without Prefect, as one unit and as many."""
    source, output = synthetic(folder / "thin", "thin", 8), folder / "output"
    job = ckptflow("convert", source, output)
    cuts = {"one": {}, "many": {"CKPTFLOW_UNIT_SIZE": str(int(gigabytes(source) * 1e9 / UNITS))}}
    with prefect_server(folder / "prefect") as server:
        contenders = {
            f"{cut} {way}": partial(_into, output, [*job, *flags], server | settings)
            for cut, settings in cuts.items()
            for way, flags in (("direct", ["--direct"]), ("flow", []))
        }
        contenders["many flow"]()
        units = len(json.loads((output / "ckptflow.json").read_text())["files"]["model.safetensors"]["parts"])
        seconds = {name: median_seconds(runs) for name, runs in alternate(contenders, rounds).items()}
    one, many = (seconds[f"{cut} flow"] - seconds[f"{cut} direct"] for cut in cuts)
    each = (many - one) / (units - 1)
    measured = f"{one:.1f} s plus {each:.3f} s a unit"
    yield Finding("Prefect's cost on a running server", "8 s plus 0.1 s a unit", measured, one <= 8 and each <= 0.1)
    remove(source, output)
