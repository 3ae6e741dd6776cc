"""Each path through ckptflow, beside a copy of as many bytes and the tools that people use in its place."""

import json
import shlex
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from measuring import (
    Command,
    Finding,
    Run,
    alternate,
    convert,
    gigabytes,
    measure,
    peak_mb,
    print_table,
    remove,
    script,
    set_page_cache,
    synthetic,
)
from servers import Minio

COPY, PLAIN, VALIDATED, PEER = "copy", "plain", "validated", "peer"
UNCHECKED = "--validate none"
RANKS = "--to megatron-ranks --tp 4 --pp 2"
CACHES = {"warm": True, "cold": False}


@dataclass
class Row:
    """`contenders` take whether the page cache is warm. `runs` are by the state of that cache."""

    name: str
    size: float
    contenders: dict[str, Callable[[bool], Run]]
    peer: str = ""
    computes: bool = False
    quantises: bool = False
    limit: float | None = None  # unvalidated, if it has a target of its own
    runs: dict[str, dict[str, list[Run]]] = field(default_factory=dict)

    def time(self, rounds: int) -> None:
        for cache, warm in CACHES.items():
            self.runs[cache] = alternate({name: partial(run, warm) for name, run in self.contenders.items()}, rounds)

    def ratios(self, cache: str, name: str, to: str = COPY) -> list[float]:
        runs = self.runs[cache]
        return [own.seconds / other.seconds for own, other in zip(runs[name], runs[to], strict=True)]

    def shown(self, cache: str, name: str) -> str:
        if name not in self.contenders:
            return ""
        ratios = self.ratios(cache, name)
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"

    def peak(self, *names: str) -> float:
        return peak_mb(run for runs in self.runs.values() for name in names for run in runs.get(name, ()))


class Paths:
    """Makes each row's source when its turn comes, so that the disk holds few at once."""

    def __init__(self, folder: Path, layers: int) -> None:
        self._folder, self._layers = folder, layers
        self._model = synthetic(folder / "model", "wide", layers)
        self._other, self._output = folder / "other", folder / "output"

    def rows(self) -> Iterator[Row]:
        model, kept = self._model, str(self._layers)
        deeper = synthetic(self._other, "wide", 2 * self._layers)
        yield self._row("truncate", deeper, f"--layers {kept}", peer=("safetensors", kept))
        yield self._row("HF to HF", model, "", peer=("transformers",))
        yield self._row("HF to `megatron`", model, "--to megatron", peer=("distributed_checkpoint",))
        yield self._row("HF to `megatron-ranks`, TP 4, PP 2", model, RANKS)
        yield self._row("HF to `nemo`", model, self._to_nemo())
        yield self._row("HF to `meta`", model, "--to meta")
        yield self._row("HF to `mindspore`", model, "--to mindspore")
        yield self._row("HF to `gguf`", model, "--to gguf")
        for kind in ("q8_0", "q4_0"):
            yield self._row(f"quantise to `{kind}`", model, f"--to gguf --quantize {kind}", peer=("gguf", kind.upper()))
        for scheme in ("fp8", "fp8-channel"):
            yield self._row(f"quantise to `{scheme}`", model, f"--quantize {scheme}", peer=("torch", scheme))
        yield self._row("`megatron-ranks` to HF", self._made(RANKS), "--to hf", self._other)
        yield self._row("`.nemo`, TP 2 to TP 4", self._made(f"{self._to_nemo()} --tp 2"), "--tp 4", self._other)
        yield self._row("bf16 to fp16", model, "--dtype fp16")
        remove(self._other)
        yield self._row("FP8 to bf16", synthetic(self._other, "fp8", self._layers), "--dtype bf16")
        remove(self._other)
        packed = synthetic(self._other, "mxfp4", self._layers)
        measure(convert(packed, plain := self._folder / "plain", f"--dtype bf16 {UNCHECKED}"))
        yield self._row("MXFP4 to bf16", packed, "--dtype bf16", plain)
        remove(self._other, self._output, plain)
        hybrid = synthetic(self._other, "hybrid", self._layers)
        yield replace(self._row("hybrid MoE to `bridge`, EP 2", hybrid, "--to bridge --ep 2", hybrid), limit=1.5)
        remove(self._other, self._output)
        saved = self._training_run()
        row = self._row("`--optimizer`, TP 2, DP 2 to TP 1, PP 2", saved, "--optimizer --tp 1 --pp 2", saved)
        yield replace(row, limit=1.25)
        remove(self._other, self._output)

    def s3_rows(self) -> Iterator[Row]:
        cache, scratch = self._folder / "cache", self._folder / "scratch"
        model = synthetic(self._other, "wide", self._layers // 3)  # the server makes these runs the slowest
        with Minio(self._folder / "minio") as minio:
            source, output = minio.upload(model, "source"), minio.url("output")

            def timed(command: Command, warm: bool) -> Run:
                minio.remove("output")
                remove(cache, scratch)
                set_page_cache(minio.data / "source", warm=warm)
                return measure(command, minio.settings | {"CKPTFLOW_CACHE_DIR": str(cache)})

            commands = {COPY: script("peers.py", "s3fs", source, output, scratch)}
            commands |= _both_levels(source, output, "--to megatron --stream")
            contenders = {name: partial(timed, command) for name, command in commands.items()}
            yield Row("S3 to S3, `megatron`, `--stream`", gigabytes(model), {**contenders})

    def _made(self, options: str) -> Path:
        remove(self._other)
        measure(convert(self._model, self._other, f"{options} {UNCHECKED}"))
        return self._other

    def _training_run(self) -> Path:
        """Of a narrower model, since the state is six times the weights."""
        model, ranks = synthetic(self._folder / "narrow", "narrow", max(self._layers // 3, 1) * 2), self._output
        for to, folder in {"megatron": self._other, "megatron-ranks": ranks}.items():
            measure(convert(model, folder, f"--to {to} --tp 2 {UNCHECKED}"))
        measure(script("optimizer_state.py", self._other, ranks))
        remove(model, ranks)
        return self._other

    def _to_nemo(self) -> str:
        """NeMo needs a tokenizer, so one with as many tokens as the model is made up."""
        count = json.loads((self._model / "config.json").read_text())["vocab_size"]
        tokens = ["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]", *map(str, range(5, count))]
        (self._folder / "vocab.txt").write_text("\n".join(tokens))
        return f"--to nemo --tokenizer {shlex.quote(str(self._folder / 'vocab.txt'))}"

    def _row(
        self, name: str, source: Path, options: str, copied: Path | None = None, peer: tuple[str, ...] = ()
    ) -> Row:
        """`copied` is a folder of the output's size, if the model is not."""
        copied, output = copied or self._model, self._output

        def timed(read: Path, command: Command, warm: bool) -> Run:
            remove(output)
            set_page_cache(read, warm=warm)
            return measure(command)

        commands = _both_levels(source, output, options)
        commands |= {PEER: script("peers.py", peer[0], source, output, *peer[1:])} if peer else {}
        contenders = {COPY: partial(timed, copied, ["cp", "-r", copied, output])}
        contenders |= {kind: partial(timed, source, command) for kind, command in commands.items()}
        return Row(
            name,
            gigabytes(copied),
            {**contenders},
            "".join(peer[:1]),
            computes="--dtype" in options,
            quantises="--quantize" in options,
        )


def _both_levels(source: str | Path, output: str | Path, options: str) -> dict[str, Command]:
    return {PLAIN: convert(source, output, f"{options} {UNCHECKED}"), VALIDATED: convert(source, output, options)}


def run(folder: Path, layers: int, rounds: int, only: list[str]) -> list[Finding]:
    """`only` has parts of the names of the rows to time."""
    paths, rows = Paths(folder, layers), list[Row]()

    def lines() -> Iterator[list[str]]:
        for make in (paths.rows, paths.s3_rows):
            for row in make():
                if any(part in row.name for part in only):
                    row.time(rounds)
                    rows.append(row)
                    yield _line(row)

    levels = [f"{level}, {cache}" for level in ("Unvalidated", "Validated") for cache in CACHES]
    print_table(["Path", "GB", "Copy: warm, cold", *levels, "Peak MB"], lines())
    peers = [
        [row.peer, row.name, *(row.shown(cache, PEER) for cache in CACHES), f"{row.peak(PEER):,.0f}"]
        for row in rows
        if row.peer
    ]
    print_table(["Peer", "Beside", "Warm", "Cold", "Peak MB"], peers)
    return list(_findings(rows))


def _line(row: Row) -> list[str]:
    copy = ", ".join(f"{statistics.median(run.seconds for run in runs[COPY]):.1f} s" for runs in row.runs.values())
    ratios = [row.shown(cache, level) for level in (PLAIN, VALIDATED) for cache in CACHES]
    return [row.name, f"{row.size:.1f}", copy, *ratios, f"{row.peak(PLAIN, VALIDATED):.0f}"]


def _findings(rows: list[Row]) -> Iterator[Finding]:
    quantising, others = ([row for row in rows if row.quantises == quantises] for quantises in (True, False))
    moving, computing = (
        [row for row in others if row.computes == computes and not row.limit] for computes in (False, True)
    )
    for what, chosen, level, limit in (
        ("Byte-moving rows, `--validate none`", moving, PLAIN, 1.15),
        ("The same, validated", moving, VALIDATED, 1.7),
        ("Cast and dequantising rows, `--validate none`", computing, PLAIN, 1.5),
        ("Quantising rows, `--validate none`", quantising, PLAIN, 2),
        *((f"{row.name}, `--validate none`", [row], PLAIN, row.limit) for row in rows if row.limit),
    ):
        medians = [(statistics.median(row.ratios(cache, level)), row.name) for row in chosen for cache in CACHES]
        if medians:
            over = "; ".join(dict.fromkeys(name for ratio, name in medians if ratio > limit))
            measured = f"{min(medians)[0]:.2f} to {max(medians)[0]:.2f}" + (f". Over: {over}" if over else "")
            yield Finding(what, f"{limit} times the copy", measured, not over)
    for row in (row for row in rows if row.peer == "transformers"):
        faster = min(statistics.median(row.ratios(cache, PEER, to=PLAIN)) for cache in CACHES)
        smaller = row.peak(PEER) / row.peak(PLAIN)
        measured = f"{faster:.1f} times as fast, in 1/{smaller:.0f}"
        target = "twice as fast, in 1/10 of the memory"
        yield Finding("Against transformers' load and save", target, measured, faster >= 2 and smaller >= 10)
    if gains := [statistics.median(row.ratios(cache, PEER, to=PLAIN)) for row in quantising for cache in CACHES]:
        measured = f"{min(gains):.1f} to {max(gains):.1f} times as fast"
        yield Finding("Quantising, against the peers", "twice as fast", measured, min(gains) >= 2)
    if rows:
        peak = max(row.peak(PLAIN, VALIDATED) for row in rows)
        yield Finding("Peak memory of any row", "300 MB", f"{peak:.0f} MB", peak <= 300)
