"""Counts the requests and bytes of reading a source and of validating an output, at a proxy before MinIO."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from measuring import Finding, convert, gigabytes, measure, print_table, remove, synthetic
from servers import Minio

MODELS = {"narrow": 2, "thin": 128}  # as many bytes in each, in 21 and in 1,155 tensors
SOURCES = {
    "`hf`": "",
    "`hf-bin`": "--to hf-bin",
    "`megatron`": "--to megatron",
    "`megatron-ranks`": "--to megatron-ranks --tp 2",
    "`nemo`": "--to nemo --tp 2 --tokenizer {}",
    "`meta`": "--to meta --tp 2",
    "`mindspore`": "--to mindspore",
}
WAYS = {"cached": "", "streamed": "--stream"}
MOST_GROWTH, MOST_BYTES = 2.0, 1.05


def run(folder: Path) -> Iterator[Finding]:
    models = [synthetic(folder / kind, kind, layers) for kind, layers in MODELS.items()]
    (tokenizer := folder / "tokens" / "vocab.txt").parent.mkdir()
    tokenizer.write_text("\n".join(["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]", *map(str, range(5, 1024))]))
    made, output, cache = (folder / name for name in ("made", "output", "cache"))
    growths: dict[str, float] = {}
    shares: list[float] = []

    def count(minio: Minio, options: str) -> int:
        remove(output, cache)
        minio.proxy.reset()
        command = convert(minio.url("source"), output, f"{options} --tp 8 --validate none")
        measure(command, minio.counted | {"CKPTFLOW_CACHE_DIR": str(cache)})
        shares.append(sum(minio.reads()) / 1e9 / gigabytes(made))
        return len(minio.proxy.requests)

    def lines(minio: Minio) -> Iterator[list[str]]:
        for name, options in SOURCES.items():
            counts: dict[str, list[int]] = {way: [] for way in WAYS}
            for model in models:
                remove(made)
                measure(convert(model, made, f"{options.format(shlex.quote(str(tokenizer)))} --validate none"))
                minio.remove("source")
                minio.upload(made, "source")
                for way, flag in WAYS.items():
                    counts[way].append(count(minio, flag if name == "`nemo`" else f"{flag} --to megatron-ranks"))
            growths[name] = max(many / few for few, many in counts.values())
            yield [name, *(f"{few} and {many}" for few, many in counts.values()), f"{max(shares[-4:]):.2f}"]

    def validated(minio: Minio) -> Iterator[list[str]]:
        """The source is local, so every range that is read is the output's."""
        for name, options in (SOURCES | {"`megatron`, TP 4": "--to megatron --tp 4"}).items():
            counts, per_byte = [], []
            for model in models:
                minio.proxy.reset()
                measure(convert(model, minio.url("output"), options.format(shlex.quote(str(tokenizer)))), minio.counted)
                counts.append(len(reads := minio.reads()))
                per_byte.append(sum(reads) / 1e9 / gigabytes(model))
                minio.remove("output")
            growths[f"validating {name}"] = counts[1] / counts[0]
            yield [name, f"{counts[0]} and {counts[1]}", f"{max(per_byte):.2f}"]

    with Minio(folder / "minio") as minio:
        print_table(["Source", "Requests, cached", "Requests, `--stream`", "Bytes fetched per byte"], lines(minio))
        print_table(["Output on S3", "Requests to validate it", "Bytes fetched per byte"], validated(minio))
    remove(*models, made, output, cache)
    over = ", ".join(name for name, growth in growths.items() if growth > MOST_GROWTH)
    measured = f"{min(growths.values()):.1f} to {max(growths.values()):.1f} times" + (f". Over: {over}" if over else "")
    yield Finding("Requests for 55 times the tensors in as many bytes", "at most twice as many", measured, not over)
    most = max(shares)
    yield Finding(
        "Bytes fetched for a column cut over 8 ranks", "each once, within 5%", f"{most:.2f} times", most <= MOST_BYTES
    )
