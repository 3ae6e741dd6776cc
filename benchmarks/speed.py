"""Each path through ckptflow, beside a copy of as many bytes and the tools that people use in its place."""

import shlex
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from measuring import (
    Command,
    Finding,
    Run,
    alternate,
    convert,
    gigabytes,
    measure,
    median_seconds,
    peak_mb,
    print_table,
    remove,
    script,
    set_page_cache,
    synthetic,
)
from servers import Minio
from synthetic import WIDE

COPY, PLAIN, VALIDATED, PEER = "copy", "plain", "validated", "peer"
UNCHECKED = "--validate none"
RANKS = "--to megatron-ranks --tp 4 --pp 2"
COLUMN_CUT = "--to megatron-ranks --tp 4"
SHALLOWER = 4  # rows that compute are slower, so start-up weighs less on them


class Group(NamedTuple):
    """The most times the copy that its rows may take, by level."""

    name: str
    limits: dict[str, float]


MOVING = Group("Byte-moving rows", {PLAIN: 1.05, VALIDATED: 1.15})
COMPUTING = Group("Cast, FP8 and LoRA rows", {PLAIN: 1.15, VALIDATED: 1.4})
QUANTISING = Group("Quantising rows", {PLAIN: 2})
MXFP4, HYBRID, OPTIMIZER = (
    Group("MXFP4", {PLAIN: 1.5}),
    Group("A hybrid MoE", {PLAIN: 1.5}),
    Group("`--optimizer`", {PLAIN: 1.25}),
)


@dataclass
class Row:
    size: float
    contenders: Mapping[str, Callable[[], Run]]
    peer: str = ""
    runs: dict[str, list[Run]] = field(default_factory=dict)

    def time(self, rounds: int) -> "Row":
        self.runs = alternate(self.contenders, rounds)
        return self

    def ratios(self, name: str, to: str = COPY) -> list[float]:
        return [own.seconds / other.seconds for own, other in zip(self.runs[name], self.runs[to], strict=True)]

    def ratio(self, name: str, to: str = COPY) -> float:
        return statistics.median(self.ratios(name, to))

    def shown(self, name: str) -> str:
        return f"{self.ratio(name):.2f} ({min(self.ratios(name)):.2f}-{max(self.ratios(name)):.2f})"

    def peak(self, *names: str) -> float:
        return peak_mb(run for name in names for run in self.runs[name])


def timed(read: Path, output: Path, command: Command, *, warm: bool) -> Run:
    remove(output)
    set_page_cache(read, warm=warm)
    return measure(command)


class Paths(ExitStack):
    """Makes a row's source when its turn comes, so that the disk holds few at once."""

    def __init__(self, folder: Path, layers: int, *, warm: bool) -> None:
        super().__init__()
        self._folder, self._layers, self._warm = folder, layers, warm
        self._other, self._output = folder / "other", folder / "output"

    def rows(self) -> Iterator[tuple[str, Group, Callable[[], Row]]]:
        deep, shallow = partial(self._from_model, self._layers), partial(self._from_model, self._layers // SHALLOWER)
        yield "truncate", MOVING, self._truncated
        yield "HF to HF", MOVING, partial(deep, "", ("transformers",))
        yield "HF to `megatron`", MOVING, partial(deep, "--to megatron", ("distributed_checkpoint",))
        yield "HF to `megatron-ranks`, TP 4, PP 2", MOVING, partial(deep, RANKS)
        yield "HF to `nemo`", MOVING, partial(deep, self._to_nemo())
        for to in ("meta", "mindspore", "gguf"):
            yield f"HF to `{to}`", MOVING, partial(deep, f"--to {to}")
        yield "`megatron-ranks` to HF", MOVING, partial(self._from_made, RANKS, "--to hf")
        yield "`.nemo`, TP 2 to TP 4", MOVING, partial(self._from_made, f"{self._to_nemo()} --tp 2", "--tp 4")
        for name, cut in {"": "", ", TP 4": COLUMN_CUT}.items():
            yield f"bf16 to fp16{name}", COMPUTING, partial(shallow, f"--dtype fp16 {cut}")
            yield f"FP8 to bf16{name}", COMPUTING, partial(self._from_kind, "fp8", f"--dtype bf16 {cut}")
            yield f"LoRA of rank 16{name}", COMPUTING, partial(self._merged, cut)
        for kind in ("q8_0", "q4_0"):
            yield (
                f"quantise to `{kind}`",
                QUANTISING,
                partial(shallow, f"--to gguf --quantize {kind}", ("gguf", kind.upper())),
            )
        for scheme in ("fp8", "fp8-channel"):
            yield f"quantise to `{scheme}`", QUANTISING, partial(shallow, f"--quantize {scheme}", ("torch", scheme))
        yield "MXFP4 to bf16", MXFP4, partial(self._from_kind, "mxfp4", "--dtype bf16")
        yield "hybrid MoE to `bridge`, EP 2", HYBRID, partial(self._from_kind, "hybrid", "--to bridge --ep 2")
        yield "`--optimizer`, TP 2, DP 2 to TP 1, PP 2", OPTIMIZER, self._training_run
        yield "S3 to S3, `megatron`, `--stream`", MOVING, self._on_s3

    def tidy(self) -> None:
        self.close()
        remove(self._other, self._output)

    def _model(self, layers: int) -> Path:
        folder = self._folder / f"model-{layers}"
        return folder if folder.exists() else synthetic(folder, "wide", layers)

    def _from_model(self, layers: int, options: str, peer: tuple[str, ...] = ()) -> Row:
        return self._row(model := self._model(layers), options, model, peer)

    def _truncated(self) -> Row:
        deeper, kept = synthetic(self._other, "wide", self._layers + 4), str(self._layers)
        return self._row(deeper, f"--layers {kept}", self._model(self._layers), ("safetensors", kept))

    def _from_made(self, making: str, options: str) -> Row:
        measure(convert(self._model(self._layers), self._other, f"{making} {UNCHECKED}"))
        return self._row(self._other, options, self._other)

    def _from_kind(self, kind: str, options: str) -> Row:
        source = synthetic(self._other / "source", kind, self._layers // SHALLOWER)
        measure(convert(source, made := self._other / "made", f"{options} {UNCHECKED}"))
        return self._row(source, options, made)

    def _merged(self, options: str) -> Row:
        adapter = synthetic(self._other, "lora", layers := self._layers // SHALLOWER)
        return self._from_model(layers, f"--lora {shlex.quote(str(adapter))} {options}")

    def _training_run(self) -> Row:
        """Of a narrower model, since the state is six times the weights."""
        model = synthetic(self._folder / "narrow", "narrow", max(self._layers // 12, 1) * 2)
        for to, folder in {"megatron": self._other, "megatron-ranks": self._output}.items():
            measure(convert(model, folder, f"--to {to} --tp 2 {UNCHECKED}"))
        measure(script("optimizer_state.py", self._other, self._output))
        remove(model)
        return self._row(self._other, "--optimizer --tp 1 --pp 2", self._other)

    def _on_s3(self) -> Row:
        cache, scratch = self._folder / "cache", self._folder / "scratch"
        model, minio = self._model(self._layers // SHALLOWER), self.enter_context(Minio(self._folder / "minio"))
        source, output = minio.upload(model, "source"), minio.url("output")

        def served(command: Command) -> Run:
            minio.remove("output")
            remove(cache, scratch)
            set_page_cache(minio.data / "source", warm=self._warm)
            return measure(command, minio.settings | {"CKPTFLOW_CACHE_DIR": str(cache)})

        commands = {COPY: script("peers.py", "s3fs", source, output, scratch)}
        commands |= _both_levels(source, output, "--to megatron --stream")
        return Row(gigabytes(model), {name: partial(served, command) for name, command in commands.items()})

    def _to_nemo(self) -> str:
        """NeMo needs a tokenizer, so one with as many tokens as the model is made up."""
        tokens = ["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]", *map(str, range(5, WIDE["vocab_size"]))]
        (self._folder / "vocab.txt").write_text("\n".join(tokens))
        return f"--to nemo --tokenizer {shlex.quote(str(self._folder / 'vocab.txt'))}"

    def _row(self, source: Path, options: str, copied: Path, peer: tuple[str, ...] = ()) -> Row:
        output, run = self._output, partial(timed, warm=self._warm)
        commands = _both_levels(source, output, options)
        commands |= {PEER: script("peers.py", peer[0], source, output, *peer[1:])} if peer else {}
        contenders = {COPY: partial(run, copied, output, ["cp", "-r", copied, output])}
        contenders |= {kind: partial(run, source, output, command) for kind, command in commands.items()}
        return Row(gigabytes(copied), contenders, "".join(peer[:1]))


def _both_levels(source: str | Path, output: str | Path, options: str) -> dict[str, Command]:
    return {PLAIN: convert(source, output, f"{options} {UNCHECKED}"), VALIDATED: convert(source, output, options)}


def run(folder: Path, layers: int, rounds: int, only: list[str], *, warm: bool) -> list[Finding]:
    """`only` has parts of the names of the rows to time."""
    paths, rows, groups = Paths(folder, layers, warm=warm), dict[str, Row](), dict[str, Group]()

    def lines() -> Iterator[list[str]]:
        for name, group, make in paths.rows():
            if any(part in name for part in only):
                rows[name], groups[name] = (row := make().time(rounds)), group
                paths.tidy()
                copy, peak = f"{median_seconds(row.runs[COPY]):.1f} s", f"{row.peak(PLAIN, VALIDATED):.0f}"
                yield [name, f"{row.size:.1f}", copy, row.shown(PLAIN), row.shown(VALIDATED), peak]

    with paths:
        print_table(["Path", "GB", "Copy", "Unvalidated", "Validated", "Peak MB"], lines())
    peers = [[row.peer, name, row.shown(PEER), f"{row.peak(PEER):,.0f}"] for name, row in rows.items() if row.peer]
    print_table(["Peer", "Beside", "Times the copy", "Peak MB"], peers)
    return list(_findings(rows, groups))


def _findings(rows: dict[str, Row], groups: dict[str, Group]) -> Iterator[Finding]:
    for group in {group.name: group for group in groups.values()}.values():
        for level, limit in group.limits.items():
            ratios = [row.ratio(level) for name, row in rows.items() if groups[name] is group]
            over = sum(ratio > limit for ratio in ratios)
            span = f"{min(ratios):.2f} to {max(ratios):.2f}; {over} of {len(ratios)} over"
            what = f"{group.name}, {'validated' if level == VALIDATED else 'unvalidated'}"
            yield Finding(what, f"{limit} times the copy", span if ratios[1:] else f"{ratios[0]:.2f}", not over)
    for row in (row for row in rows.values() if row.peer == "transformers"):
        faster, smaller = row.ratio(PEER, to=PLAIN), row.peak(PEER) / row.peak(PLAIN)
        measured = f"{faster:.1f} times as fast, in 1/{smaller:.0f}"
        target = "twice as fast, in 1/10 of the memory"
        yield Finding("Against transformers' load and save", target, measured, faster >= 2 and smaller >= 10)
    if gains := [row.ratio(PEER, to=PLAIN) for name, row in rows.items() if groups[name] is QUANTISING]:
        measured = f"{min(gains):.1f} to {max(gains):.1f} times as fast"
        yield Finding("Quantising, against the peers", "twice as fast", measured, min(gains) >= 2)
    if rows:
        peak = max(row.peak(PLAIN, VALIDATED) for row in rows.values())
        yield Finding("Peak memory of any row", "300 MB", f"{peak:.0f} MB", peak <= 300)
