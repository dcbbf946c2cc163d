"""Parse delimited text into its records. No row is lost, and each keeps its number."""

import re
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import WHITESPACE
from fairveil.tasks.io.limits import validate_size
from fairveil.tasks.io.lines import (
    Row,
    collapse_spaces,
    count_filled_cells,
    count_lines,
    sample_rows,
)
from fairveil.tasks.io.row_parser import RowFormat, RowParser

_MIN_CATEGORY_COUNT = 5  # the fewest rows with a value for its prefix to count as a truncation


class DelimitedTable(NamedTuple):
    records: pa.Table  # text, with a column for each name in `ParserOptions.columns`
    row_numbers: np.ndarray  # the row number of each of `records`
    all_row_numbers: range  # includes the rows that hold no record
    is_truncated: bool  # whether the last of `records` is truncated
    note_row_numbers: list[int]  # the one-cell rows below a gap at the end


def parse_delimited(content: bytes, options: ParserOptions, source: str) -> DelimitedTable:
    """Parse the UTF-8 `content`. `options` must set `separator`, `header_row` and `columns`."""
    row_format, line_count = _build_row_format(content, options), count_lines(content)
    first_row_number, column_count = row_format.header_row + 1, len(options.columns)
    if not row_format.has_quotes:  # each line is then a row
        row_count = line_count - row_format.header_row
        validate_size(source, row_count=row_count, column_count=row_format.width)
    if row_format.separator == " ":
        content = collapse_spaces(content)
    elif row_format.has_quotes and b' "' in content:  # Arrow sees a quote only at a cell's start
        pattern = rb'(?m)(^|%s) *("[^"]*(?:""[^"]*)*")' % re.escape(row_format.separator.encode())
        content = re.sub(pattern, rb"\1\2", content)
    parser = RowParser(row_format, source)
    rows = parser.parse(content, line_count)
    for column in rows.columns[column_count:]:
        if (is_filled := _find_filled(column)).any():
            raise parser.create_length_error(first_row_number + int(is_filled.argmax()))
    rows = rows.select(range(column_count))
    is_record, is_note = _classify_rows(rows, row_format.header)
    row_numbers = first_row_number + np.flatnonzero(is_record)
    records = rows if is_record.all() else rows.filter(is_record)
    is_truncated = bool(is_record[-1:].any()) and _is_truncated(
        content, records, row_numbers, parser
    )
    all_row_numbers = range(first_row_number, first_row_number + len(rows))
    note_row_numbers = (first_row_number + np.flatnonzero(is_note)).tolist()
    return DelimitedTable(records, row_numbers, all_row_numbers, is_truncated, note_row_numbers)


def _build_row_format(content: bytes, options: ParserOptions) -> RowFormat:
    assert options.separator
    assert options.header_row is not None
    has_quotes = options.quoted is not False and b'"' in content
    sample = sample_rows(content, options.separator, has_quotes)
    header = sample.rows[options.header_row - 1] if options.header_row else []
    is_title = len(header) < sample.width and count_filled_cells(header) < 2
    return RowFormat(
        separator=options.separator,
        width=max(sample.width, len(options.columns)),
        header_row=options.header_row,
        header=[] if is_title else header,
        has_quotes=has_quotes,
        validates_quotes=not options.quoted,
    )


def _classify_rows(rows: pa.Table, header: Row) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the records, and a mask of the notes below a gap at the end.

    Empty rows and repeats of `header` are neither. Each column is read only for the rows that are
    still undecided.
    """
    filled_counts, indices = np.zeros(len(rows), np.int8), np.arange(len(rows))
    for column in rows.columns:
        if len(indices):
            filled_counts[indices] += _find_filled(_take_values(column, indices))
            indices = indices[filled_counts[indices] < 2]
    is_record = filled_counts > 0
    if rows.num_columns > 2:
        end = np.flatnonzero(filled_counts > 1).max(initial=-1) + 1
        is_record[end:] = np.logical_and.accumulate(is_record[end:])
    is_note = (filled_counts > 0) & ~is_record
    indices = np.arange(len(rows) if header else 0)
    for name, column in zip(header, rows.columns, strict=False):
        if len(indices):
            values = pc.ascii_ltrim(_take_values(column, indices), " ")  # as `header` was split
            indices = indices[pc.equal(values, name).to_numpy()]
    is_record[indices] = False
    return is_record, is_note


def _is_truncated(
    content: bytes, records: pa.Table, row_numbers: np.ndarray, parser: RowParser
) -> bool:
    """Return whether the last row of `content`, which is the last of `records`, is truncated."""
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
    if parser.row_format.has_quotes and last_line.count('"') % 2 and not last_line.endswith('"'):
        return last_line.startswith('"') or f'{parser.row_format.separator}"' in last_line
    return _ends_in_category_prefix(records.columns[-1])


def _ends_in_category_prefix(column: pa.ChunkedArray) -> bool:
    """Return whether the last value is the only unique one, and is a prefix of a common value."""
    last_value = column[-1].as_py()
    if not any(map(str.isalpha, last_value)):
        return False
    values, counts = pc.value_counts(column).flatten()
    return values.filter(pc.equal(counts, 1)).to_pylist() == [last_value] and any(
        value.startswith(last_value)
        for value in values.filter(pc.greater_equal(counts, _MIN_CATEGORY_COUNT)).to_pylist()
    )


def _find_filled(column: pa.ChunkedArray) -> np.ndarray:
    """Return a mask of the values in `column` that have more than whitespace."""
    return pc.binary_length(pc.utf8_trim(column, WHITESPACE)).to_numpy() > 0


def _take_values(column: pa.ChunkedArray, indices: np.ndarray) -> pa.ChunkedArray:
    """Return `column` at the ascending, distinct `indices`, without a copy if they are all rows."""
    return column if len(indices) == len(column) else column.take(indices)
