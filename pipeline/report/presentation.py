"""A job's result in words, which the terminal, the HTML page and the Prefect artifacts all show."""

from ...errors import human_size, some
from ...formats import WRITERS
from ...formats.files.side_files import Reason
from ..run.result import Result
from .wording import counted, human_count

Rows = list[tuple[str, str]]
UNASKED = (Reason.FOREIGN, Reason.AROUND)


def headline(result: Result) -> str:
    warnings = f", with {counted(len(result.report.warnings), 'warning')}" if result.report.warnings else ""
    if result.dry_run:
        outcome = "is up to date" if result.up_to_date else "would be made"
        return f"Dry run: nothing was written. {result.destination} {outcome}{warnings}."
    if result.up_to_date:
        work = "written" if result.bytes_downloaded else "moved"
        return f"{result.destination} is up to date{warnings}: no weights were {work}."
    return f"Made {result.destination} in {result.seconds:.1f} s{warnings}."


def overview(result: Result) -> Rows:
    return [("Source", result.source), ("Format", _format(result)), ("Model", _model(result)), _work(result)]


def summary(result: Result, page: str | None = None) -> Rows:
    """What follows the headline in the terminal. The rest is in the report, which may also be at `page`."""
    report = result.report
    rows = [("Warning", text) for text in report.warnings]
    rows += [("Source", result.source)] if result.dry_run else []
    rows += [("Model", f"{_format(result)}; {_model(result)}"), _work(result)]
    if result.dry_run:
        rows.append(("Files", some(sorted(result.files, key=lambda name: -result.files[name]))))
        rules = (f"{rule} ({len(names):,})" for rule, names in report.dropped.items())
        rows += [("Left out", some(rules))] if report.dropped else []
    elif report.level == "none":
        rows.append(("Checked", "the output was not read back"))
    else:
        rows.append(("Checked", f"{', '.join(check.name for check in report.checks)}: all passed"))
    if not result.dry_run and (files := [name for rule in UNASKED for name in report.dropped.get(rule, ())]):
        rows.append(("Left out", f"{some(files)}, which --include would carry"))
    rows += [("Serving", result.serving)] if result.serving else []
    rows += loading(result, briefly=True)
    return rows + ([("Report", place)] if (place := page or result.record) else [])


def loading(result: Result, *, briefly: bool = False) -> Rows:
    """The steps that load the output. A dry run has made none."""
    if result.dry_run:
        return []
    line = (briefly and result.how_to_load_briefly) or result.how_to_load
    return [*([("Fetch", result.how_to_fetch)] if result.how_to_fetch else []), ("Load in", line)]


def _format(result: Result) -> str:
    layout = f", TP {result.tp}, PP {result.pp}" if WRITERS[result.format].has_ranks else ""
    layout += f", EP {result.ep}" if result.ep > 1 else ""
    layout += f", ETP {result.etp}" if result.etp not in (None, result.tp) else ""
    return result.format + layout


def _model(result: Result) -> str:
    layers = f"{counted(result.layers, 'layer')}, " if result.layers else ""
    return f"{layers}{human_count(result.parameters)} parameters, {result.dtype}"


def _work(result: Result) -> tuple[str, str]:
    reused = human_size(result.bytes_reused)
    if result.dry_run:
        todo = f"download {human_size(result.bytes_to_download)}, write {human_size(result.bytes_to_write)}"
        return "Would", todo + (f", keep {reused}" if result.bytes_reused else "")
    written = f"wrote {human_size(result.bytes_written)} ({counted(result.files_written, 'file')})"
    kept = f", reused {reused} ({counted(result.files_reused, 'whole file')})" if result.bytes_reused else ""
    return "Work", f"downloaded {human_size(result.bytes_downloaded)}, {written}{kept}"
