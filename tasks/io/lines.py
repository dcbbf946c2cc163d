"""Count, measure and split the lines of UTF-8 text, for both detection and parsing."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Literal, NamedTuple

from fairveil.core.errors import UserError, format_key
from fairveil.tasks.io.limits import MAX_HEADER_ROW, MAX_ROW_BYTES, count_line_breaks

Row = Sequence[str]
_TAIL_BYTE_COUNT = 4096


class RowSample(NamedTuple):
    """A file's leading rows, as one separator splits them."""

    rows: list[list[str]]
    width: int  # the most frequent number of cells
    regular_row_count: int  # the number of rows with that width


def sample_rows(content: bytes, separator: str, has_quotes: bool) -> RowSample:
    """Split the leading lines of `content` at `separator`."""
    lines, byte_count = [], 0
    for line in islice(io.BytesIO(content), MAX_HEADER_ROW):
        lines.append(line.replace(b"\r\n", b"\n"))
        if (byte_count := byte_count + len(line)) > MAX_ROW_BYTES:
            break
    text = (collapse_spaces(b"".join(lines)) if separator == " " else b"".join(lines)).decode()
    try:
        rows = split_rows(text, separator, has_quotes)
    except csv.Error:  # a cell exceeds `csv.field_size_limit`, which Arrow does not have
        rows = [line.split(separator) for line in text.split("\n")]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width, row_count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    return RowSample(rows, width, row_count)


def split_rows(
    text: str, separator: str, has_quotes: bool, *, skips_spaces: bool = True
) -> list[list[str]]:
    """Split `text` into rows of cells. `skips_spaces` drops the spaces after each separator."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    file = io.StringIO(text)
    return list(
        csv.reader(file, delimiter=separator, skipinitialspace=skips_spaces, quoting=quoting)
    )


def count_filled_cells(row: Row) -> int:
    return sum(bool(text.strip()) for text in row)


def convert_line_breaks(content: bytes) -> bytes:
    """Make every row end in a line feed. Arrow accepts CRLF, which a quoted cell then keeps."""
    if b"\r" in content and content.count(b"\r") != content.count(b"\r\n"):
        return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content


def collapse_spaces(content: bytes) -> bytes:
    """Reduce each run of spaces and tabs to one space, and remove those at the ends of lines."""
    content = content.replace(b"\t", b" ").replace(b"\r\n", b"\n")
    while b"  " in content:
        content = content.replace(b"  ", b" ")
    return content.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")


def find_text_end(content: bytes) -> int:
    """Return the length of `content` without its final line breaks. `rstrip` would copy it."""
    for end in range(len(content), 0, -_TAIL_BYTE_COUNT):
        start = max(0, end - _TAIL_BYTE_COUNT)
        if tail := content[start:end].rstrip(b"\r\n"):
            return start + len(tail)
    return 0


def count_lines(content: bytes) -> int:
    """Count the lines of `content`, without any empty lines at its end."""
    return count_line_breaks(memoryview(content)[: find_text_end(content)]) + 1


def validate_line_sizes(content: bytes, source: str) -> None:
    """Refuse a line of more than `MAX_ROW_BYTES`, without its line break."""
    for offset in range(0, len(content), MAX_ROW_BYTES):  # such a line covers one of these offsets
        start, end = content.rfind(b"\n", 0, offset) + 1, content.find(b"\n", offset)
        end = len(content) if end < 0 else end
        if end - start - content.endswith(b"\r", start, end) > MAX_ROW_BYTES:
            raise create_row_size_error(source, content.count(b"\n", 0, start) + 1)


def create_row_size_error(source: str, row_number: int) -> UserError:
    return UserError(
        f"{source}: row {row_number} has more than {MAX_ROW_BYTES:,} bytes, the limit. If it "
        f"opens a quote that is plain text, set {format_key('quoted')} to false."
    )
