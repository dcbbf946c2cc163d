"""Normalize a table's text: missing values, number formats and date formats."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.columns import validate_column_names
from fairveil.core.parsing.non_records import create_non_record_error, find_non_records
from fairveil.core.parsing.options import DEFAULT_OPTIONS, ParserOptions
from fairveil.core.parsing.percentages import (
    ColumnSetting,
    convert_to_fractions,
    parse_setting_values,
    validate_percentages,
)
from fairveil.core.parsing.values import (
    MISSING_VALUES,
    NUMBER_PATTERN,
    TIME_PATTERN,
    WHITESPACE,
    YEAR_FIRST_PATTERN,
    get_leading_texts,
    normalize_label,
    normalize_labels,
    parse_numeric,
)
from fairveil.core.settings import Label
from fairveil.core.system.threads import map_in_threads

_COMMON_MISSING_VALUES = ["", "?", ".", "NA", "N/A", "NULL", "null"]
_MAX_DICTIONARY_SIZE = 1000  # a column with more distinct values does not get the dtype `category`
_MAX_LABEL_COUNT = 32  # a column with so few values may hold labels, which keep their spelling

# Numbers that are unambiguous and already in the normal form.
_NORMALIZED = r"-?([0-9]+(\.([0-9]{1,2}|[0-9]{4,}))?|(0|[0-9]{4,})\.[0-9]+)"
_WITH_POINT = NUMBER_PATTERN + r"|[+-]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"
_WITH_COMMA = r"[+-]?((\d+,?\d*|,\d+)([eE][+-]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)"
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_SYMBOLS = "[ \u00a0\u202f\u2009'’$€£¥%]"
_FULL_WIDTH_MARKS = str.maketrans("\uff0e\uff0c\uff0d", ".,-")
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})" + TIME_PATTERN
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED_MONTH = rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](\d\d|\d{{4}})" + TIME_PATTERN
_DATE = f"(?:{YEAR_FIRST_PATTERN}|{_YEAR_LAST}|{_NAMED_MONTH})"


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
    has_gaps = any(
        pa.types.is_integer(column.type) and column.null_count for column in table.columns
    )
    nullable_dtypes = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return table.to_pandas(types_mapper=nullable_dtypes.get if has_gaps else None)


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
    markers = set(MISSING_VALUES) - set(map(str.lower, literal_values))
    for _, values in normalized.items():
        if len(indices) and (values.dtype.kind == "f" or values.dtype == "category"):
            indices = indices[values.isna().to_numpy()[indices]]
    for _, values in stored.items():
        if len(indices):
            texts = convert_to_text(values.iloc[indices]).fillna("").str.strip(WHITESPACE)
            indices = indices[((texts == "") | texts.str.lower().isin(markers)).to_numpy()]
    return indices


def list_categorical_columns(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name, dtype in frame.dtypes.items() if dtype == "category"]


def convert_to_text(values: pd.Series) -> pd.Series:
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

    Returns:
        The table, and the options `decimal`, `day_first` and `percent` that its values imply.
    """
    columns, texts, has_point = dict(table.items()), {}, False
    used_names = list(filter(is_used, columns))
    columns |= {name: convert_durations(columns[name], options.duration) for name in used_names}
    expects_point = (options.decimal or defaults.decimal or prefers_point) in ("point", True)
    textual = {
        name: convert_to_text(columns[name])
        for name in used_names
        if columns[name].dtype.kind not in "iuf"
    }
    parsed = map_in_threads(
        _parse_plain_decimals, textual.values(), repeat(expects_point), row_count=len(table)
    )
    for (name, values), numbers in zip(textual.items(), parsed, strict=True):
        if numbers is None:
            texts[name] = values
        else:
            columns[name], has_point = pd.Series(numbers, table.index, copy=False), True
    inferred: dict[str, Any] = {}
    codes, percent = options.missing_values, options.percent
    if percent == "number":
        _reject_percent_signs(settings, source)
    if texts:
        distinct = _DistinctValues(texts, source)
        normalized, inferred = _normalize_distinct(
            distinct, options, defaults, prefers_point=prefers_point, has_point=has_point
        )
        is_percentage = _find_percentages(distinct.values, normalized)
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


class _DistinctValues:
    """The distinct values of all columns in one series, so that each step is one call for all."""

    def __init__(self, columns: Mapping[str, pd.Series], source: str) -> None:
        self.names, self._source = list(columns), source
        row_count = len(next(iter(columns.values())))
        encoded = map_in_threads(_encode_dictionary, columns.values(), row_count=row_count)
        self._codes, uniques = zip(*encoded, strict=True)
        self.values = pd.Series(pa.concat_arrays(uniques), dtype="str")
        self._sizes = list(map(len, uniques))
        self.column_ids = np.repeat(np.arange(len(columns)), self._sizes)

    def has_common_column(self, values: pd.Series, others: pd.Series) -> np.ndarray:
        """Return whether each of `values` is in the same column as one of `others`."""
        return np.isin(self.column_ids[values.index], self.column_ids[others.index])

    def describe_first_value(self, values: pd.Series) -> str:
        name = self.names[self.column_ids[values.index[0]]]
        return f"{self._source}: in column {name!r}, {values.iloc[0]!r}"

    def expand_columns(self, normalized: pd.Series, index: pd.Index) -> dict[str, pd.Series]:
        """Return the columns, with each value replaced by its entry in `normalized`."""
        replacements, columns, start = pa.array(normalized), {}, 0
        for name, codes, size in zip(self.names, self._codes, self._sizes, strict=True):
            dictionary, start = replacements[start : start + size], start + size
            if size > _MAX_DICTIONARY_SIZE:
                values = pd.array(dictionary.take(codes), "str")
            else:
                ids, categories = pd.factorize(pd.array(dictionary, "str"))
                dtype = pd.CategoricalDtype(categories)
                values = pd.Categorical.from_codes(
                    ids.astype(np.int16)[codes], dtype=dtype, validate=False
                )
            columns[name] = pd.Series(values, index, copy=False)
        return columns


def _find_percentages(values: pd.Series, normalized: pd.Series) -> np.ndarray:
    """Return which of `values` have a percent sign, and are numbers once they are `normalized`."""
    is_percentage = values.str.contains("%", regex=False).to_numpy(copy=True)
    is_percentage[is_percentage] = normalized[is_percentage].str.fullmatch(NUMBER_PATTERN)
    return is_percentage


def _validate_percentages(
    distinct: _DistinctValues,
    normalized: pd.Series,
    is_percentage: np.ndarray,
    codes: Sequence[Label] | Mapping[str, Sequence[Label]],
    settings: Sequence[ColumnSetting],
    source: str,
) -> None:
    for column_id in np.unique(distinct.column_ids[is_percentage]):
        name, is_in_column = distinct.names[column_id], distinct.column_ids == column_id
        percentages = parse_numeric(normalized[is_in_column & is_percentage])
        others = normalized[is_in_column & ~is_percentage]
        bare_numbers = parse_numeric(others[others.str.fullmatch(NUMBER_PATTERN)])
        validate_percentages(
            name, percentages, bare_numbers, _select_codes(codes, name), settings, source
        )


def _reject_percent_signs(settings: Sequence[ColumnSetting], source: str) -> None:
    for setting in settings:
        if setting.is_threshold and str(setting.values[0]).endswith("%"):
            raise UserError(
                f"{source}: {setting.key} compares {setting.column!r} with {setting.values[0]}, "
                f"and {format_key('percent')} is number. Remove the percent sign, or that key."
            )


def _encode_dictionary(values: pd.Series) -> tuple[np.ndarray, pa.Array]:
    """Return each value's dictionary index, and the dictionary, in which null is an entry."""
    encoded = pc.dictionary_encode(pa.array(values), null_encoding="encode")
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    dtype = np.min_scalar_type(len(encoded.dictionary))
    return encoded.indices.to_numpy().astype(dtype), encoded.dictionary.cast(pa.large_string())


def _parse_plain_decimals(values: pd.Series, expects_point: bool) -> np.ndarray | None:
    """Return a column of varied numbers with a decimal point as floats, and None for any other.

    This is only a fast path: `parse_numeric` gives the same values for the normalized text.
    """
    leading_texts = set(get_leading_texts(values))
    if len(leading_texts) <= _MAX_LABEL_COUNT or not any(
        "." in text and re.fullmatch(f" *{_NORMALIZED}", text) for text in leading_texts
    ):
        return None
    texts = pa.array(values)
    if any(text.startswith(" ") for text in leading_texts):
        texts = pc.ascii_ltrim(texts, " ")
    try:
        numbers = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        is_missing = pc.is_in(texts, pa.array(_COMMON_MISSING_VALUES, texts.type))
        try:
            numbers = pc.if_else(is_missing, None, texts).cast(pa.float64())
        except pa.ArrowInvalid:
            return None
    if not pc.all(pc.is_finite(numbers)).as_py() or (
        not expects_point and pc.any(pc.match_substring_regex(texts, f"^{_AMBIGUOUS}$")).as_py()
    ):
        return None
    return numbers.to_numpy(zero_copy_only=False)


def _normalize_distinct(
    distinct: _DistinctValues,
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
    is_normalized = values.str.fullmatch(_NORMALIZED)
    remaining = values[~is_normalized].dropna()
    numerals = _extract_numerals(remaining)
    with_comma = numerals[~numerals.str.fullmatch(f"(?:{_WITH_POINT})")]
    has_point = bool(
        has_point
        or values[is_normalized].str.contains(".", regex=False).any()
        or not numerals.str.fullmatch(f"(?:{_WITH_COMMA})").all()
    )
    mark = options.decimal or _select_decimal_mark(
        numerals, with_comma, distinct, defaults, prefers_point=prefers_point, has_point=has_point
    )
    dates, day_first = _normalize_dates(
        remaining[remaining.str.fullmatch(_DATE)], distinct, options, defaults
    )
    literals = set(map(str.lower, options.literal_values))
    is_missing = remaining.str.lower().isin(set(MISSING_VALUES) - literals)
    values = values.mask(is_missing.reindex(values.index, fill_value=False))
    for formatted in (_normalize_numerals(numerals, mark), dates):
        if len(formatted):
            values = formatted.reindex(values.index).fillna(values)
    return values, {"decimal": mark, "day_first": day_first}


def _select_decimal_mark(
    numerals: pd.Series,
    with_comma: pd.Series,
    distinct: _DistinctValues,
    defaults: ParserOptions,
    *,
    prefers_point: bool,
    has_point: bool,
) -> str | None:
    """Return "point" or "comma", or None if no numeral depends on the decimal mark.

    `with_comma` are the `numerals` that are valid only with a decimal comma.
    """
    ambiguous, has_comma = numerals[numerals.str.fullmatch(_AMBIGUOUS)], bool(len(with_comma))
    unanimous = None if has_comma == has_point else "comma" if has_comma else "point"
    if ambiguous.empty:
        return unanimous if has_comma else None
    if defaults.decimal:
        if unanimous in (None, defaults.decimal):
            return defaults.decimal
    elif not prefers_point:
        if unanimous:
            return unanimous
    elif unanimous != "comma":
        ambiguous = ambiguous[distinct.has_common_column(ambiguous, with_comma)]
        if ambiguous.empty:
            return "point"
    raise UserError(
        f"{distinct.describe_first_value(ambiguous)} may hold a decimal mark or a thousands "
        f"separator. Set {format_key('decimal')} to point or comma."
    )


def _select_codes(
    codes: Sequence[Label] | Mapping[str, Sequence[Label]], name: str
) -> Sequence[Label]:
    """Return the `missing_values` that apply to the column `name`."""
    if not isinstance(codes, Mapping):
        return codes
    by_column = {normalize_label(column): values for column, values in codes.items()}
    return by_column.get(normalize_label(name), ())


def mask_codes(
    values: pd.Series,
    name: str,
    codes: Sequence[Label] | Mapping[str, Sequence[Label]],
    percent: str | None = None,
) -> pd.Series:
    """Set the values of column `name` that match its missing-value `codes` to NaN.

    A number or a date is compared by its value, and any other text as a normalized label.
    """
    if not (codes := _select_codes(codes, name)):
        return values
    numbers, forms = parse_numeric(values), list(map(normalize_label, codes))
    comparable = [code for code in codes if percent != "number" or "%" not in str(code)]
    is_code = np.isin(numbers, parse_setting_values(comparable))
    is_text = np.isnan(numbers)
    is_code[is_text] = normalize_labels(values[is_text]).isin(forms).to_numpy()
    return values.mask(is_code)


def _extract_numerals(values: pd.Series) -> pd.Series:
    """Return the `values` that are numbers under either decimal mark, without their symbols."""
    stripped = values.str.replace(_SYMBOLS, "", regex=True).str.replace("−", "-")
    stripped = stripped.str.replace(r"^\((.+)\)$", r"-\1", regex=True)  # accounting notation
    if len(non_ascii := stripped[~stripped.str.isascii()]):
        non_ascii = non_ascii.str.translate(_FULL_WIDTH_MARKS)
        stripped.update(non_ascii.str.replace(r"\d", lambda digit: str(int(digit[0])), regex=True))
    return stripped[stripped.str.fullmatch(f"(?:{_WITH_POINT}|{_WITH_COMMA})")]


def _normalize_numerals(numerals: pd.Series, mark: str | None) -> pd.Series:
    """Return each numeral with a decimal point. An ambiguous one is read with `mark`."""
    if mark == "comma":
        has_decimal_comma = numerals.str.fullmatch(f"(?:{_WITH_COMMA})")
    else:
        has_decimal_comma = ~numerals.str.fullmatch(f"(?:{_WITH_POINT})")
    with_point = numerals.str.replace(",", "")
    if not has_decimal_comma.any():
        return with_point
    return with_point.mask(has_decimal_comma, numerals.str.replace(".", "").str.replace(",", "."))


def _normalize_dates(
    dates: pd.Series, distinct: _DistinctValues, options: ParserOptions, defaults: ParserOptions
) -> tuple[pd.Series, bool | None]:
    """Return the dates in ISO format, and the inferred `day_first`.

    The inferred value is None unless the dates show one order, and no column contradicts it.
    """
    if dates.empty:
        return dates, None
    year_last = dates[dates.str.fullmatch(_YEAR_LAST)]
    first, second = (year_last.str.extract(r"(\d+).(\d+)").astype(int)[part] for part in (0, 1))
    has_day_first, has_month_first = (
        distinct.has_common_column(year_last, year_last[part > 12]) for part in (first, second)
    )
    order = defaults.day_first if options.day_first is None else options.day_first
    if order is None:
        is_day_first, is_undecided = has_day_first, has_day_first == has_month_first
    else:
        is_day_first = np.full(len(year_last), order)
        is_contradicted = (has_day_first != has_month_first) & (has_day_first != order)
        is_undecided = is_contradicted & (options.day_first is None)
    if len(
        ambiguous := year_last[is_undecided & (first != second) & (first <= 12) & (second <= 12)]
    ):
        raise UserError(
            f"{distinct.describe_first_value(ambiguous)} may have the day or the month first. Set "
            f"{format_key('day_first')} to true or false."
        )
    timestamps = pd.concat(
        pd.to_datetime(part, format="mixed", dayfirst=is_first, utc=True, errors="coerce")
        for part, is_first in [
            (year_last[is_day_first], True),
            (dates.drop(year_last.index[is_day_first]), False),
        ]
    ).dropna()
    formatted = np.datetime_as_string(timestamps.dt.tz_localize(None).to_numpy(), "s")
    is_agreed = has_day_first.any() != has_month_first.any()
    return (
        pd.Series(formatted, timestamps.index, dtype="str"),
        bool(has_day_first.any()) if is_agreed else None,
    )
