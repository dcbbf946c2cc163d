"""Render an HTML template, and define each term after the block where it first appears."""

import re
from base64 import b64encode
from collections.abc import Mapping
from itertools import groupby
from operator import attrgetter
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from fairveil.runner.reporting.glossary import TERMS

MAX_TABLE_WIDTH = 92  # the characters that fit an A4 page beside a table's first column
MIN_COLUMN_WIDTH = 7
# A number, an optional interval or deviation, and an optional remark.
_FIGURE = re.compile(
    r"([-+]?[\d,.]{1,16})(?: \((-?[\d,.]+ to -?[\d,.]+)\)| (± [\d,.]+))?(?:: ([\w ,=<.]{1,24}))?"
)


def render_page(
    template: str, definitions: Mapping[str, str | None] | None = None, **values: Any
) -> str:
    """Render `template` with `values`. `definitions` are those of the page's `TaskWording`."""
    undefined = [
        (name, pattern, definition)
        for name, pattern, default in TERMS
        if (definition := (definitions or {}).get(name, default))
    ]

    def define_terms(block: Markup) -> Markup:
        text = re.sub(r"<[^>]*>", " ", str(block).replace("<wbr>", ""))
        found = [term for term in undefined if re.search(term[1], text)]
        undefined[:] = [term for term in undefined if term not in found]
        items = Markup(" ").join(
            Markup("<b>{}</b>: {}.").format(name, definition) for name, _, definition in found
        )
        return block + Markup('<p class="terms">{}</p>').format(items) if found else block

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters |= {
        "base64": lambda data: b64encode(data).decode(),
        "format_cell": _format_cell,
        "split_columns": _split_columns,
        "define_terms": define_terms,
        "group_panels": lambda plots: groupby(plots, attrgetter("caption")),
    }
    return environment.get_template(template).render(values)


def _format_cell(value: object) -> str:
    """Format a cell. A figure's interval gets a line of its own, and neither of them wraps."""
    if isinstance(value, float):
        value = "" if pd.isna(value) else f"{value:.3f}"
    if not (parts := _split_figure(value)):
        return str(value)
    number, *notes = parts
    lines = [Markup('<span class="number">{}</span>').format(number)]
    return Markup(" ").join(lines + [Markup("<small>{}</small>").format(note) for note in notes])


def _split_figure(value: object) -> list[str]:
    """Return the number in `value` and the notes on it, or nothing if `value` is other text."""
    match = _FIGURE.fullmatch(f"{value:.3f}" if isinstance(value, float) else str(value))
    parts = filter(None, match.groups() if match else ())
    return [re.sub(r"^([\d,.]+) to ", r"\1–", part) for part in parts]


def _split_columns(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Split `table` into tables that fit a printed page. Each repeats the first column."""
    parts: list[list[str]] = [[]]
    total_width = 0
    for name in table.columns[1:]:
        texts = [text for value in table[name] for text in _split_figure(value)]
        width = 1 + max(MIN_COLUMN_WIDTH, *map(len, [*re.split("[_ ]", name), *texts]))
        if parts[-1] and total_width + width > MAX_TABLE_WIDTH:
            parts.append([])
            total_width = 0
        parts[-1].append(name)
        total_width += width
    return [table[[*table.columns[:1], *names]] for names in parts]
