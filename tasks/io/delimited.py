"""Find the separator, the header and the records of delimited text.

No row is lost, and each keeps its number.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fairveil.models.parser_options import ParserOptions
from fairveil.models.preprocessing.values import normalize_label
from fairveil.tasks.io.headers import Header, find_header
from fairveil.tasks.io.limits import MAX_HEADER_ROW, MAX_ROW_BYTES, count_line_breaks, validate_size
from fairveil.tasks.io.row_parser import (
    RowParser,
    create_row_size_error,
    find_end,
    find_filled,
    split_rows,
)

_SEPARATORS = ",\t;|"
_MIN_CATEGORY_COUNT = 5


class DelimitedTable(NamedTuple):
    cells: pa.Table  # text, with a column for each of `header.names`
    header: Header
    separator: str
    row_numbers: np.ndarray  # of `cells`
    all_row_numbers: range  # also of the rows that hold no record
    is_truncated: bool  # whether the last row of `cells` was cut short


class _Layout(NamedTuple):
    separator: str
    width: int  # the commonest number of cells
    row_count: int  # with that width
    rows: list[list[str]]


def parse_delimited(
    content: bytes,
    options: ParserOptions,
    defaults: ParserOptions,
    expected: Collection[str],
    source: str,
) -> DelimitedTable:
    """`content` is UTF-8. `expected` and `defaults` are those of `find_header`."""
    content = _convert_line_breaks(content)
    if line_number := _find_long_line(content):
        raise create_row_size_error(source, line_number)
    quoted = defaults.quoted if options.quoted is None else options.quoted
    has_quotes = quoted is not False and b'"' in content
    layout = _detect_layout(content, options, defaults, expected, has_quotes, source)
    separator, line_count = layout.separator, _count_lines(content)
    validate_size(source, column_count=layout.width)
    header = find_header(layout.rows, layout.width, options, defaults, expected, source)
    width = max(layout.width, len(header.names))
    if not has_quotes:
        validate_size(source, row_count=line_count - header.row_count, column_count=width)
    if separator == " ":
        content = _collapse_spaces(content)
    elif has_quotes and b' "' in content:  # Arrow sees a quote only at the very start of a cell
        pattern = rb'(?m)(^|%s) *("[^"]*(?:""[^"]*)*")' % re.escape(separator.encode())
        content = re.sub(pattern, rb"\1\2", content)
    parser = RowParser(separator, width, header, has_quotes, bool(quoted), source)
    cells = parser.parse(content, line_count)
    if header.row_count + len(cells) < line_count:
        parser.validate_row_sizes(cells)
        if not quoted:
            parser.validate_quotes(cells)
    for column in cells.columns[len(header.names) :]:
        if (is_filled := find_filled(column)).any():
            raise parser.create_length_error(header.row_count + 1 + int(is_filled.argmax()))
    cells = cells.select(range(len(header.names)))
    all_row_numbers = range(header.row_count + 1, header.row_count + 1 + len(cells))
    is_record = _find_records(cells, header.cells)
    row_numbers = all_row_numbers.start + np.flatnonzero(is_record)
    cells = cells if is_record.all() else cells.filter(is_record)
    is_truncated = bool(is_record[-1:].any()) and _is_truncated(content, cells, row_numbers, parser)
    return DelimitedTable(cells, header, separator, row_numbers, all_row_numbers, is_truncated)


def _is_truncated(
    content: bytes, records: pa.Table, row_numbers: np.ndarray, parser: RowParser
) -> bool:
    """Return whether the last row of `content`, which is the last of `records`, was cut short."""
    has_final_break, column_count = content.endswith(b"\n"), records.num_columns
    cell_counts = parser.count_cells_of_short_rows(column_count)
    # Some programs omit the empty cells at the end of every row.
    if cell_count := cell_counts.pop(row_numbers[-1], 0):
        is_record = np.isin(list(cell_counts), row_numbers)
        if cell_count < min(compress(cell_counts.values(), is_record), default=column_count):
            return not has_final_break or (cell_count == 1 and column_count > 2)
    if has_final_break:
        return False
    last_line = content[content.rfind(b"\n") + 1 :].decode()
    if parser.has_quotes and last_line.count('"') % 2 and not last_line.endswith('"'):
        return last_line.startswith('"') or f'{parser.separator}"' in last_line
    # A part of a category is the only value that occurs once in its column.
    last_value = records.columns[-1][-1].as_py()
    if not any(map(str.isalpha, last_value)):
        return False
    values, counts = pc.value_counts(records.columns[-1]).flatten()
    return values.filter(pc.equal(counts, 1)).to_pylist() == [last_value] and any(
        value.startswith(last_value)
        for value in values.filter(pc.greater_equal(counts, _MIN_CATEGORY_COUNT)).to_pylist()
    )


def _convert_line_breaks(content: bytes) -> bytes:
    """Make every row end in a line feed. Arrow accepts CRLF, which a quoted cell then keeps."""
    if b"\r" in content and content.count(b"\r") != content.count(b"\r\n"):
        return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content


def _find_long_line(content: bytes) -> int | None:
    """Return the number of the first line with more than `MAX_ROW_BYTES`, without its break."""
    for offset in range(0, len(content), MAX_ROW_BYTES):  # such a line covers one of these offsets
        start, end = content.rfind(b"\n", 0, offset) + 1, content.find(b"\n", offset)
        end = len(content) if end < 0 else end
        if end - start - content.endswith(b"\r", start, end) > MAX_ROW_BYTES:
            return content.count(b"\n", 0, start) + 1
    return None


def _count_lines(content: bytes) -> int:
    return count_line_breaks(memoryview(content)[: find_end(content)]) + 1


def _collapse_spaces(content: bytes) -> bytes:
    content = content.replace(b"\t", b" ").replace(b"\r\n", b"\n")
    while b"  " in content:
        content = content.replace(b"  ", b" ")
    return content.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")


def _detect_layout(
    content: bytes,
    options: ParserOptions,
    defaults: ParserOptions,
    expected: Collection[str],
    has_quotes: bool,
    source: str,
) -> _Layout:
    """The separator is the one that gives the most leading rows the same number of cells."""
    sample = bytearray()
    for line in islice(io.BytesIO(content), MAX_HEADER_ROW):
        if len(sample) <= MAX_ROW_BYTES:
            sample += line.replace(b"\r\n", b"\n")

    def split(separator: str) -> _Layout:
        text = (_collapse_spaces(bytes(sample)) if separator == " " else sample).decode()
        try:
            rows = split_rows(text, separator, has_quotes)
        except csv.Error:  # a cell is past `csv.field_size_limit`, which Arrow does not have
            rows = [line.split(separator) for line in text.split("\n")]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        return _Layout(separator, width, count, rows)

    if options.separator:
        return split(options.separator)
    candidates = _SEPARATORS + (defaults.separator or "").strip(" ")
    layout = max(map(split, candidates), key=lambda c: (c.row_count, c.width, c.separator != ","))
    filled_count = sum(map(any, layout.rows))
    if 2 * layout.row_count >= filled_count and layout.row_count > 1:
        return layout
    spaced, forms = split(" "), set(map(normalize_label, expected))
    if spaced.row_count <= layout.row_count or 2 * spaced.row_count < filled_count:
        return layout
    has_expected_name = any(normalize_label(c) in forms for row in layout.rows[:9] for c in row)
    return layout if has_expected_name else spaced


def _find_records(cells: pa.Table, header: Sequence[str]) -> np.ndarray:
    """False for empty rows, repeats of the header, and notes set off by a gap at the end.

    Each column is read only for the rows that are still undecided.
    """
    filled_counts, indices = np.zeros(len(cells), np.int8), np.arange(len(cells))
    for column in cells.columns:
        if len(indices):
            filled_counts[indices] += find_filled(_take_cells(column, indices))
            indices = indices[filled_counts[indices] < 2]
    is_record = filled_counts > 0
    if cells.num_columns > 2:
        end = np.flatnonzero(filled_counts > 1).max(initial=-1) + 1
        is_record[end:] = np.logical_and.accumulate(is_record[end:])
    indices = np.arange(len(cells) if header else 0)
    for name, column in zip(header, cells.columns, strict=False):
        if len(indices):
            indices = indices[_find_equal(_take_cells(column, indices), name)]
    is_record[indices] = False
    return is_record


def _find_equal(cells: pa.ChunkedArray, name: str) -> np.ndarray:
    """Compare with a cell of the header, whose leading spaces were skipped."""
    return pc.equal(pc.ascii_ltrim(cells, " "), name).to_numpy()


def _take_cells(cells: pa.ChunkedArray, indices: np.ndarray) -> pa.ChunkedArray:
    return cells if len(indices) == len(cells) else cells.take(indices)
