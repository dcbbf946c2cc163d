"""Read a table, as people save and publish one, into a DataFrame."""

import csv
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fairveil.models.errors import UserError, format_key
from fairveil.models.parser_options import DEFAULT_OPTIONS, ParserOptions
from fairveil.models.preprocessing.columns import find_columns
from fairveil.models.preprocessing.non_records import (
    UNITS,
    create_non_record_error,
    drop_rows,
    find_non_records,
    format_non_record_notice,
)
from fairveil.models.preprocessing.normalization import (
    convert_durations,
    convert_to_text,
    find_empty_rows,
    list_categorical_columns,
    normalize_table,
)
from fairveil.models.preprocessing.percentages import ColumnSetting
from fairveil.models.preprocessing.values import normalize_label
from fairveil.tasks.io.archives import read_payload
from fairveil.tasks.io.delimited import parse_delimited
from fairveil.tasks.io.text import convert_to_utf_8
from fairveil.tasks.io.typed_tables import (
    PARQUET_SUFFIXES,
    STATISTICAL_READERS,
    apply_value_labels,
    read_arff,
    read_parquet,
    read_parquet_column,
    read_statistical,
)
from fairveil.tasks.io.workbooks import WORKBOOK_SUFFIXES, read_sheet

_BINARY_SUFFIXES = {*PARQUET_SUFFIXES, *STATISTICAL_READERS, *WORKBOOK_SUFFIXES}
_TRUNCATED = "is truncated"
_PARSER_ERRORS = (
    *(ValueError, OSError, EOFError, csv.Error, pa.ArrowException),
    *(zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error),
    RuntimeError,  # zipfile's, for a password or an unknown compression
)


@dataclass(frozen=True)
class TableFile:
    table: pd.DataFrame  # its index holds the file's row numbers
    row_numbers: pd.Index  # of all rows below the header: also the empty ones, which `table` omits
    inferred: dict[str, Any]  # the `ParserOptions` that the file's content settled
    nominal: tuple[str, ...] = ()  # the columns that the file declares as categories
    truncated_row: int | None = None  # the number of a last row that was cut short
    # The requested columns as the file stores them, with a value for each of `row_numbers`.
    kept: dict[str, pa.Array | pa.ChunkedArray] = field(default_factory=dict)


def read_table(
    path: Path,
    options: ParserOptions = DEFAULT_OPTIONS,
    is_used: Callable[[str], bool] = lambda _: True,
    *,
    expected: Collection[str] = (),
    defaults: ParserOptions = DEFAULT_OPTIONS,
    settings: Sequence[ColumnSetting] = (),
) -> pd.DataFrame:
    """The `table` of `read_table_file`, with no column of the dtype `category`."""
    table = read_table_file(
        path, options, is_used, expected=expected, defaults=defaults, settings=settings
    ).table
    return table.astype(dict.fromkeys(list_categorical_columns(table), "str"))


def read_table_file(
    path: Path,
    options: ParserOptions = DEFAULT_OPTIONS,
    is_used: Callable[[str], bool] = lambda _: True,
    *,
    expected: Collection[str] = (),
    defaults: ParserOptions = DEFAULT_OPTIONS,
    settings: Sequence[ColumnSetting] = (),
    kept_names: Sequence[str] = (),
    on_non_record: Callable[[str], None] | None = None,
) -> TableFile:
    """Read a table. Each column holds numbers or normalized text, and NaN for a missing cell.

    Text with few distinct values has the dtype `category`.

    Args:
        is_used: Columns for which it is false are not normalized, and so raise no error.
        expected: Names that the header is known to have, by which it is found.
        defaults: The options of another file, such as a model's training table. Each applies
            where `options` has none and this file leaves it open.
        settings: The bounds, thresholds and groups that columns will be compared with. One
            that may mean `12%` as 12 is refused until `percent` is set.
        kept_names: The columns to return in `TableFile.kept`.
        on_non_record: Receives a message for each row that holds totals, describes the columns
            or is truncated, which is then left out. Without it, such a row is refused, so that no
            row's values decide how many rows are trained on.

    Raises:
        UserError: The file is past a limit, or cannot be read in exactly one way.
    """
    if path.is_dir():
        raise UserError(f"{path} is a directory. Name the file in it that holds the table.")
    if not path.is_file():
        raise UserError(f"{path}: no such file. Paths in a study file are relative to it.")
    try:
        file = _parse_file(path, options, defaults, expected, is_used, kept_names)
    except UserError:
        raise
    except _PARSER_ERRORS as error:
        raise UserError(
            f"{path} cannot be read as a table ({str(error).strip():.200}). Export it again, as "
            "CSV, Excel or Parquet, under a name that ends accordingly."
        ) from None

    def leave_out(row_number: int, cause: str) -> None:
        if not on_non_record:
            raise create_non_record_error(str(path), row_number, cause)
        on_non_record(format_non_record_notice(str(path), row_number, cause))

    stored, checks_rows = (
        _select_named_columns(file.table, is_used, path),
        options.check_rows is not False,
    )
    if checks_rows and file.truncated_row:
        leave_out(file.truncated_row, _TRUNCATED)
        stored = stored.iloc[:-1]
    if stored.empty:
        raise UserError(f"{path} has a header but no rows.")
    table, inferred = normalize_table(
        stored,
        str(path),
        options,
        is_used,
        defaults=defaults,
        settings=settings,
        prefers_point=file.inferred.get("separator", ",") == ",",
    )
    literal_values = options.literal_values or defaults.literal_values
    table = drop_rows(table, find_empty_rows(stored, table, literal_values))
    causes = find_non_records(table) if checks_rows else {}
    for index, cause in causes.items():
        if cause != UNITS:  # they belong to the header
            leave_out(table.index[index], cause)
    table = drop_rows(table, list(causes))
    if table.empty:
        raise UserError(f"{path} has a header but no rows.")
    return replace(file, table=table, inferred=file.inferred | inferred)


def _parse_file(
    path: Path,
    options: ParserOptions,
    defaults: ParserOptions,
    expected: Collection[str],
    is_used: Callable[[str], bool],
    kept_names: Sequence[str],
) -> TableFile:
    """The cells as they are stored, under names that may be empty or repeated."""
    content, suffix, member = read_payload(path, options, defaults, _BINARY_SUFFIXES)
    source, inferred = str(path), dict[str, Any](member=member)
    duration = options.duration or defaults.duration

    def keep(file: TableFile, get_values: Callable[[int], pa.Array]) -> TableFile:
        names, kept = list(file.table.columns), {}
        forms = set(map(normalize_label, kept_names))
        if forms:
            _select_named_columns(file.table, lambda name: normalize_label(name) in forms, path)
        for name in find_columns(reversed(names), kept_names, f"{source}, --keep"):
            indices = file.table.index.get_indexer(file.row_numbers)
            kept[name] = get_values(names.index(name)).take(pa.array(indices, mask=indices < 0))
        return replace(file, kept=kept)

    def convert(frame: pd.DataFrame) -> TableFile:
        return _convert_typed_table(frame, options, duration, inferred, source)

    if suffix in PARQUET_SUFFIXES:
        frame = read_parquet(content, source)
        return keep(convert(frame), lambda i: read_parquet_column(content, frame.iloc[:, i]))
    if suffix in STATISTICAL_READERS:
        frame, labels = read_statistical(content, suffix, options.encoding, source)
        labels = {name: each for name, each in labels.items() if is_used(name)}
        labeled = apply_value_labels(frame.copy(deep=False), labels, options, defaults, source)
        return keep(convert(labeled), lambda i: pa.array(frame.iloc[:, i]))
    if suffix in WORKBOOK_SUFFIXES:
        sheet, inferred["sheet"] = read_sheet(
            content, options, defaults, source, has_values=bool(kept_names)
        )
        content = sheet.text.encode()
        options = options.model_copy(update={"separator": ",", "quoted": True})
    else:
        content, inferred["encoding"] = convert_to_utf_8(content, options, defaults, source)
    if suffix == ".arff":
        frame = read_arff(content.decode(), source)
        return keep(convert(frame), lambda i: pa.array(frame.iloc[:, i]))
    parsed = parse_delimited(content, options, defaults, expected, source)
    if suffix not in WORKBOOK_SUFFIXES:
        inferred["separator"] = parsed.separator
    if parsed.header.is_second:
        inferred["header_row"] = parsed.header.row_count
    table = parsed.cells.to_pandas().set_axis(list(parsed.header.names), axis=1)
    file = TableFile(
        table.set_axis(parsed.row_numbers),
        pd.Index(parsed.all_row_numbers),
        inferred,
        truncated_row=int(parsed.row_numbers[-1]) if parsed.is_truncated else None,
    )
    if suffix in WORKBOOK_SUFFIXES:
        return keep(file, lambda index: sheet.get_values(index, parsed.row_numbers.tolist()))
    return keep(file, parsed.cells.column)


def _convert_typed_table(
    frame: pd.DataFrame,
    options: ParserOptions,
    duration: str | None,
    inferred: dict[str, Any],
    source: str,
) -> TableFile:
    if options.columns and len(options.columns) != frame.shape[1]:
        raise UserError(
            f"{source} has {frame.shape[1]} columns, and {format_key('columns')} names "
            f"{len(options.columns)}. Give one name for each."
        )
    names = [" ".join(str(name).split()) for name in options.columns or frame.columns]
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    columns = [
        _convert_typed_column(convert_durations(cells, duration)) for _, cells in frame.items()
    ]
    table = pd.concat(columns, axis=1) if columns else frame
    return TableFile(table, frame.index, inferred, tuple(list_categorical_columns(frame)))


def _convert_typed_column(cells: pd.Series) -> pd.Series:
    """Whole numbers become integers, and single precision is widened as its digits would be."""
    if cells.dtype.kind != "f":
        return cells if cells.dtype.kind in "iu" else convert_to_text(cells)
    values = pa.array(cells, from_pandas=True)
    if values.type == pa.float32():
        values = values.cast(pa.string())
    cells = pd.Series(
        values.cast(pa.float64()).to_numpy(zero_copy_only=False), cells.index, name=cells.name
    )
    is_whole = ((cells == cells.round()) & (cells.abs() < 2**53)) | cells.isna()
    return cells.astype("Int64") if is_whole.all() else cells


def _select_named_columns(
    table: pd.DataFrame, is_used: Callable[[str], bool], path: Path
) -> pd.DataFrame:
    """Drop the columns without a name, and all but the first of those with one name."""
    names: Sequence[str] = list(table.columns)
    indices: dict[str, int] = {}
    for index, name in enumerate(names):
        first = indices.setdefault(normalize_label(name), index) if name else index
        if (
            first != index
            and is_used(name)
            and not table.iloc[:, first].equals(table.iloc[:, index])
        ):
            raise UserError(
                f"{path}: several columns are called {name!r}, and {first + 1} and {index + 1} "
                f"differ. List it in data.drop, or rename them in {format_key('columns')}."
            )
    return table if len(indices) == len(names) else table.iloc[:, list(indices.values())]


def resolve_image_paths(cells: pd.Series, table: Path) -> pd.Series:
    """Make absolute a column of file names that are relative to the file `table`."""
    if cells.isna().any():
        row = cells.index[cells.isna()][0]
        raise UserError(f"{table}: row {row} names no image in {cells.name!r}. Remove that row.")
    return cells.astype("str").map(lambda name: str(table.absolute().parent / name))
