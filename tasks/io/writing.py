"""Write a long table as delimited text, with Arrow."""

from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.csv


def format_values(values: pa.Array | pa.ChunkedArray) -> pd.Series:
    """Return each value as text with all its digits, or NaN if it is missing."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        values = values.cast(pa.string())
    return values.to_pandas(integer_object_nulls=True).astype("str")


def write_delimited(table: pd.DataFrame, file: IO[bytes], separator: str) -> None:
    """Write `table` to `file` as delimited text.

    Arrow quotes either all text values or none, so they are quoted only if one of them needs it.
    """
    arrow_table = pa.Table.from_pandas(table, preserve_index=False, nthreads=1)

    def format_table(quoting: str) -> pa.Buffer:
        options = pyarrow.csv.WriteOptions(
            delimiter=separator, quoting_style=quoting, quoting_header=quoting
        )
        pyarrow.csv.write_csv(arrow_table, buffer := pa.BufferOutputStream(), options)
        return buffer.getvalue()

    try:
        content = format_table("none")
    except pa.ArrowInvalid:
        content = format_table("needed")
    file.write(content)
