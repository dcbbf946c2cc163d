"""The limits on a table's size. Each is checked before the memory is allocated."""

import numpy as np

from fairveil.core.errors import UserError

MAX_BYTES = 2 * 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 200_000_000
MAX_ROW_BYTES = 2**20
MAX_HEADER_ROW = 200  # the number of leading lines in which the header is searched for
# A compressed file may expand to the larger of these.
MAX_EXPANSION_RATIO, MIN_EXPANSION_LIMIT = 100, 512 * 2**20


def validate_size(
    source: str, *, byte_count: int = 0, row_count: int = 0, column_count: int = 0
) -> None:
    """Raise `UserError` if the table in `source` exceeds a limit."""
    for unit, actual, maximum in [
        ("bytes", byte_count, MAX_BYTES),
        ("rows", row_count, MAX_ROWS),
        ("columns", column_count, MAX_COLUMNS),
        ("cells", row_count * column_count, MAX_CELLS),
    ]:
        if actual > maximum:
            raise UserError(
                f"{source} has more than {maximum:,} {unit}, the limit. Use a part of it."
            )


def count_line_breaks(content: bytes | memoryview) -> int:
    """Count the line feeds in `content`, several times faster than `bytes.count`."""
    values, step = np.frombuffer(content, np.uint8), 2**18
    chunks = (values[start : start + step] for start in range(0, len(values), step))
    return sum(int(np.count_nonzero(chunk == ord("\n"))) for chunk in chunks)


def compute_expansion_limit(file_size: int) -> int:
    """Return the most bytes that a file of `file_size` bytes may expand to when it is decoded."""
    return max(MIN_EXPANSION_LIMIT, MAX_EXPANSION_RATIO * file_size)


def validate_expansion(source: str, file_size: int, decoded_size: int) -> None:
    """Raise `UserError` if a file of `file_size` bytes may not expand to `decoded_size` bytes."""
    validate_size(source, byte_count=decoded_size)
    if decoded_size > (limit := compute_expansion_limit(file_size)):
        raise UserError(
            f"{source} expands to more than {limit:,} bytes, the limit for a file of "
            f"{file_size:,} bytes. Use a part of it, or save it as uncompressed CSV."
        )
