"""Write a long table as delimited text, with Arrow."""

from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.csv


def write_delimited(table: pd.DataFrame, file: IO[bytes], separator: str) -> None:
    """Text is quoted only if some cell or name needs it, as Arrow quotes all of it or none."""
    cells = pa.Table.from_pandas(table, preserve_index=False, nthreads=1)

    def format_cells(quoting: str) -> pa.Buffer:
        options = pyarrow.csv.WriteOptions(
            delimiter=separator, quoting_style=quoting, quoting_header=quoting
        )
        pyarrow.csv.write_csv(cells, buffer := pa.BufferOutputStream(), options)
        return buffer.getvalue()

    try:
        content = format_cells("none")
    except pa.ArrowInvalid:
        content = format_cells("needed")
    file.write(content)
