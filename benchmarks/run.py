"""Measures ckptflow against its targets, and prints the tables of docs/performance.md."""

import argparse
import os
import tempfile
from pathlib import Path

import scale
import speed
import traffic
import training
import workers
from measuring import ckptflow, measure, print_table

from support.environment import QUIET


def main() -> None:
    parts = {
        "speed": lambda: speed.run(folder, options.layers, options.rounds, options.row, warm=options.warm),
        "depth": lambda: scale.depth(folder, options.rounds),
        "prefect": lambda: scale.prefect(folder, options.rounds),
        "deepseek": lambda: scale.deepseek(folder, options.rounds),
        "trillion": lambda: scale.trillion(folder, options.rounds),
        "training": lambda: training.speed(folder, options.layers, options.rounds, warm=options.warm),
        "ranks": lambda: training.planning(folder, options.rounds),
        "sharing": lambda: workers.sharing(folder, options.rounds),
        "resuming": lambda: workers.resuming(folder, options.rounds),
        "traffic": lambda: traffic.run(folder),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out"), help="on the disk to measure")
    parser.add_argument("--layers", type=int, default=24, help="a multiple of 8; 24 make 11 GB")
    parser.add_argument("--warm", action="store_true", help="put each source in the page cache first")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=[*parts])
    parser.add_argument("--row", nargs="+", default=[""], help="of the speed table, the rows whose names hold one")
    options = parser.parse_args()

    os.environ.update(QUIET)
    options.folder.mkdir(parents=True, exist_ok=True)
    measure(ckptflow("convert", "--help"))  # compiles the bytecode, as an install does
    print(f"{os.cpu_count()} cores; medians of {options.rounds} rounds, with their ranges")
    findings = []
    for name in options.only:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=options.folder) as scratch:
            folder = Path(scratch).resolve()
            findings += parts[name]()
    rows = [[item.what, item.target, item.measured, "yes" if item.is_met else "**no**"] for item in findings]
    print_table(["", "Target", "Measured", "Met"], rows)


if __name__ == "__main__":
    main()
