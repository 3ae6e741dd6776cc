"""The report: in ckptflow.json, in the terminal, as a page and as Markdown."""

import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

from ckptflow.checks.logits import plot
from ckptflow.checks.report import LayerError
from ckptflow.cli.app import run as cli
from ckptflow.errors import LeftRunning
from ckptflow.pipeline.recipe.form_words import in_form_words
from ckptflow.pipeline.record import Record
from ckptflow.pipeline.report.report_pages import as_html, as_markdown
from support.environment import STORED
from support.jobs import run
from support.models import edit_weights, read_json

HOSTILE = "<img src=x onerror=alert(1)></td><script>1</script> | ![a](b) [c](d) *e* `f` &amp; \\"
OWN_TAGS = {"h1", "h2", "p", "ul", "li", "table", "thead", "tbody", "tr", "th", "td", "pre", "code"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_record_and_the_page_tell_the_same(llama, out, tmp_path, capsys):
    page = tmp_path / "reports" / "report.html"
    options = ["--direct", "--to", "megatron", "--layers", "2", "--dtype", "bf16", "--validate", "logits"]
    assert cli(["convert", str(llama), str(out), *options, "--report", str(page)]) == 0
    terminal, html, report = capsys.readouterr().out, Page(page.read_text()), read_json(out / "ckptflow.json")["report"]
    for text in [*(check["detail"] for check in report["checks"]), *report["not_checked"], *report["dropped"]]:
        assert text in html.text
    assert all(name in html.text for names in report["dropped"].values() for name in names)
    assert ("logits" in terminal, str(page) in terminal, "polyline" in html.tags) == (True, True, True)
    assert not html.attributes & {"src", "href"}

    tasks = {task["name"]: task for task in report["tasks"]}
    written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file() and path.name != "ckptflow.json")
    assert [tasks[name]["bytes"] for name in ("download", "write", "validate")] == [0, written, written]
    assert tasks["validate"]["seconds"] > 0
    assert all(name in html.text for name in ("download", "truncate", "reshard", "write", "validate", "upload"))


def test_the_artifact_gives_advice_in_the_forms_words_and_the_load_line_as_it_is(llama, out):
    result = run(llama, out, to="megatron")
    result.report.warnings, result.report.not_checked = ["Use --to bridge."], ["Use --validate logits."]
    text = Page(MarkdownIt().render(as_markdown(result, in_form_words))).text
    assert all(own in text for own in ("Set Format to bridge.", "Set Validate to logits.", result.how_to_load))
    assert result.report.warnings == ["Use --to bridge."]


def test_names_stay_text(llama, tmp_path):
    edit_weights(llama, {f"{HOSTILE}\n# x": torch.tensor([torch.nan]), f"model.layers.3.{HOSTILE}": torch.ones(1)})
    result = run(llama, tmp_path / "<b>*out*", layers=2, allow="non-finite")
    result.report.layers = [LayerError(name=HOSTILE, error=0.1), LayerError(name="logits", error=0, native=1e-6)]
    markdown, html = Page(MarkdownIt("js-default", {"html": True}).render(as_markdown(result))), Page(as_html(result))
    assert markdown.tags <= OWN_TAGS
    assert not html.tags & {"img", "script", "b", "a"}
    for page in (markdown, html):
        assert page.text.count(HOSTILE) >= 3
        assert "<b>*out*" in page.text
    assert HOSTILE in "".join(ElementTree.fromstring(plot.as_svg(result.report.layers)).itertext())


@pytest.mark.parametrize("name", ["report.txt", "llama/config.json/report.html"])
def test_a_report_that_cannot_be_written_is_refused_before_the_job(llama, out, tmp_path, name):
    assert cli(["convert", str(llama), str(out), "--direct", "--report", str(tmp_path / name)]) == 2
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "fault", "outcome", "cause"),
    [
        (["--layers", "9"], None, "failed", "it has 4 layers"),
        (["--layers", "0"], None, "was refused", "at least one layer"),
        (["--submit"], None, "failed", "Choose one"),
        ([], KeyboardInterrupt, "was cancelled", "Interrupted"),
        ([], LeftRunning("It goes on."), "was left running", "It goes on."),
    ],
)
def test_the_page_says_how_the_latest_job_ended_and_when(
    llama, out, tmp_path, monkeypatch, options, fault, outcome, cause
):
    page, meanwhile = tmp_path / "report.html", []
    command = ["convert", str(llama), str(out), "--direct", f"--report={page}"]
    assert (cli(command), "Made" in page.read_text()) == (0, True)

    def stop(*_):
        meanwhile.append(page.read_text())
        raise fault

    if fault:
        monkeypatch.setattr("ckptflow.pipeline.run.validation.validate", stop)
    assert cli([*command, *options]) != 0
    text = Page(page.read_text()).text
    assert (f"The job {outcome}." in text, cause in text, "Made" in text) == (True, True, False)
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d", text)
    assert ["process was killed" in each for each in meanwhile] == [True] * bool(fault)


def test_the_page_of_a_failed_job_does_not_occupy_the_destination(llama, out):
    command = ["convert", str(llama), str(out), "--direct", "--report", str(out / "report.html")]
    assert (cli([*command, "--layers", "9"]), cli(command), cli(command)) == (2, 0, 0)


def test_a_stored_report_with_layers_opens_whole():
    path = STORED / "ckptflow-v1-native.json"
    assert Record.load(path).model_dump(mode="json", exclude_unset=True) == read_json(path)
