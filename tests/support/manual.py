"""The pages of the manual, and their fenced blocks."""

import re
import shlex
from typing import NamedTuple

from ckptflow.tests.support.environment import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^(?:<!-- (\w+):? ?([^\n]*?) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    """`mark` and `value` are from the comment above it, as docs/architecture.md lists them."""

    mark: str
    value: str
    language: str
    text: str

    def commands(self):
        """Each line of a shell block, with its words and its expected exit status."""
        for line in self.text.replace("\\\n", "").splitlines():
            if words := shlex.split(line, comments=True):
                status = re.search(r"# exits with (\d+)", line)
                yield line, words, int(status[1]) if status else 0


def blocks(page):
    return [Block(*found) for found in FENCE.findall(page.read_text())]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
