"""Parse an unpacked file into the values that it stores, by explicit options alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.normalization import (
    convert_durations,
    convert_to_text,
    list_categorical_columns,
)
from fairveil.core.parsing.options import ParserOptions
from fairveil.tasks.io.delimited import parse_delimited
from fairveil.tasks.io.detection import UnpackedFile
from fairveil.tasks.io.typed_tables import (
    ARFF_SUFFIX,
    PARQUET_SUFFIXES,
    STATISTICAL_READERS,
    apply_value_labels,
    read_arff,
    read_parquet,
    read_parquet_column,
    read_statistical,
)


@dataclass(frozen=True)
class ParsedTable:
    table: pd.DataFrame  # its index holds row numbers, and its names may be empty or repeated
    # The numbers of all rows below the header, including those that `table` omits.
    row_numbers: pd.Index
    # Returns the column at an index in the file's own type, with a value for each row of `table`.
    read_stored_column: Callable[[int], pa.Array | pa.ChunkedArray]
    nominal: tuple[str, ...] = ()  # the columns that the file declares as categories
    is_truncated: bool = False  # whether the last row of `table` is truncated
    note_row_numbers: Sequence[int] = ()  # the notes at the end, which `table` omits


def parse_file(
    file: UnpackedFile, options: ParserOptions, is_used: Callable[[str], bool]
) -> ParsedTable:
    """Parse `file` by the `options` of `detect_options`. Only used columns get value labels."""
    content, source = file.content, file.source
    if file.suffix in PARQUET_SUFFIXES:
        frame = read_parquet(content, source)
        return _convert_typed_table(
            frame, lambda index: read_parquet_column(content, frame.iloc[:, index]), options, source
        )
    if file.suffix in STATISTICAL_READERS:
        frame, value_labels = read_statistical(content, file.suffix, options.encoding, source)
        value_labels = {name: labels for name, labels in value_labels.items() if is_used(name)}
        labeled = apply_value_labels(frame, value_labels, options, source)
    elif file.suffix == ARFF_SUFFIX:
        labeled = frame = read_arff(content.decode(), source)
    else:
        return _parse_text(file, options)
    return _convert_typed_table(
        labeled, lambda index: pa.array(frame.iloc[:, index]), options, source
    )


def _parse_text(file: UnpackedFile, options: ParserOptions) -> ParsedTable:
    parsed = parse_delimited(file.content, options, file.source)
    table = parsed.records.to_pandas().set_axis(list(options.columns), axis=1)

    records, sheet = parsed.records, file.sheet  # the result must not keep `file.content` alive

    def read_stored_column(index: int) -> pa.Array | pa.ChunkedArray:
        return sheet.get_values(index, parsed.row_numbers.tolist()) if sheet else records[index]

    return ParsedTable(
        table.set_axis(parsed.row_numbers),
        pd.Index(parsed.all_row_numbers),
        read_stored_column,
        is_truncated=parsed.is_truncated,
        note_row_numbers=parsed.note_row_numbers,
    )


def _convert_typed_table(
    frame: pd.DataFrame,
    read_stored_column: Callable[[int], pa.Array | pa.ChunkedArray],
    options: ParserOptions,
    source: str,
) -> ParsedTable:
    if options.columns and len(options.columns) != frame.shape[1]:
        raise UserError(
            f"{source} has {frame.shape[1]} columns, and {format_key('columns')} names "
            f"{len(options.columns)}. Give one name for each."
        )
    names = [" ".join(str(name).split()) for name in options.columns or frame.columns]
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    columns = [
        _convert_typed_column(convert_durations(values, options.duration))
        for _, values in frame.items()
    ]
    table = pd.concat(columns, axis=1) if columns else frame
    return ParsedTable(
        table, frame.index, read_stored_column, tuple(list_categorical_columns(frame))
    )


def _convert_typed_column(values: pd.Series) -> pd.Series:
    """Convert whole floats to integers, float32 to float64 by its digits, and the rest to text."""
    if values.dtype.kind != "f":
        return values if values.dtype.kind in "iu" else convert_to_text(values)
    array = pa.array(values, from_pandas=True)
    if array.type == pa.float32():
        array = array.cast(pa.string())
    numbers = pd.Series(
        array.cast(pa.float64()).to_numpy(zero_copy_only=False), values.index, name=values.name
    )
    is_whole = ((numbers == numbers.round()) & (numbers.abs() < 2**53)) | numbers.isna()
    return numbers.astype("Int64") if is_whole.all() else numbers
