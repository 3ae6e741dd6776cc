"""The report as one self-contained HTML page, and as Markdown. Names come from other people's files, and stay text."""

import re
from collections.abc import Callable
from datetime import datetime
from html import escape
from typing import NamedTuple

from ...checks.logits import plot
from ...errors import human_size, printable, some
from ..run.result import Result
from .presentation import Rows, headline, loading, overview
from .wording import counted

NAMES_IN_MARKDOWN = 50
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #24292f; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
table { border-collapse: collapse } svg { max-width: 100%; height: auto } summary { cursor: pointer }
th, td { border-bottom: 1px solid #d0d7de; padding: .3rem 1.2rem .3rem 0; text-align: left; vertical-align: top }
p, li, td + td { overflow-wrap: anywhere } th + th { white-space: nowrap } td:first-child { min-width: 4rem }
pre { background: #f6f8fa; padding: .6rem; overflow-x: auto }
"""


class PageSection(NamedTuple):
    """A table or, without `columns`, a list."""

    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


def as_html(result: Result, ended: datetime | None = None) -> str:
    report = result.report
    body = [f"<h2>{section.title}</h2>{_html_rows(section)}" for section in _sections(result)]
    body += [f"<h2>{label}</h2><pre>{_html(line)}</pre>" for label, line in loading(result)]
    if report.layers:
        body.append(f"<h2>Error per layer</h2>{plot.as_svg(report.layers)}{_folded('Figures', _errors(result))}")
    if report.dropped:
        body.append("<h2>Dropped</h2>")
    for rule, names in report.dropped.items():
        body.append(_folded(f"{rule} ({len(names)})", PageSection(rule, (), [(name,) for name in names])))
    files = PageSection("Files", ("File", "Size"), [(name, human_size(size)) for name, size in result.files.items()])
    body.append(f"<h2>Files</h2>{_folded(counted(len(files.rows), 'file'), files)}")
    return _page(result.destination, headline(result), ended or datetime.now(), body)


def unfinished_as_html(outcome: str, cause: str, job: Rows, when: datetime) -> str:
    """The page of a job that has no result."""
    table = [f"<h2>Job</h2>{_html_rows(PageSection('Job', ('Item', 'Value'), [*job]))}"] if job else []
    return _page(outcome, outcome, when, [f"<p>{_html(cause)}</p>", *table])


def _page(title: str, outcome: str, when: datetime, body: list[str]) -> str:
    moment = f"{when.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    body = [f"<h1>ckptflow report</h1><p><strong>{_html(outcome)}</strong></p><p>{moment}</p>", *body]
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>ckptflow: {_html(title)}</title><style>{STYLE}</style>",
    ]
    return "\n".join(['<!doctype html><html lang="en"><head>', *head, "</head><body>", *body, "</body></html>\n"])


def as_markdown(result: Result, reworded: Callable[[str], str] = str) -> str:
    """`reworded` is applied to whatever may give advice, but not to the lines that load the output."""
    advice = {name: [*map(reworded, getattr(result.report, name))] for name in ("warnings", "not_checked")}
    result = result.model_copy(update={"report": result.report.model_copy(update=advice)})
    dropped = result.report.dropped
    rules: list[tuple[str, ...]] = [(reworded(rule), some(names, NAMES_IN_MARKDOWN)) for rule, names in dropped.items()]
    lines = ["# ckptflow report", "", markdown_text(headline(result))]
    for label, line in loading(result):  # indented, since no text can end such a code block
        lines += ["", f"## {label}", "", f"    {printable(line)}"]
    for title, columns, rows in [*_sections(result), PageSection("Dropped", ("Rule", "Names"), rules), _errors(result)]:
        if rows:
            lines += ["", f"## {title}", ""]
            lines += [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"] if columns else []
            lines += [
                f"| {' | '.join(map(markdown_text, row))} |" if columns else f"- {markdown_text(row[0])}"
                for row in rows
            ]
    return "\n".join(lines) + "\n"


def _sections(result: Result) -> list[PageSection]:
    report = result.report
    costs: list[tuple[str, ...]] = [(t.name, f"{t.seconds:.2f} s", human_size(t.bytes)) for t in report.tasks]
    serving = [("Serving", result.serving)] if result.serving else []
    sections = [
        PageSection("Warnings", (), [(text,) for text in report.warnings]),
        PageSection("Job", ("Item", "Value"), [*overview(result), ("Level", report.level), *serving]),
        PageSection("Checked", ("Check", "Result"), [(check.name, check.detail) for check in report.checks]),
        PageSection("Not checked", (), [(text,) for text in report.not_checked]),
        PageSection("Tasks", ("Task", "Time", "Bytes"), costs),
    ]
    return [section for section in sections if section.rows]


def _errors(result: Result) -> PageSection:
    layers = result.report.layers
    fields = [field for field in plot.SERIES if any(getattr(layer, field) is not None for layer in layers)]
    rows = [(layer.name, *(_figure(getattr(layer, field)) for field in fields)) for layer in layers]
    return PageSection("Error per layer", ("Layer", *(plot.SERIES[field][0].capitalize() for field in fields)), rows)


def _figure(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if error else "0"


def _folded(summary: str, section: PageSection) -> str:
    return f"<details><summary>{_html(summary)}</summary>{_html_rows(section)}</details>"


def _html_rows(section: PageSection) -> str:
    if not section.columns:
        return "<ul>" + "".join(f"<li>{_html(row[0])}</li>" for row in section.rows) + "</ul>"
    rows = ["".join(f"<th>{title}</th>" for title in section.columns)]
    rows += ["".join(f"<td>{_html(cell)}</td>" for cell in row) for row in section.rows]
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _html(text: str) -> str:
    return escape(printable(text))


def markdown_text(text: str) -> str:
    """A backslash makes any ASCII punctuation literal."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", printable(text))
