"""Times `--direct` jobs beside `cp` and transformers, in alternating runs, and prints ratios and peak memory."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

BASELINE = "cp + sync"
TRANSFORMERS = (
    "import sys, transformers;"
    "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype='auto').save_pretrained(sys.argv[2])"
)
JOBS = {
    "to megatron": "--to megatron --validate none",
    "to megatron-ranks, TP 2, PP 2": "--to megatron-ranks --tp 2 --pp 2 --validate none",
    "the same, validated": "--to megatron-ranks --tp 2 --pp 2",
    "to hf, cast to fp16": "--dtype fp16 --validate none",
}


class Run(NamedTuple):
    seconds: float
    peak_bytes: int


def commands(source: Path, output: Path) -> dict[str, list[str]]:
    paths = [str(source), str(output)]
    convert = [sys.executable, "-m", "ckptflow", "convert", *paths, "--direct"]
    return {
        BASELINE: ["cp", "-r", *paths],
        **{name: convert + options.split() for name, options in JOBS.items()},
        "transformers load + save": [sys.executable, "-c", TRANSFORMERS, *paths],
    }


def cutting(source: Path, output: Path, layers: int) -> dict[str, list[str]]:
    """Keeps half of the layers. The baseline copies a folder that holds exactly the kept bytes."""
    kept = source.with_name("kept")
    convert = [sys.executable, "-m", "ckptflow", "convert", str(source)]
    options = ["--direct", "--validate", "none", "--layers", str(layers // 2)]
    measure([*convert, str(kept), *options], kept)
    print(f"\n{size_of(kept) / 1e9:.1f} GB kept")
    return {
        BASELINE: ["cp", "-r", str(kept), str(output)],
        f"cut to {layers // 2} layers": [*convert, str(output), *options],
    }


def resharding(source: Path, output: Path) -> dict[str, list[str]]:
    """From a .nemo at TP 2 to one at TP 4. NeMo needs a tokenizer, so one with as many tokens is made up."""
    archive, tokenizer = source.with_name("archive"), source.with_name("vocab.txt")
    tokens = json.loads((source / "config.json").read_text())["vocab_size"]
    tokenizer.write_text("\n".join([*["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"], *map(str, range(5, tokens))]))
    convert = [sys.executable, "-m", "ckptflow", "convert", "--direct", "--validate", "none", "--to", "nemo"]
    measure([*convert, str(source), str(archive), "--tp", "2", "--tokenizer", str(tokenizer)], archive)
    print(f"\n{size_of(archive) / 1e9:.1f} GB in one archive")
    return {
        BASELINE: ["cp", "-r", str(archive), str(output)],
        ".nemo, TP 2 to TP 4": [*convert, str(archive), str(output), "--tp", "4"],
    }


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def compare(named: dict[str, list[str]], output: Path, rounds: int) -> None:
    timed = list(named.items())
    measure(timed[0][1], output)
    runs: dict[str, list[Run]] = defaultdict(list, {BASELINE: []})
    for turn in range(rounds):
        for name, command in reversed(timed) if turn % 2 else timed:
            runs[name].append(measure(command, output))
    report(runs)


def measure(command: list[str], output: Path) -> Run:
    """From the start of the process until its output is on disk."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        os.sync()
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
    return Run(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def report(runs: dict[str, list[Run]]) -> None:
    print(f"{'':32}{'median s':>9}{'ratio to cp + sync':>22}{'peak MB':>10}")
    for name, own in runs.items():
        ratios = [run.seconds / base.seconds for run, base in zip(own, runs[BASELINE], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        seconds, peak = statistics.median(run.seconds for run in own), max(run.peak_bytes for run in own)
        print(f"{name:32}{seconds:9.1f}{spread:>22}{peak / 1e6:10.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out"), help="on the disk to measure")
    parser.add_argument("--layers", type=int, default=6, help="an even number; 6 make 4.7 GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["convert", "cut", "nemo"], help="one of the tables")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.folder) as folder:
        source, output = Path(folder, "source"), Path(folder, "output")
        # In a process of its own, because children inherit their parent's peak memory.
        measure(
            [sys.executable, str(Path(__file__).with_name("synthetic.py")), str(source), str(options.layers)], source
        )
        size = size_of(source)
        print(f"{size / 1e9:.1f} GB of bfloat16, {options.rounds} rounds after a warm-up, {os.cpu_count()} cores")
        if options.only in (None, "convert"):
            compare(commands(source, output), output, options.rounds)
        if options.only in (None, "cut"):
            compare(cutting(source, output, options.layers), output, options.rounds)
        if options.only in (None, "nemo"):
            compare(resharding(source, output), output, options.rounds)


if __name__ == "__main__":
    main()
