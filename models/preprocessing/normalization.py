"""Normalize the text of cells: missing values, number formats and date formats."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairveil.models.config import Label
from fairveil.models.errors import UserError, format_key
from fairveil.models.parser_options import DEFAULT_OPTIONS, ParserOptions
from fairveil.models.preprocessing.columns import validate_column_names
from fairveil.models.preprocessing.non_records import create_non_record_error, find_non_records
from fairveil.models.preprocessing.percentages import (
    ColumnSetting,
    convert_to_fractions,
    parse_setting_values,
    validate_percentages,
)
from fairveil.models.preprocessing.values import (
    MISSING_VALUES,
    NUMBER_PATTERN,
    TIME_PATTERN,
    WHITESPACE,
    YEAR_FIRST_PATTERN,
    get_leading_cells,
    normalize_label,
    normalize_labels,
    parse_numeric,
)
from fairveil.models.system.threads import map_in_threads

_COMMON_MISSING_VALUES = ["", "?", ".", "NA", "N/A", "NULL", "null"]
_MAX_DICTIONARY_SIZE = 1000  # of a column that gets the dtype `category`
_MAX_LABEL_COUNT = 32  # a column with so few values may hold labels, which keep their spelling

# Unambiguous, and already in the normal form.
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
    if not pa.types.is_struct(stream.type):  # it is one column
        return frame
    table = pa.Table.from_struct_array(stream)
    # Integers beside a missing value would otherwise become floats, and lose digits.
    has_gaps = any(pa.types.is_integer(c.type) and c.null_count for c in table.columns)
    nullable_dtypes = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return table.to_pandas(types_mapper=nullable_dtypes.get if has_gaps else None)


def convert_durations(values: pd.Series, duration: str | None) -> pd.Series:
    """Return a column of durations as days, unless `duration` is "text", and any other as it is."""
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
    """Keep the numeric and the unused columns, and normalize the others as the text of a file."""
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

    A table of one column has none, as its markers are missing values. `normalized` has the same
    rows, and spares reading the text of most.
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


def convert_to_text(cells: pd.Series) -> pd.Series:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        texts = cells.array.categories.astype("str").array.take(cells.array.codes, allow_fill=True)
        return pd.Series(texts, cells.index, name=cells.name)
    return cells if cells.dtype == "str" else cells.astype("str")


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
    """Strip every used cell, set missing ones to NaN, and give numbers and dates one format.

    Each cell is parsed independently, unless it is ambiguous, as 1,234 and 01/02/2024 are. Then
    `options` decide, or else `defaults` if no cell contradicts them, or else the unambiguous cells
    if they all agree. Otherwise `UserError` is raised. So removing a row may cause an error, but
    never changes the value of another row.

    Returns:
        The table, and the `decimal`, `day_first` and `percent` that its cells settled.
    """
    columns, texts, has_point = dict(table.items()), {}, False
    used = list(filter(is_used, columns))
    columns |= {name: convert_durations(columns[name], options.duration) for name in used}
    expects_point = (options.decimal or defaults.decimal or prefers_point) in ("point", True)
    textual = {n: convert_to_text(columns[n]) for n in used if columns[n].dtype.kind not in "iuf"}
    parsed = map_in_threads(
        _parse_plain_decimals, textual.values(), repeat(expects_point), row_count=len(table)
    )
    for (name, cells), values in zip(textual.items(), parsed, strict=True):
        if values is None:
            texts[name] = cells
        else:
            columns[name], has_point = pd.Series(values, table.index, copy=False), True
    inferred: dict[str, Any] = {}
    codes, percent = options.missing_values, options.percent
    if percent == "number":
        _reject_percent_signs(settings, source)
    if texts:
        distinct = _DistinctCells(texts, source)
        normalized, inferred = _normalize_distinct(
            distinct, options, defaults, prefers_point=prefers_point, has_point=has_point
        )
        is_percentage = _find_percentages(distinct.cells, normalized)
        if is_percentage.any() and not percent:
            _validate_percentages(distinct, normalized, is_percentage, codes, settings, source)
            inferred["percent"] = "fraction"
        if is_percentage.any() and percent != "number":
            fractions = pa.array(convert_to_fractions(normalized[is_percentage]), from_pandas=True)
            normalized[is_percentage] = pd.array(fractions.cast(pa.string()), "str")
        columns |= distinct.expand(normalized, table.index)
    if codes:
        columns |= {name: mask_codes(columns[name], name, codes, percent) for name in used}
    arrays = {name: cells.array for name, cells in columns.items()}
    return pd.DataFrame(arrays, table.index, copy=False), inferred


class _DistinctCells:
    """The distinct cells of all columns in one series, so that each step is one call for all."""

    def __init__(self, columns: Mapping[str, pd.Series], source: str) -> None:
        self.names, self._source = list(columns), source
        row_count = len(next(iter(columns.values())))
        encoded = map_in_threads(_encode_dictionary, columns.values(), row_count=row_count)
        self._codes, uniques = zip(*encoded, strict=True)
        self.cells = pd.Series(pa.concat_arrays(uniques), dtype="str")
        self._sizes = list(map(len, uniques))
        self.column_ids = np.repeat(np.arange(len(columns)), self._sizes)

    def share_column(self, cells: pd.Series, others: pd.Series) -> np.ndarray:
        """For each of `cells`, whether its column has one of `others`."""
        return np.isin(self.column_ids[cells.index], self.column_ids[others.index])

    def describe_first(self, cells: pd.Series) -> str:
        name = self.names[self.column_ids[cells.index[0]]]
        return f"{self._source}: in column {name!r}, {cells.iloc[0]!r}"

    def expand(self, normalized: pd.Series, index: pd.Index) -> dict[str, pd.Series]:
        """The columns, with each cell replaced by its entry in `normalized`."""
        replacements, columns, start = pa.array(normalized), {}, 0
        for name, codes, size in zip(self.names, self._codes, self._sizes, strict=True):
            values, start = replacements[start : start + size], start + size
            if size > _MAX_DICTIONARY_SIZE:
                cells = pd.array(values.take(codes), "str")
            else:
                ids, categories = pd.factorize(pd.array(values, "str"))
                dtype = pd.CategoricalDtype(categories)
                cells = pd.Categorical.from_codes(
                    ids.astype(np.int16)[codes], dtype=dtype, validate=False
                )
            columns[name] = pd.Series(cells, index, copy=False)
        return columns


def _find_percentages(cells: pd.Series, normalized: pd.Series) -> np.ndarray:
    """Return which of `cells` have a percent sign, and are numbers once they are `normalized`."""
    is_percentage = cells.str.contains("%", regex=False).to_numpy(copy=True)
    is_percentage[is_percentage] = normalized[is_percentage].str.fullmatch(NUMBER_PATTERN)
    return is_percentage


def _validate_percentages(
    distinct: _DistinctCells,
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


def _encode_dictionary(cells: pd.Series) -> tuple[np.ndarray, pa.Array]:
    """Each cell's index among the distinct cells, and those. A missing cell is one of them."""
    encoded = pc.dictionary_encode(pa.array(cells), null_encoding="encode")
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    dtype = np.min_scalar_type(len(encoded.dictionary))
    return encoded.indices.to_numpy().astype(dtype), encoded.dictionary.cast(pa.large_string())


def _parse_plain_decimals(cells: pd.Series, expects_point: bool) -> np.ndarray | None:
    """A column of varied numbers with a decimal point, as floats. None for any other.

    This is only a fast path: `parse_numeric` gives the same values for the normalized text.
    """
    leading = set(get_leading_cells(cells))
    if len(leading) <= _MAX_LABEL_COUNT or not any(
        "." in cell and re.fullmatch(f" *{_NORMALIZED}", cell) for cell in leading
    ):
        return None
    texts = pa.array(cells)
    if any(cell.startswith(" ") for cell in leading):
        texts = pc.ascii_ltrim(texts, " ")
    try:
        values = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        is_missing = pc.is_in(texts, pa.array(_COMMON_MISSING_VALUES, texts.type))
        try:
            values = pc.if_else(is_missing, None, texts).cast(pa.float64())
        except pa.ArrowInvalid:
            return None
    if not pc.all(pc.is_finite(values)).as_py() or (
        not expects_point and pc.any(pc.match_substring_regex(texts, f"^{_AMBIGUOUS}$")).as_py()
    ):
        return None
    return values.to_numpy(zero_copy_only=False)


def _normalize_distinct(
    distinct: _DistinctCells,
    options: ParserOptions,
    defaults: ParserOptions,
    *,
    prefers_point: bool,
    has_point: bool,
) -> tuple[pd.Series, dict[str, Any]]:
    """`has_point` says that a column outside `distinct` has a decimal point."""
    cells = distinct.cells.str.strip(WHITESPACE)
    is_normalized = cells.str.fullmatch(_NORMALIZED)
    remaining = cells[~is_normalized].dropna()
    numerals = _extract_numerals(remaining)
    with_comma = numerals[~numerals.str.fullmatch(f"(?:{_WITH_POINT})")]
    has_point = bool(
        has_point
        or cells[is_normalized].str.contains(".", regex=False).any()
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
    cells = cells.mask(is_missing.reindex(cells.index, fill_value=False))
    for formatted in (_normalize_numerals(numerals, mark), dates):
        if len(formatted):
            cells = formatted.reindex(cells.index).fillna(cells)
    return cells, {"decimal": mark, "day_first": day_first}


def _select_decimal_mark(
    numerals: pd.Series,
    with_comma: pd.Series,
    distinct: _DistinctCells,
    defaults: ParserOptions,
    *,
    prefers_point: bool,
    has_point: bool,
) -> str | None:
    """`with_comma` are the `numerals` that require a decimal comma. None if none needs a mark."""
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
        ambiguous = ambiguous[distinct.share_column(ambiguous, with_comma)]
        if ambiguous.empty:
            return "point"
    raise UserError(
        f"{distinct.describe_first(ambiguous)} may hold a decimal mark or a thousands separator. "
        f"Set {format_key('decimal')} to point or comma."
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
    cells: pd.Series,
    name: str,
    codes: Sequence[Label] | Mapping[str, Sequence[Label]],
    percent: str | None = None,
) -> pd.Series:
    """Codes, or those of column `name`, are compared as numbers or dates, and else as labels."""
    if not (codes := _select_codes(codes, name)):
        return cells
    values, forms = parse_numeric(cells), list(map(normalize_label, codes))
    comparable = [code for code in codes if percent != "number" or "%" not in str(code)]
    is_code = np.isin(values, parse_setting_values(comparable))
    is_text = np.isnan(values)
    is_code[is_text] = normalize_labels(cells[is_text]).isin(forms).to_numpy()
    return cells.mask(is_code)


def _extract_numerals(cells: pd.Series) -> pd.Series:
    """The cells that are numbers under one decimal mark or the other, without currency symbols."""
    bare = cells.str.replace(_SYMBOLS, "", regex=True).str.replace("−", "-")
    bare = bare.str.replace(r"^\((.+)\)$", r"-\1", regex=True)  # accounting notation
    if len(non_ascii := bare[~bare.str.isascii()]):
        non_ascii = non_ascii.str.translate(_FULL_WIDTH_MARKS)
        bare.update(non_ascii.str.replace(r"\d", lambda digit: str(int(digit[0])), regex=True))
    return bare[bare.str.fullmatch(f"(?:{_WITH_POINT}|{_WITH_COMMA})")]


def _normalize_numerals(numerals: pd.Series, mark: str | None) -> pd.Series:
    """Each numeral with a decimal point. An ambiguous one is taken to have `mark`."""
    if mark == "comma":
        comma = numerals.str.fullmatch(f"(?:{_WITH_COMMA})")
    else:
        comma = ~numerals.str.fullmatch(f"(?:{_WITH_POINT})")
    with_point = numerals.str.replace(",", "")
    if not comma.any():
        return with_point
    return with_point.mask(comma, numerals.str.replace(".", "").str.replace(",", "."))


def _normalize_dates(
    dates: pd.Series, distinct: _DistinctCells, options: ParserOptions, defaults: ParserOptions
) -> tuple[pd.Series, bool | None]:
    """The dates in ISO format, and whether the day is first, if all columns agree on that."""
    if dates.empty:
        return dates, None
    year_last = dates[dates.str.fullmatch(_YEAR_LAST)]
    first, second = (year_last.str.extract(r"(\d+).(\d+)").astype(int)[part] for part in (0, 1))
    has_day_first, has_month_first = (
        distinct.share_column(year_last, year_last[part > 12]) for part in (first, second)
    )
    order = defaults.day_first if options.day_first is None else options.day_first
    if order is None:
        is_day_first, is_open = has_day_first, has_day_first == has_month_first
    else:
        is_day_first = np.full(len(year_last), order)
        is_contradicted = (has_day_first != has_month_first) & (has_day_first != order)
        is_open = is_contradicted & (options.day_first is None)
    if len(ambiguous := year_last[is_open & (first != second) & (first <= 12) & (second <= 12)]):
        raise UserError(
            f"{distinct.describe_first(ambiguous)} may have the day or the month first. Set "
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
