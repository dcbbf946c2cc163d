"""Read a table, as people save and publish one, into a DataFrame."""

import csv
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.columns import find_columns
from fairveil.core.parsing.non_records import (
    MISSING_MARKERS,
    NOTE,
    TRUNCATED,
    UNITS,
    create_non_record_error,
    describe_skipped_row,
    drop_rows,
    find_non_records,
    format_non_record_notice,
)
from fairveil.core.parsing.normalization import (
    convert_to_text,
    find_empty_rows,
    list_categorical_columns,
    normalize_table,
)
from fairveil.core.parsing.options import DEFAULT_OPTIONS, ParserOptions
from fairveil.core.parsing.percentages import ColumnSetting
from fairveil.core.parsing.values import WHITESPACE, normalize_label
from fairveil.tasks.io.detection import detect_options
from fairveil.tasks.io.parsing import ParsedTable, parse_file

_PARSER_ERRORS = (
    *(ValueError, OSError, EOFError, csv.Error, pa.ArrowException),
    *(zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error),
    RuntimeError,  # zipfile's, for a password or an unknown compression
)


@dataclass(frozen=True)
class TableFile:
    table: pd.DataFrame  # its index holds the file's row numbers
    # The numbers of all rows below the header, including the empty ones that `table` omits.
    row_numbers: pd.Index
    inferred: dict[str, Any]  # the `ParserOptions` that were inferred from the file's content
    nominal: tuple[str, ...] = ()  # the columns that the file declares as categories
    # The requested columns as the file stores them, with a value for each of `row_numbers`.
    kept: dict[str, pa.Array | pa.ChunkedArray] = field(default_factory=dict)
    # By row number, why `table` omits a row that has content: `UNITS`, `MISSING_MARKERS` or `NOTE`.
    skipped: dict[int, str] = field(default_factory=dict)

    def convert_categories(self) -> pd.DataFrame:
        """Return `table` with text in place of the dtype `category`."""
        return self.table.astype(dict.fromkeys(list_categorical_columns(self.table), "str"))

    def describe_skipped_row(self, source: str) -> str:
        """Return the message that refuses the first of `skipped` under ε, or "" without one."""
        return describe_skipped_row(source, *min(self.skipped.items())) if self.skipped else ""


def read_table(
    path: Path,
    options: ParserOptions = DEFAULT_OPTIONS,
    is_used: Callable[[str], bool] = lambda _: True,
    *,
    expected: Collection[str] = (),
) -> pd.DataFrame:
    """Return the `table` of `read_table_file`, with no column of the dtype `category`."""
    return read_table_file(path, options, is_used, expected=expected).convert_categories()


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
    """Read a table. Each column holds numbers or normalized text, and NaN for a missing value.

    Text with few distinct values has the dtype `category`.

    Args:
        path: The table's file.
        options: The parser options that the user set.
        is_used: Whether to normalize the column of that name. Other columns stay as they are
            written, and raise no error.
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
        UserError: The file exceeds a limit, or cannot be read in exactly one way.
    """
    if path.is_dir():
        raise UserError(f"{path} is a directory. Name the file in it that holds the table.")
    if not path.is_file():
        raise UserError(f"{path}: no such file. Paths in a study file are relative to it.")
    source = str(path)
    try:
        detection = detect_options(
            path, options, defaults, expected, loads_sheet_values=bool(kept_names)
        )
        options = detection.options
        parsed = parse_file(detection.file, options, is_used)
        kept = _read_kept_columns(parsed, kept_names, path)
    except UserError:
        raise
    except _PARSER_ERRORS as error:
        raise UserError(
            f"{path} cannot be read as a table ({str(error).strip():.200}). Export it again, as "
            "CSV, Excel or Parquet, under a name that ends accordingly."
        ) from None
    inferred = detection.inferred
    del detection  # its content is as large as the table

    def report_non_record(row_number: int, cause: str) -> None:
        if not on_non_record:
            raise create_non_record_error(source, row_number, cause)
        on_non_record(format_non_record_notice(source, row_number, cause))

    stored = _select_named_columns(parsed.table, is_used, path)
    checks_rows = options.check_rows is not False
    if checks_rows and parsed.is_truncated:
        report_non_record(stored.index[-1], TRUNCATED)
        stored = stored.iloc[:-1]
    _validate_has_rows(stored, path)
    table, number_formats = normalize_table(
        stored,
        source,
        options,
        is_used,
        defaults=defaults,
        settings=settings,
        prefers_point=inferred.get("separator", ",") == ",",
    )
    empty_indices = find_empty_rows(stored, table, options.literal_values)
    skipped = dict.fromkeys(parsed.note_row_numbers, NOTE)
    skipped |= dict.fromkeys(_list_filled_rows(parsed.table.iloc[empty_indices]), MISSING_MARKERS)
    table = drop_rows(table, empty_indices)
    causes = find_non_records(table) if checks_rows else {}
    for index, cause in causes.items():
        if cause == UNITS:  # units belong to the header
            skipped[int(table.index[index])] = cause
        else:
            report_non_record(table.index[index], cause)
    table = drop_rows(table, list(causes))
    _validate_has_rows(table, path)
    inferred |= number_formats
    return TableFile(table, parsed.row_numbers, inferred, parsed.nominal, kept, skipped)


def _list_filled_rows(rows: pd.DataFrame) -> list[int]:
    """List the numbers of the `rows` that have a cell which is not empty."""
    if rows.empty:
        return []
    texts = rows.apply(lambda values: convert_to_text(values).fillna("").str.strip(WHITESPACE))
    return rows.index[(texts != "").any(axis=1)].tolist()


def _validate_has_rows(table: pd.DataFrame, path: Path) -> None:
    if table.empty:
        raise UserError(f"{path} has a header but no rows.")


def _read_kept_columns(
    parsed: ParsedTable, kept_names: Sequence[str], path: Path
) -> dict[str, pa.Array | pa.ChunkedArray]:
    """Return the columns `kept_names` as the file stores them, with null for an omitted row.

    The keys are the names as the file spells them.
    """
    if not kept_names:
        return {}
    kept_forms, all_names = set(map(normalize_label, kept_names)), list(parsed.table.columns)
    named = _select_named_columns(
        parsed.table, lambda name: normalize_label(name) in kept_forms, path
    )
    indices = parsed.table.index.get_indexer(parsed.row_numbers)
    return {
        name: parsed.read_stored_column(all_names.index(name)).take(
            pa.array(indices, mask=indices < 0)
        )
        for name in find_columns(named.columns, kept_names, f"{path}, --keep")
    }


def _select_named_columns(
    table: pd.DataFrame, is_used: Callable[[str], bool], path: Path
) -> pd.DataFrame:
    """Drop the columns without a name, and all but the first of those that share a name."""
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


def resolve_image_paths(names: pd.Series, table_path: Path) -> pd.Series:
    """Return the absolute path of each of `names`, which are relative to the file `table_path`."""
    if names.isna().any():
        row_number = names.index[names.isna()][0]
        raise UserError(
            f"{table_path}: row {row_number} names no image in {names.name!r}. Remove that row."
        )
    return names.astype("str").map(lambda name: str(table_path.absolute().parent / name))
