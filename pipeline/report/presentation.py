"""A job's result in words, which the terminal, the HTML page and the Prefect artifacts all show."""

from ...checks.logits import plot
from ...errors import human_size, some
from ...formats import WRITERS
from ..run.result import Result
from .wording import counted, human_count

Rows = list[tuple[str, str]]


def headline(result: Result) -> str:
    if result.up_to_date:
        return (
            f"{result.destination} is up to date: no weights were {'written' if result.bytes_downloaded else 'moved'}."
        )
    if result.dry_run:
        return f"Dry run: nothing was written. The job would make {result.destination}."
    return f"Made {result.destination} in {result.seconds:.1f} s."


def overview(result: Result) -> Rows:
    layout = f", TP {result.tp}, PP {result.pp}" if WRITERS[result.format].has_ranks else ""
    layout += f", EP {result.ep}" if result.ep > 1 else ""
    layout += f", ETP {result.etp}" if result.etp not in (None, result.tp) else ""
    layers = f"{counted(result.layers, 'layer')}, " if result.layers else ""
    rows = [
        ("Source", result.source),
        ("Format", result.format + layout),
        ("Model", f"{layers}{human_count(result.parameters)} parameters, {result.dtype}"),
    ]
    if result.dry_run:
        todo = f"download {human_size(result.bytes_to_download)}, write {human_size(result.bytes_to_write)}"
        return [*rows, ("Would", f"{todo}, keep {human_size(result.bytes_reused)}")]
    written = f"wrote {human_size(result.bytes_written)} ({counted(result.files_written, 'file')})"
    reused = f"reused {human_size(result.bytes_reused)} ({counted(result.files_reused, 'whole file')})"
    return [*rows, ("Work", f"downloaded {human_size(result.bytes_downloaded)}, {written}, {reused}")]


def summary(result: Result) -> Rows:
    """The whole report, cut down to a screen."""
    report, rows = result.report, overview(result)
    if result.dry_run:
        rows += [("File", f"{name}  {human_size(size)}") for name, size in result.files.items()]
    else:
        costs = [
            f"{task.name} {task.seconds:.1f} s" + (f" ({human_size(task.bytes)})" if task.bytes else "")
            for task in report.tasks
        ]
        rows += [("Tasks", ", ".join(costs))] if costs else []
        rows += [("Checked", f"{check.name}: {check.detail}") for check in report.checks]
        rows += [("Errors", f"{title}: {bars}") for title, bars in plot.as_text(report.layers).items()]
        rows += [("Limit", text) for text in report.not_checked]
    rows += [("Dropped", f"{rule}: {some(names, limit=2)}") for rule, names in report.dropped.items()]
    rows += [("Warning", text) for text in report.warnings]
    rows += [("Serving", result.serving)] if result.serving else []
    return [*rows, ("Load in", result.how_to_load)]
