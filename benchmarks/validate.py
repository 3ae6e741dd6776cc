"""Measures the peak memory of `--validate logits` on the benchmark checkpoint, at several numbers of layers."""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import convert, gigabytes, measure, remove, synthetic

LIMIT_MB = 3000
JOBS = {"lossless": "--to megatron --tp 2", "cast": "--dtype fp16"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out"), help="needs room for the checkpoint twice")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 12], help="12 make 5.8 GB")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{'layers':>6}{'GB':>7}  {'job':10}{'seconds':>8}{'peak MB':>9}")
    peaks = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.folder) as folder:
        source, output = Path(folder, "source"), Path(folder, "output")
        for layers in options.layers:
            remove(source)
            size = gigabytes(synthetic(source, "wide", layers))
            for name, flags in JOBS.items():
                remove(output)
                run = measure(convert(source, output, f"--validate logits {flags}"))
                peaks.append(run.peak_mb)
                print(f"{layers:6}{size:7.1f}  {name:10}{run.seconds:8.1f}{run.peak_mb:9.0f}", flush=True)
    if max(peaks) > LIMIT_MB:
        sys.exit(f"The peak is above {LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
