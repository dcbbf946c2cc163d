"""Normalize dates to ISO format, and infer whether the day or the month comes first."""

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.distinct_values import DistinctValues
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import TIME_PATTERN, YEAR_FIRST_PATTERN

_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})" + TIME_PATTERN
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED_MONTH = rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](\d\d|\d{{4}})" + TIME_PATTERN
_DATE = f"(?:{YEAR_FIRST_PATTERN}|{_YEAR_LAST}|{_NAMED_MONTH})"


def normalize_dates(
    values: pd.Series, distinct: DistinctValues, options: ParserOptions, defaults: ParserOptions
) -> tuple[pd.Series, bool | None]:
    """Rewrite the dates among `values`, a subset of `distinct.values`, in ISO format.

    The order of day and month is `options.day_first`, or else `defaults.day_first`, or else the
    order that the other dates of the same column show.

    Returns:
        The dates as text, with their index in `values`, and the inferred `day_first`. That is None
        unless the dates show one order, and no column contradicts it.

    Raises:
        UserError: A date such as 01/02/2024 is ambiguous, and its column shows no order, both
            orders, or the opposite of `defaults.day_first`.
    """
    dates = values[values.str.fullmatch(_DATE)]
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
    ambiguous = year_last[is_undecided & (first != second) & (first <= 12) & (second <= 12)]
    if len(ambiguous):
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
