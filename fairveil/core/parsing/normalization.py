"""Normalize a table's text: missing values, number formats and date formats."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import validate_column_names
from fairveil.core.parsing.dates import normalize_dates
from fairveil.core.parsing.distinct_values import DistinctValues
from fairveil.core.parsing.missing import (
    MissingCodes,
    list_missing_markers,
    mask_codes,
    select_codes,
)
from fairveil.core.parsing.non_records import create_non_record_error, find_non_records
from fairveil.core.parsing.numerals import (
    NORMALIZED_PATTERN,
    normalize_numerals,
    parse_plain_decimals,
)
from fairveil.core.parsing.options import DEFAULT_OPTIONS, ParserOptions
from fairveil.core.parsing.percentages import (
    ColumnSetting,
    convert_to_fractions,
    find_percentages,
    reject_percent_signs,
    validate_percentages,
)
from fairveil.core.parsing.values import (
    NUMBER_PATTERN,
    WHITESPACE,
    parse_numeric,
)
from fairveil.core.system.threads import map_in_threads


def convert_to_pandas(frame: Any) -> Any:
    """Return a frame with the Arrow C stream interface, such as polars', as a pandas DataFrame.

    Any other object, such as an array, a Series or a pandas DataFrame, is returned unchanged.
    """
    if isinstance(frame, pd.DataFrame | pd.Series) or not hasattr(frame, "__arrow_c_stream__"):
        return frame
    stream = pa.chunked_array(frame)
    if not pa.types.is_struct(stream.type):  # `frame` is a single column
        return frame
    table = pa.Table.from_struct_array(stream)
    # Integers beside a missing value would otherwise become floats, and lose digits.
    has_nulls = any(
        pa.types.is_integer(column.type) and column.null_count for column in table.columns
    )
    nullable_dtypes = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return table.to_pandas(types_mapper=nullable_dtypes.get if has_nulls else None)


def convert_durations(values: pd.Series, duration: str | None) -> pd.Series:
    """Convert a column of durations to days, unless `duration` is "text".

    A column of any other type is returned unchanged.
    """
    is_duration = values.dtype.kind == "m" or (
        values.dtype == object and pd.api.types.infer_dtype(values) == "timedelta"
    )
    if not is_duration or duration == "text":
        return values
    durations = pd.to_timedelta(values) if values.dtype == object else values
    return (durations / pd.Timedelta(days=1)).astype(float)


def normalize_frame(
    frame: Any,
    source: str,
    options: ParserOptions = DEFAULT_OPTIONS,
    is_used: Callable[[str], bool] = lambda _: True,
    settings: Sequence[ColumnSetting] = (),
) -> pd.DataFrame:
    """Normalize the text in `frame` as that of a file. Numeric and unused columns stay as they are.

    Args:
        frame: A pandas DataFrame, or a frame that `convert_to_pandas` converts.
        source: The frame's name in error messages.
        options: The parser options.
        is_used: Whether to normalize the column of that name.
        settings: The bounds, thresholds and groups that columns will be compared with.

    Raises:
        UserError: A value is ambiguous, or a row holds units or totals.
    """
    if not isinstance(frame := convert_to_pandas(frame), pd.DataFrame):
        raise UserError(f"{source} must be a DataFrame, and is a {type(frame).__name__}.")
    frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
    validate_column_names(frame.columns, source)
    table, _ = normalize_table(
        frame, source, options, is_used, prefers_point=True, settings=settings
    )
    if options.check_rows is not False:
        for index, cause in find_non_records(table).items():
            raise create_non_record_error(source, table.index[index], cause)
    return table


def find_empty_rows(
    stored: pd.DataFrame, normalized: pd.DataFrame, literal_values: Sequence[str]
) -> np.ndarray:
    """Return the indices of the rows of `stored` that have a missing marker in every column.

    A table of one column has no empty rows, because a marker there is a missing value. `normalized`
    is `stored` after normalization. It rules out most rows without reading their text.
    """
    indices = np.arange(len(stored) if stored.shape[1] > 1 else 0)
    markers = list_missing_markers(literal_values)
    for _, values in normalized.items():
        if len(indices) and (values.dtype.kind == "f" or values.dtype == "category"):
            indices = indices[values.isna().to_numpy()[indices]]
    for _, values in stored.items():
        if len(indices):
            texts = convert_to_text(values.iloc[indices]).fillna("").str.strip(WHITESPACE)
            indices = indices[((texts == "") | texts.str.lower().isin(markers)).to_numpy()]
    return indices


def list_categorical_columns(frame: pd.DataFrame) -> list[str]:
    """Return the names of the columns of `frame` that have the dtype `category`."""
    return [str(name) for name, dtype in frame.dtypes.items() if dtype == "category"]


def convert_to_text(values: pd.Series) -> pd.Series:
    """Return `values` with the dtype `str`. Missing values stay missing."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        texts = values.array.categories.astype("str").array.take(
            values.array.codes, allow_fill=True
        )
        return pd.Series(texts, values.index, name=values.name)
    return values if values.dtype == "str" else values.astype("str")


def normalize_table(
    table: pd.DataFrame,
    source: str,
    options: ParserOptions,
    is_used: Callable[[str], bool],
    *,
    prefers_point: bool,
    defaults: ParserOptions = DEFAULT_OPTIONS,
    settings: Sequence[ColumnSetting] = (),
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Strip the used columns' text, set missing values to NaN, and unify numbers and dates.

    Each value is parsed independently, unless it is ambiguous, as 1,234 and 01/02/2024 are. Then
    `options` decide, or else `defaults` if no value contradicts them, or else the unambiguous
    values if they all agree. Otherwise `UserError` is raised. So removing a row may cause an error,
    but never changes the value of another row.

    Args:
        table: The values as they are stored.
        source: The table's name in error messages.
        options: The parser options that the user set.
        is_used: Whether to normalize the column of that name.
        prefers_point: Whether 1.234 is read with a decimal point if no value says otherwise.
        defaults: The options of another file, such as a model's training table.
        settings: The bounds, thresholds and groups that columns will be compared with.

    Returns:
        The table, and the options `decimal`, `day_first` and `percent` that its values imply.
    """
    columns, texts, has_point = dict(table.items()), {}, False
    used_names = list(filter(is_used, columns))
    columns |= {name: convert_durations(columns[name], options.duration) for name in used_names}
    mark = options.decimal or defaults.decimal
    expects_point = mark == "point" if mark else prefers_point
    textual = {
        name: convert_to_text(columns[name])
        for name in used_names
        if columns[name].dtype.kind not in "iuf"
    }
    parsed = map_in_threads(
        parse_plain_decimals, textual.values(), repeat(expects_point), row_count=len(table)
    )
    for (name, values), numbers in zip(textual.items(), parsed, strict=True):
        if numbers is None:
            texts[name] = values
        else:
            columns[name], has_point = pd.Series(numbers, table.index, copy=False), True
    inferred: dict[str, Any] = {}
    codes, percent = options.missing_values, options.percent
    if percent == "number":
        reject_percent_signs(settings, source)
    if texts:
        distinct = DistinctValues(texts, source)
        normalized, inferred = _normalize_distinct(
            distinct, options, defaults, prefers_point=prefers_point, has_point=has_point
        )
        is_percentage = find_percentages(distinct.values, normalized)
        if is_percentage.any() and not percent:
            _validate_percentages(distinct, normalized, is_percentage, codes, settings, source)
            inferred["percent"] = "fraction"
        if is_percentage.any() and percent != "number":
            fractions = pa.array(convert_to_fractions(normalized[is_percentage]), from_pandas=True)
            normalized[is_percentage] = pd.array(fractions.cast(pa.string()), "str")
        columns |= distinct.expand_columns(normalized, table.index)
    if codes:
        columns |= {name: mask_codes(columns[name], name, codes, percent) for name in used_names}
    arrays = {name: values.array for name, values in columns.items()}
    return pd.DataFrame(arrays, table.index, copy=False), inferred


def _validate_percentages(
    distinct: DistinctValues,
    normalized: pd.Series,
    is_percentage: np.ndarray,
    codes: MissingCodes,
    settings: Sequence[ColumnSetting],
    source: str,
) -> None:
    """Call `validate_percentages` for each column of `distinct` that has a percentage."""
    for column_id in np.unique(distinct.column_ids[is_percentage]):
        name, is_in_column = distinct.names[column_id], distinct.column_ids == column_id
        percentages = parse_numeric(normalized[is_in_column & is_percentage])
        others = normalized[is_in_column & ~is_percentage]
        bare_numbers = parse_numeric(others[others.str.fullmatch(NUMBER_PATTERN)])
        validate_percentages(
            name, percentages, bare_numbers, select_codes(codes, name), settings, source
        )


def _normalize_distinct(
    distinct: DistinctValues,
    options: ParserOptions,
    defaults: ParserOptions,
    *,
    prefers_point: bool,
    has_point: bool,
) -> tuple[pd.Series, dict[str, Any]]:
    """Return the normal form of each value, and the inferred `decimal` and `day_first`.

    `has_point` says whether a column outside `distinct` has a decimal point.
    """
    values = distinct.values.str.strip(WHITESPACE)
    is_normalized = values.str.fullmatch(NORMALIZED_PATTERN)
    has_point = has_point or bool(values[is_normalized].str.contains(".", regex=False).any())
    remaining = values[~is_normalized].dropna()
    numbers, mark = normalize_numerals(
        remaining, distinct, options, defaults, prefers_point=prefers_point, has_point=has_point
    )
    dates, day_first = normalize_dates(remaining, distinct, options, defaults)
    is_missing = remaining.str.lower().isin(list_missing_markers(options.literal_values))
    values = values.mask(is_missing.reindex(values.index, fill_value=False))
    for formatted in (numbers, dates):
        if len(formatted):
            values = formatted.reindex(values.index).fillna(values)
    return values, {"decimal": mark, "day_first": day_first}
