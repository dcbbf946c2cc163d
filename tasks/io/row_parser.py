"""Split text into rows of one width with Arrow, and refuse the rows that cannot have it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fairveil.core.errors import UserError, format_key
from fairveil.core.system.threads import THREAD_COUNT
from fairveil.tasks.io.limits import MAX_CELLS, MAX_ROW_BYTES, MAX_ROWS, validate_size
from fairveil.tasks.io.lines import (
    Row,
    count_filled_cells,
    create_row_size_error,
    find_text_end,
    split_rows,
)

_MIN_SEPARATOR_COUNT = 4  # the fewest separators in one cell's lines for them to count as rows
_BLOCK_BYTES_PER_COLUMN = 2**13


@dataclass(frozen=True)
class RowFormat:
    separator: str
    width: int  # the number of cells in a regular row
    header_row: int  # the number of rows above the first record
    header: Row  # as the file has it, or empty if it has none
    has_quotes: bool
    validates_quotes: bool  # whether a quoted cell that looks like several rows is refused


class RowParser:
    """A parser for one file. Arrow reads the regular rows, and this class pads the others."""

    def __init__(self, row_format: RowFormat, source: str) -> None:
        self.row_format, self._source = row_format, source
        self._ragged_rows: dict[int, pyarrow.csv.InvalidRow] = {}  # by row number
        self._max_row_number = row_format.header_row + min(MAX_ROWS, MAX_CELLS // row_format.width)

    def parse(self, content: bytes, line_count: int) -> pa.Table:
        """Return the rows below the header, each padded to the regular width."""
        buffer = pa.py_buffer(content)[: find_text_end(content) + 1]
        rows = self._insert_ragged_rows(self._read_regular_rows(buffer, line_count))
        if self.row_format.header_row + len(rows) < line_count:  # some cell spans lines
            self._validate_row_sizes(rows)
            if self.row_format.validates_quotes:
                self._validate_quotes(rows)
        return rows

    def count_cells_of_short_rows(self, cell_count: int) -> dict[int, int]:
        """Return the length of each row with fewer cells than `cell_count`, by row number."""
        return {
            number: row.actual_columns
            for number, row in self._ragged_rows.items()
            if row.actual_columns < cell_count
        }

    def create_length_error(self, row_number: int, comparison: str = "more") -> UserError:
        return UserError(
            f"{self._source}: row {row_number} has {comparison} cells than the header. Quote the "
            f"cells that hold {self.row_format.separator!r}, or name every column in "
            f"{format_key('columns')}."
        )

    def _read_regular_rows(self, content: pa.Buffer, line_count: int) -> pa.Table:
        """Return the rows of the regular width, and store the others in `_ragged_rows`.

        The first attempt reads on all cores. If a row is ragged, the file is read again on one
        thread, because only then does Arrow report row numbers.
        """
        width, has_quotes = self.row_format.width, self.row_format.has_quotes
        schema = pa.schema((str(index), pa.large_string()) for index in range(width))
        block_size = max(2 * MAX_ROW_BYTES, _BLOCK_BYTES_PER_COLUMN * width)
        reading = pyarrow.csv.ReadOptions(block_size=block_size, column_names=schema.names)
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.row_format.separator,
            quote_char=has_quotes and '"',
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
        )
        conversion = pyarrow.csv.ConvertOptions(column_types=schema, check_utf8=False)
        if line_count <= self._max_row_number:  # otherwise the rows are counted as they are read
            with suppress(pa.ArrowInvalid), _use_arrow_threads():
                return pyarrow.csv.read_csv(content, reading, parsing, conversion)
        reading.use_threads, parsing.invalid_row_handler = False, self._store_ragged_row
        batches, regular_count = [], 0
        try:
            for batch in pyarrow.csv.open_csv(content, reading, parsing, conversion):
                batches.append(batch)
                regular_count += len(batch)
                self._validate_row_number(regular_count + len(self._ragged_rows))
        except pa.ArrowInvalid:  # the handler stopped it, or a row is larger than a block
            self._validate_row_number(max(self._ragged_rows, default=0))
            row_number = regular_count + len(self._ragged_rows) + 1
            raise create_row_size_error(self._source, row_number) from None
        self._validate_row_number(regular_count + len(self._ragged_rows))
        return pa.Table.from_batches(batches, schema)

    def _store_ragged_row(self, row: pyarrow.csv.InvalidRow) -> str:
        """Store a row that Arrow cannot read, and return whether Arrow should skip it or stop."""
        self._ragged_rows[row.number] = row
        return "skip" if row.number <= self._max_row_number else "error"

    def _insert_ragged_rows(self, regular_rows: pa.Table) -> pa.Table:
        """Return the regular and the ragged rows below the header, in the file's order."""
        is_ragged = np.zeros(len(regular_rows) + len(self._ragged_rows), bool)
        is_ragged[np.array(list(self._ragged_rows), int) - 1] = True
        start = self.row_format.header_row
        rows = regular_rows.slice(start - int(is_ragged[:start].sum()))
        is_ragged = is_ragged[start:]
        if not is_ragged.any():
            return rows
        padded = [
            self._pad_row(number, row.text)
            for number, row in self._ragged_rows.items()
            if number > start
        ]
        ragged_rows = pa.table(list(map(list, zip(*padded, strict=True))), schema=rows.schema)
        order = np.where(is_ragged, len(rows) + is_ragged.cumsum(), (~is_ragged).cumsum()) - 1
        return pa.concat_tables([rows, ragged_rows]).take(order)

    def _pad_row(self, row_number: int, text: str) -> Row:
        """Split the ragged row `text`, and pad it with empty cells to the regular width."""
        separator, width = self.row_format.separator, self.row_format.width
        if len(text.encode()) > MAX_ROW_BYTES:
            raise create_row_size_error(self._source, row_number)
        if self.row_format.has_quotes and '"' in text:
            first_line, *other_lines = text.split("\n")
            is_full_row = first_line.count(separator) == width - 1
            may_enclose_rows = is_full_row or self._contains_rows(other_lines)
            if may_enclose_rows and self.row_format.validates_quotes:
                raise self._create_quote_error(row_number)
            row = split_rows(text, separator, True, skips_spaces=False)[0]
        else:
            row = text.split(separator)
        if count_filled_cells(row[width:]):
            raise self.create_length_error(row_number)
        # Spaces cannot mark an empty cell, so the later cells would shift.
        if separator == " " and len(row) > 1 and row != self.row_format.header:
            raise self.create_length_error(row_number, "fewer")
        return row[:width] + [""] * (width - len(row))

    def _validate_row_number(self, row_number: int) -> None:
        row_count = row_number - self.row_format.header_row
        validate_size(self._source, row_count=row_count, column_count=self.row_format.width)

    def _validate_row_sizes(self, rows: pa.Table) -> None:
        """Refuse a regular row whose cells and separators exceed `MAX_ROW_BYTES`."""
        sizes = sum(pc.binary_length(column).to_numpy() for column in rows.columns)
        for index in np.flatnonzero(sizes + self.row_format.width - 1 > MAX_ROW_BYTES):
            row_number = self.row_format.header_row + 1 + int(index)
            if row_number not in self._ragged_rows:
                raise create_row_size_error(self._source, row_number)

    def _validate_quotes(self, rows: pa.Table) -> None:
        """Refuse a cell whose first two lines would each complete a row, or that contains rows."""
        separator, width = self.row_format.separator, self.row_format.width
        for column_index, column in enumerate(rows.columns):
            row_indices = np.flatnonzero(pc.match_substring(column, "\n").to_numpy())
            for row_index, text in zip(row_indices, column.take(row_indices), strict=True):
                first_line, *other_lines = text.as_py().replace("\r", "").split("\n")
                counts = [line.count(separator) for line in other_lines if line] or [-1]
                completes_row = first_line.count(separator) == width - 1 - column_index
                expected = (width - 1, column_index if len(counts) == 1 else None)
                if (completes_row and counts[0] in expected) or self._contains_rows(other_lines):
                    raise self._create_quote_error(self.row_format.header_row + 1 + int(row_index))

    def _contains_rows(self, lines: list[str]) -> bool:
        """Return whether most of `lines` have exactly a row's number of separators."""
        expected = self.row_format.width - 1
        is_row = [
            line.count(self.row_format.separator) == expected for line in lines if line.strip()
        ]
        return 2 * sum(is_row) > len(is_row) and sum(is_row) * expected >= _MIN_SEPARATOR_COUNT

    def _create_quote_error(self, row_number: int) -> UserError:
        return UserError(
            f"{self._source}: row {row_number} opens a quote that encloses other cells or rows. "
            f"Set {format_key('quoted')} to false if its quotes are plain text, or to true if that "
            "is one cell."
        )


@contextmanager
def _use_arrow_threads() -> Iterator[None]:
    """Let Arrow use all cores. It otherwise follows OMP_NUM_THREADS, which a command sets to 1."""
    previous_count = pa.cpu_count()
    pa.set_cpu_count(THREAD_COUNT)
    try:
        yield
    finally:
        pa.set_cpu_count(previous_count)
