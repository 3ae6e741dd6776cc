"""How a job's result is shown."""

from pathlib import Path

from ..errors import human_size, some
from ..pipeline.result import Result
from .terminal import human_count, print_rows


def show(result: Result, *, json: bool, report: Path | None = None) -> None:
    if json:
        print(result.model_dump_json(indent=2))
    else:
        print_rows(_headline(result), _summary(result))


def _headline(result: Result) -> str:
    if result.up_to_date:
        return (
            f"{result.destination} is up to date: no weights were {'written' if result.bytes_downloaded else 'moved'}."
        )
    if result.dry_run:
        return f"Dry run: nothing was written. The job would make {result.destination}."
    return f"Made {result.destination} in {result.seconds:.1f} s."


def _summary(result: Result) -> list[tuple[str, str]]:
    layout = f", TP {result.tp}, PP {result.pp}" if result.format.startswith("megatron") else ""
    layers = f"{result.layers} layers, " if result.layers else ""
    rows = [
        ("Source", result.source),
        ("Format", result.format + layout),
        ("Model", f"{layers}{human_count(result.parameters)} parameters, {result.dtype}"),
    ]
    reused = f"reused {human_size(result.bytes_reused)} ({result.files_reused} whole files)"
    if result.dry_run:
        todo = f"download {human_size(result.bytes_to_download)}, write {human_size(result.bytes_to_write)}"
        rows.append(("Would", f"{todo}, keep {human_size(result.bytes_reused)}"))
        rows += [("File", f"{name}  {human_size(size)}") for name, size in result.files.items()]
    else:
        written = f"wrote {human_size(result.bytes_written)} ({result.files_written} files)"
        rows.append(("Work", f"downloaded {human_size(result.bytes_downloaded)}, {written}, {reused}"))
        rows += [("Checked", f"{check.name}: {check.detail}") for check in result.report.checks]
        rows += [("Limit", text) for text in result.report.not_checked]
    rows += [("Dropped", f"{rule}: {some(names, limit=2)}") for rule, names in result.report.dropped.items()]
    rows += [("Warning", text) for text in result.report.warnings]
    return [*rows, ("Load in", result.how_to_load)]
