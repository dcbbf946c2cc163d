"""Split text into rows of one width with Arrow, and refuse the rows that cannot have it."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fairveil.models.errors import UserError, format_key
from fairveil.models.preprocessing.values import WHITESPACE
from fairveil.models.system.threads import THREAD_COUNT
from fairveil.tasks.io.headers import Header, Row, count_filled
from fairveil.tasks.io.limits import MAX_CELLS, MAX_ROW_BYTES, MAX_ROWS, validate_size

_MIN_ROW_EVIDENCE = 4  # separators, in the lines of one cell that look like rows
_BLOCK_BYTES_PER_COLUMN = 2**13


def find_end(content: bytes) -> int:
    """The length of `content` without its final line breaks, which `rstrip` would copy it for."""
    end = len(content)
    while end and not (tail := content[max(0, end - 4096) : end].rstrip(b"\r\n")):
        end = max(0, end - 4096)
    return end and max(0, end - 4096) + len(tail)


def split_rows(
    text: str, separator: str, has_quotes: bool, *, skips_spaces: bool = True
) -> list[list[str]]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    return list(
        csv.reader(
            io.StringIO(text), delimiter=separator, skipinitialspace=skips_spaces, quoting=quoting
        )
    )


def create_row_size_error(source: str, row_number: int) -> UserError:
    return UserError(
        f"{source}: row {row_number} has more than {MAX_ROW_BYTES:,} bytes, the limit. If it "
        f"opens a quote that is plain text, set {format_key('quoted')} to false."
    )


class RowParser:
    """Arrow parses the rows of `width` cells, and passes the others to `_handle_ragged_row`."""

    def __init__(
        self,
        separator: str,
        width: int,
        header: Header,
        has_quotes: bool,
        trusts_quotes: bool,
        source: str,
    ) -> None:
        self.separator, self.width, self.header, self.source = separator, width, header, source
        self.has_quotes, self.trusts_quotes = has_quotes, trusts_quotes
        self._ragged_rows: dict[int, str] = {}  # by row number
        self._cell_counts: dict[int, int] = {}  # of the same rows
        self._max_row_number = header.row_count + min(MAX_ROWS, MAX_CELLS // width)

    def parse(self, content: bytes, line_count: int) -> pa.Table:
        """The rows below the header, each padded to `width` cells."""
        cells = self._read_regular_rows(pa.py_buffer(content)[: find_end(content) + 1], line_count)
        is_ragged = np.zeros(len(cells) + len(self._ragged_rows), bool)
        is_ragged[np.array(list(self._ragged_rows), int) - 1] = True
        start = self.header.row_count
        cells, is_ragged = cells.slice(start - int(is_ragged[:start].sum())), is_ragged[start:]
        if not is_ragged.any():
            return cells
        rows = [self._pad_row(n, text) for n, text in self._ragged_rows.items() if n > start]
        padded = pa.table(list(map(list, zip(*rows, strict=True))), schema=cells.schema)
        order = np.where(is_ragged, len(cells) + is_ragged.cumsum(), (~is_ragged).cumsum()) - 1
        return pa.concat_tables([cells, padded]).take(order)

    def validate_row_sizes(self, cells: pa.Table) -> None:
        """Refuse a row that spans lines, if its cells and separators exceed `MAX_ROW_BYTES`."""
        sizes = sum(pc.binary_length(column).to_numpy() for column in cells.columns)
        for index in np.flatnonzero(sizes + self.width - 1 > MAX_ROW_BYTES):
            if (row_number := self.header.row_count + 1 + int(index)) not in self._ragged_rows:
                raise create_row_size_error(self.source, row_number)

    def count_cells_of_short_rows(self, cell_count: int) -> dict[int, int]:
        """Return the length of each row with fewer cells than `cell_count`, by row number."""
        return {n: count for n, count in self._cell_counts.items() if count < cell_count}

    def validate_quotes(self, cells: pa.Table) -> None:
        """Refuse a cell whose first two lines would each complete a row, or that holds rows."""
        for index, column in enumerate(cells.columns):
            row_indices = np.flatnonzero(pc.match_substring(column, "\n").to_numpy())
            for row_index, text in zip(row_indices, column.take(row_indices), strict=True):
                first, *others = text.as_py().replace("\r", "").split("\n")
                counts = [line.count(self.separator) for line in others if line] or [-1]
                completes_row = first.count(self.separator) == self.width - 1 - index
                expected = (self.width - 1, index if len(counts) == 1 else None)
                if (completes_row and counts[0] in expected) or self._holds_rows(others):
                    raise self._create_quote_error(self.header.row_count + 1 + int(row_index))

    def create_length_error(self, row_number: int, comparison: str = "more") -> UserError:
        return UserError(
            f"{self.source}: row {row_number} has {comparison} cells than the header. Quote the "
            f"cells that hold {self.separator!r}, or name every column in {format_key('columns')}."
        )

    def _read_regular_rows(self, content: pa.Buffer, line_count: int) -> pa.Table:
        """On all cores if no row is ragged. Arrow numbers such a row only on one thread."""
        schema = pa.schema((str(index), pa.large_string()) for index in range(self.width))
        block_size = max(2 * MAX_ROW_BYTES, _BLOCK_BYTES_PER_COLUMN * self.width)
        reading = pyarrow.csv.ReadOptions(block_size=block_size, column_names=schema.names)
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            quote_char=self.has_quotes and '"',
            newlines_in_values=self.has_quotes,
            ignore_empty_lines=False,
        )
        conversion = pyarrow.csv.ConvertOptions(column_types=schema, check_utf8=False)
        if line_count <= self._max_row_number:  # otherwise the rows are counted as they are read
            with suppress(pa.ArrowInvalid), _use_arrow_threads():
                return pyarrow.csv.read_csv(content, reading, parsing, conversion)
        reading.use_threads, parsing.invalid_row_handler = False, self._handle_ragged_row
        batches, regular_count = [], 0
        try:
            for batch in pyarrow.csv.open_csv(content, reading, parsing, conversion):
                batches.append(batch)
                regular_count += len(batch)
                self._validate_row_number(regular_count + len(self._ragged_rows))
        except pa.ArrowInvalid:  # the handler stopped it, or a row is larger than a block
            self._validate_row_number(max(self._ragged_rows, default=0))
            row_number = regular_count + len(self._ragged_rows) + 1
            raise create_row_size_error(self.source, row_number) from None
        self._validate_row_number(regular_count + len(self._ragged_rows))
        return pa.Table.from_batches(batches, schema)

    def _validate_row_number(self, row_number: int) -> None:
        row_count = row_number - self.header.row_count
        validate_size(self.source, row_count=row_count, column_count=self.width)

    def _holds_rows(self, lines: list[str]) -> bool:
        """Whether most of a cell's later lines have exactly a row's number of separators."""
        is_row = [line.count(self.separator) == self.width - 1 for line in lines if line.strip()]
        return 2 * sum(is_row) > len(is_row) and sum(is_row) * (self.width - 1) >= _MIN_ROW_EVIDENCE

    def _handle_ragged_row(self, row: pyarrow.csv.InvalidRow) -> str:
        self._ragged_rows[row.number] = row.text
        self._cell_counts[row.number] = row.actual_columns
        return "skip" if row.number <= self._max_row_number else "error"

    def _pad_row(self, number: int, text: str) -> Row:
        if len(text.encode()) > MAX_ROW_BYTES:
            raise create_row_size_error(self.source, number)
        has_quote = self.has_quotes and '"' in text
        if has_quote and not self.trusts_quotes:
            first, *others = text.split("\n")
            if first.count(self.separator) == self.width - 1 or self._holds_rows(others):
                raise self._create_quote_error(number)
        row = (
            split_rows(text, self.separator, True, skips_spaces=False)[0]
            if has_quote
            else text.split(self.separator)
        )
        if count_filled(row[self.width :]):
            raise self.create_length_error(number)
        # Spaces cannot mark an empty cell, so the later ones would shift.
        if self.separator == " " and len(row) > 1 and row != self.header.cells:
            raise self.create_length_error(number, "fewer")
        return row[: self.width] + [""] * (self.width - len(row))

    def _create_quote_error(self, row_number: int) -> UserError:
        return UserError(
            f"{self.source}: row {row_number} opens a quote that takes in other cells or rows. Set "
            f"{format_key('quoted')} to false if its quotes are plain text, or to true if that is "
            "one cell."
        )


@contextmanager
def _use_arrow_threads() -> Iterator[None]:
    """Arrow otherwise follows OMP_NUM_THREADS, which the command sets to 1."""
    previous = pa.cpu_count()
    pa.set_cpu_count(THREAD_COUNT)
    try:
        yield
    finally:
        pa.set_cpu_count(previous)


def find_filled(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.binary_length(pc.utf8_trim(cells, WHITESPACE)).to_numpy() > 0
