"""Normalize numbers that have symbols, thousands separators or a decimal comma."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.distinct_values import DistinctValues
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import NUMBER_PATTERN, get_leading_texts

# Numbers that are unambiguous and already in the normal form.
NORMALIZED_PATTERN = r"-?([0-9]+(\.([0-9]{1,2}|[0-9]{4,}))?|(0|[0-9]{4,})\.[0-9]+)"
_WITH_POINT = NUMBER_PATTERN + r"|[+-]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"
_WITH_COMMA = r"[+-]?((\d+,?\d*|,\d+)([eE][+-]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)"
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_SYMBOLS = "[ \u00a0\u202f\u2009'’$€£¥%]"
_FULL_WIDTH_MARKS = str.maketrans("\uff0e\uff0c\uff0d", ".,-")
_COMMON_MISSING_VALUES = ["", "?", ".", "NA", "N/A", "NULL", "null"]
_MAX_LABEL_COUNT = 32  # a column with so few values may hold labels, which keep their spelling


def normalize_numerals(
    values: pd.Series,
    distinct: DistinctValues,
    options: ParserOptions,
    defaults: ParserOptions,
    *,
    prefers_point: bool,
    has_point: bool,
) -> tuple[pd.Series, str | None]:
    """Rewrite the numbers among `values` with a decimal point, and without other separators.

    Args:
        values: The subset of `distinct.values` that does not match `NORMALIZED_PATTERN`.
        distinct: The table's distinct values.
        options: The parser options, whose `decimal` always applies.
        defaults: Another file's options, whose `decimal` applies unless `values` contradict it.
        prefers_point: Whether 1.234 is read with a decimal point if no value says otherwise.
        has_point: Whether a number outside `values` has a decimal point.

    Returns:
        The numbers as text, with their index in `values`, and the decimal mark. The mark is
        "point" or "comma", or None if it is unset and no number depends on it.

    Raises:
        UserError: A number such as 1,234 is ambiguous, and no option or other value decides.
    """
    numerals = _extract_numerals(values)
    mark = options.decimal or _select_decimal_mark(
        numerals, distinct, defaults.decimal, prefers_point=prefers_point, has_point=has_point
    )
    return _convert_to_point(numerals, mark), mark


def parse_plain_decimals(values: pd.Series, expects_point: bool) -> np.ndarray | None:
    """Return a column of varied numbers with a decimal point as floats, and None for any other.

    This is only a fast path: `parse_numeric` gives the same values for the normalized text. Unless
    `expects_point` is true, a column with an ambiguous number such as 1.234 gives None.
    """
    leading_texts = set(get_leading_texts(values))
    if len(leading_texts) <= _MAX_LABEL_COUNT or not any(
        "." in text and re.fullmatch(f" *{NORMALIZED_PATTERN}", text) for text in leading_texts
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


def _select_decimal_mark(
    numerals: pd.Series,
    distinct: DistinctValues,
    default_mark: str | None,
    *,
    prefers_point: bool,
    has_point: bool,
) -> str | None:
    """Return "point" or "comma", or None if none of `numerals` depends on the decimal mark."""
    with_comma = numerals[~numerals.str.fullmatch(f"(?:{_WITH_POINT})")]  # invalid with a point
    has_point = has_point or not numerals.str.fullmatch(f"(?:{_WITH_COMMA})").all()
    ambiguous, has_comma = numerals[numerals.str.fullmatch(_AMBIGUOUS)], bool(len(with_comma))
    unanimous = None if has_comma == has_point else "comma" if has_comma else "point"
    if ambiguous.empty:
        return unanimous if has_comma else None
    if default_mark:
        if unanimous in (None, default_mark):
            return default_mark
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


def _extract_numerals(values: pd.Series) -> pd.Series:
    """Return the `values` that are numbers under either decimal mark, without their symbols."""
    stripped = values.str.replace(_SYMBOLS, "", regex=True).str.replace("−", "-")
    stripped = stripped.str.replace(r"^\((.+)\)$", r"-\1", regex=True)  # accounting notation
    if len(non_ascii := stripped[~stripped.str.isascii()]):
        non_ascii = non_ascii.str.translate(_FULL_WIDTH_MARKS)
        stripped.update(non_ascii.str.replace(r"\d", lambda digit: str(int(digit[0])), regex=True))
    return stripped[stripped.str.fullmatch(f"(?:{_WITH_POINT}|{_WITH_COMMA})")]


def _convert_to_point(numerals: pd.Series, mark: str | None) -> pd.Series:
    """Return each numeral with a decimal point. An ambiguous one is read with `mark`."""
    if mark == "comma":
        has_decimal_comma = numerals.str.fullmatch(f"(?:{_WITH_COMMA})")
    else:
        has_decimal_comma = ~numerals.str.fullmatch(f"(?:{_WITH_POINT})")
    with_point = numerals.str.replace(",", "")
    if not has_decimal_comma.any():
        return with_point
    return with_point.mask(has_decimal_comma, numerals.str.replace(".", "").str.replace(",", "."))
