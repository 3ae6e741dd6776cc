"""The pages of the manual, and their fenced blocks.

`make test` runs each `sh` and `python` block, on a stand-in Hub and moto, with tiny models under the same names.
A line that ends in `# exits with 1` must do so. A comment on the line above a block changes how it is treated:

    <!-- needs: service -->, <!-- needs: network -->   it is only parsed
    <!-- file: NAME -->                                it is saved for a later command
    <!-- printed -->                                   it must be in the output of the block before
    <!-- demo -->                                      it must have that output's lines; the real model decides the rest
    <!-- from: PATH -->                                it must be in that source file
"""

import re
import shlex
from typing import NamedTuple

from ckptflow.tests.support.environment import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^(?:<!-- (\w+):? ?([^\n]*?) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    """`mark` and `value` are from the comment above it."""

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
