"""Compares two checkpoints, whatever their formats, layouts and locations."""

import math
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from ...checks import run_state
from ...checks.bytes import mistakes
from ...checks.bytes.comparison import Comparer, Difference, Pair
from ...checks.bytes.mistakes import Diagnosis, Mistake
from ...checks.diff import side_files
from ...checks.diff.alignment import Side, align, config_differences
from ...errors import BadInputError, some
from ...formats import SourceOptions, open_checkpoint
from ...model import Checkpoint
from ...storage import Storage
from ..job import Progress
from .pairing import Reading, read_both

MEMORY = 128_000_000


class ConfigDifference(BaseModel):
    a: Any
    b: Any


class TensorDifference(BaseModel):
    """The figures are None where the shapes differ. An infinite error, as of NaN against a number, is null in JSON."""

    dtypes: tuple[str, str]
    shapes: tuple[list[int], list[int]]
    count: int | None
    largest_error: float | None
    at: list[int] | None
    mistake: str | None


class Diff(BaseModel):
    """`missing` tensors are only in `a`, and `spare` ones only in `b`. `notes` are no differences.

    `tensors` start with the largest difference. `side_files` has sentences on the tokenizer, chat_template and
    generation_config, where they differ.
    """

    a: str
    b: str
    equal: bool
    compared: int
    config: dict[str, ConfigDifference]
    side_files: dict[str, list[str]] = {}
    missing: list[str]
    spare: list[str]
    tensors: dict[str, TensorDifference]
    findings: list[str]
    notes: list[str]


def diff(
    storage: Storage,
    locations: tuple[str, str],
    options: SourceOptions,
    atol: float | None,
    progress: Progress,
    *,
    optimizer: bool = False,
) -> Diff:
    """With `atol`, values that close are equal, whatever their dtypes."""
    folders = [open_checkpoint(storage, location, options) for location in locations]
    readings = read_both(folders, options)
    first, second = (reading.checkpoint for reading in readings)
    a, b = align(first, second)
    _require_matching_names(readings, a, b)
    config, lacking = config_differences(first, second), []
    if optimizer:
        runs = _with_runs(first, second)
        lacking = [
            f"{letter} holds no optimizer state" for letter, side in zip("AB", runs, strict=True) if not side.run
        ]
        if not lacking:
            config |= run_state.progress_differences(*runs)
            for side, own, whole in zip((a, b), (first, second), runs, strict=True):
                side.tensors |= run_state.state_of(whole).tensors
                side.copies += whole.copies[len(own.copies) :]

    shared = [name for name in a.tensors if name in b.tensors]
    pairs = [Pair(name, a.tensors[name], b.tensors[name]) for name in shared]
    comparable = [pair for pair in pairs if pair.expected.shape == pair.actual.shape]
    progress.begin("validate", sum(pair.expected.nbytes for pair in comparable))
    comparer, non_finite = Comparer(storage.read_into, MEMORY), list[str]()
    storage.fetch(comparer.reads_of(comparable))
    counting = replace(comparer, advance=lambda size: progress.advance("validate", size))
    differences = {found.pair.label: found for found in counting.differences(comparable, atol or 0.0, non_finite)}
    differing = [
        pair
        for pair in pairs
        if pair.label in differences
        or pair.expected.shape != pair.actual.shape
        or (atol is None and pair.expected.dtype != pair.actual.dtype)
    ]
    differing.sort(key=lambda pair: -_size(pair, differences.get(pair.label)))
    diagnosis = Diagnosis(a.tensors, first.config or second.config, comparer, atol or 0.0)
    explained = {name: diagnosis.explain(name, actual, differences.get(name)) for name, _, actual in differing}
    in_a, in_b = (_own_faults(*own, comparer, atol or 0.0) for own in zip(readings, (a, b), strict=True))
    findings = mistakes.summarise(explained) + lacking
    findings += [f"in A: {fault}" for fault in in_a if fault not in in_b]
    findings += [f"in B: {fault}" for fault in in_b if fault not in in_a]
    missing, spare = ([name for name in one.tensors if name not in other.tensors] for one, other in ((a, b), (b, a)))
    beside, notes = side_files.compare(storage, first, second)
    return Diff(
        a=folders[0].location,
        b=folders[1].location,
        equal=not (differing or findings or config or beside or missing or spare),
        compared=len(shared),
        config={name: ConfigDifference(a=ours, b=theirs) for name, (ours, theirs) in config.items()},
        side_files=beside,
        missing=missing,
        spare=spare,
        tensors={
            pair.label: _described(pair, differences.get(pair.label), explained[pair.label]) for pair in differing
        },
        findings=findings,
        notes=_notes(readings, non_finite, comparer) + notes,
    )


def _size(pair: Pair, found: Difference | None) -> float:
    """A cast is the least of differences, and another shape the greatest."""
    if pair.expected.shape != pair.actual.shape:
        return math.inf
    return found.largest if found and not found.is_cast else 0.0


def _with_runs(*sides: Checkpoint[Any]) -> list[Checkpoint[Any]]:
    if not any(side.saved_run for side in sides):
        raise BadInputError("--optimizer needs a run that Megatron-LM saved with its optimizer, and neither is one.")
    if obstacle := next((side.obstacle for side in sides if side.saved_run and side.obstacle), None):
        raise BadInputError(f"--optimizer compares only models of a known family. {obstacle}")
    return [side.saved_run.read(side) if side.saved_run else side for side in sides]


def _require_matching_names(readings: list[Reading], a: Side, b: Side) -> None:
    first, second = (reading.checkpoint for reading in readings)
    if first.naming != second.naming and not a.tensors.keys() & b.tensors.keys():
        why = first.obstacle or second.obstacle or "Only models of a known family compare across formats."
        raise BadInputError(f"The tensors of the two checkpoints cannot be matched by name. {why}")


def _own_faults(reading: Reading, side: Side, comparer: Comparer, atol: float) -> list[str]:
    """What is wrong within one checkpoint."""
    copies = [Pair(f"{copy.name} is not equal to {copy.where}", copy.kept, copy.other) for copy in side.copies]
    alike = [pair for pair in copies if pair.expected.shape == pair.actual.shape]
    faults = [f"{found.pair.label}: {found}" for found in comparer.differences(alike, atol)]
    faults += [f"{pair.label}: their shapes differ" for pair in copies if pair.expected.shape != pair.actual.shape]
    faults += mistakes.summarise(dict.fromkeys(side.transposed, Mistake(mistakes.TRANSPOSED)))
    return faults + ([reading.contradiction] if reading.contradiction else [])


def _notes(readings: list[Reading], non_finite: list[str], comparer: Comparer) -> list[str]:
    notes = [f"{letter} {side.note}" for letter, side in zip("AB", readings, strict=True) if side.note]
    paddings = [side.checkpoint.padding for side in readings]
    ours, theirs = (max((item.rows.shape[0] for item in own), default=0) for own in paddings)
    is_used = [not all(mistakes.is_blank(item.rows, comparer) for item in own) for own in paddings]
    if any(is_used):
        holders = " and ".join(f"{letter}'s" for letter, used in zip("AB", is_used, strict=True) if used)
        notes.append(
            f"A has {ours} rows beyond its vocab_size, and B has {theirs}. They are not compared, although {holders} "
            "hold values. If those are tokens, give the config that counts them with --config."
        )
    elif ours != theirs:
        notes.append(f"A has {ours} rows that are only vocabulary padding, and B has {theirs}. They are not compared.")
    return notes + ([f"A holds NaN or infinity in {some(non_finite)}."] if non_finite else [])


def _described(pair: Pair, found: Difference | None, mistake: Mistake | None) -> TensorDifference:
    _, a, b = pair
    is_comparable = a.shape == b.shape
    return TensorDifference(
        dtypes=(str(a.dtype), str(b.dtype)),
        shapes=([*a.shape], [*b.shape]),
        count=found.count if found else 0 if is_comparable else None,
        largest_error=found.largest if found else 0.0 if is_comparable else None,
        at=[*found.largest_at] if found else None,
        mistake=mistake.kind if mistake else None,
    )
