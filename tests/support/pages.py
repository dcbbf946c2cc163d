"""Read the examples in the manual's pages."""

import re
import shlex

from tests.support.commands import ROOT


def read_blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def read_commands(page):
    """Return the arguments of each `fairveil` command in the page's shell blocks."""
    lines = "".join(read_blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fairveil ")]


def write_example_files(page, directory):
    """Write each block whose first line is a comment with a file name."""
    for block in read_blocks(page, "(?:python|yaml)"):
        if match := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            (directory / match[1]).write_text(block)
