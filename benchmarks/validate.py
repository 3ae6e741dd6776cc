"""Measures the peak memory of `--validate logits` on the benchmark checkpoint, at several numbers of layers."""

import argparse
import sys
import tempfile
from pathlib import Path

from convert import measure

LIMIT = 3e9
JOBS = {"lossless": "--to megatron --tp 2", "cast": "--dtype fp16"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out"), help="needs room for the checkpoint twice")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 12], help="12 make 7.3 GB")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{'layers':>6}{'GB':>7}  {'job':10}{'seconds':>8}{'peak MB':>9}")
    peaks = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.folder) as folder:
        source, output = Path(folder, "source"), Path(folder, "output")
        for layers in options.layers:
            measure([sys.executable, str(Path(__file__).with_name("synthetic.py")), str(source), str(layers)], source)
            size = sum(file.stat().st_size for file in source.iterdir())
            command = [sys.executable, "-m", "ckptflow", "convert", str(source), str(output), "--direct"]
            for name, flags in JOBS.items():
                run = measure([*command, "--validate", "logits", *flags.split()], output)
                peaks.append(run.peak_bytes)
                print(
                    f"{layers:6}{size / 1e9:7.1f}  {name:10}{run.seconds:8.1f}{run.peak_bytes / 1e6:9.0f}", flush=True
                )
    if max(peaks) > LIMIT:
        sys.exit(f"The peak is above {LIMIT / 1e9:.0f} GB.")


if __name__ == "__main__":
    main()
