"""Assign each row to a period, from a column of dates or labels, and order the periods by time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.normalization import convert_to_text
from fairveil.core.parsing.values import (
    NUMBER_PATTERN,
    YEAR_FIRST_PATTERN,
    parse_numeric,
    round_number,
)
from fairveil.runner.audit.settings import validate_complete

MAX_PERIOD_COUNT = 400
MAX_DAY_COUNT = 31  # more distinct days than this are grouped by calendar month
MAX_UNORDERED_COUNT = 31  # more labels than this that name no time are a wrong column

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = re.compile(
    r"(?<![a-z])(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)(?![a-z])"
)
_QUARTER_OR_HALF = re.compile(r"(?<![a-z])([qh]) ?([1-4])(?![0-9])")
_COMPACT_DATE = r"^((?:19|20)[0-9]{2})([01][0-9])([0-3][0-9])(?:\.0)?$"
# A spreadsheet stores a date as its number of days since this one.
_SERIAL_EPOCH = np.datetime64("1899-12-30")
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 32_874, 54_789  # the starts of 1990 and 2050
_TIME_HINT = "Write periods as dates, or as labels such as 2026-01, Q1 2026 or January."

# The unit of a label, such as "q" for a quarter, and numbers that sort such labels by time.
type _Time = tuple[str, tuple[float, ...]]


@dataclass(frozen=True)
class Periods:
    names: tuple[str, ...]  # in the order of time
    ids: np.ndarray  # each row's index in `names`
    note: str = ""  # states how the periods were formed, unless that is obvious

    def list_row_indices(self) -> list[np.ndarray]:
        """Return the indices of each period's rows."""
        order = np.argsort(self.ids.astype(np.int16), kind="stable")
        return np.split(order, np.bincount(self.ids).cumsum()[:-1])


def read_periods(values: pd.Series, location: str) -> Periods:
    """Return the periods of the normalized column `values`. `location` starts an error message."""
    validate_complete(values, location)
    codes, distinct = pd.factorize(values)
    texts = convert_to_text(pd.Series(distinct)).str.replace(_COMPACT_DATE, r"\1-\2-\3", regex=True)
    is_date = texts.str.fullmatch(YEAR_FIRST_PATTERN).to_numpy()
    if not is_date.any() and (days := _convert_serial_dates(texts)) is not None:
        periods = _group_dates(days, str(values.name))
        note = f"The numbers in {values.name!r} are read as a spreadsheet's serial dates."
        periods = replace(periods, note=f"{note} {periods.note}".strip())
    elif is_date[codes].mean() > 0.5:
        days = pd.to_datetime(texts.str[:10], format="%Y-%m-%d", errors="coerce").to_numpy()
        if len(invalid := values[(np.isnat(days) | ~is_date)[codes]]):
            raise UserError(
                f"{location}: {values.name!r} holds dates, but row {invalid.index[0]} has "
                f"{str(invalid.iloc[0])!r}, which is no date. Correct or remove that row."
            )
        periods = _group_dates(days.astype("datetime64[D]"), str(values.name))
    else:
        _validate_period_count(len(texts), values, location)
        periods = _order_labels(texts.tolist(), str(values.name), location)
    _validate_period_count(len(periods.names), values, location)
    return Periods(periods.names, periods.ids[codes], periods.note)


def _validate_period_count(count: int, values: pd.Series, location: str) -> None:
    if count > MAX_PERIOD_COUNT:
        raise UserError(
            f"{location}: {values.name!r} gives {count:,} periods, and the limit is "
            f"{MAX_PERIOD_COUNT}. Its first value is {str(values.iloc[0])!r}. {_TIME_HINT}"
        )


def _convert_serial_dates(texts: pd.Series) -> np.ndarray | None:
    """Return `texts` as days, or None unless all of them are a spreadsheet's serial dates."""
    numbers = parse_numeric(texts)
    if not ((numbers >= _MIN_SERIAL_DATE) & (numbers < _MAX_SERIAL_DATE)).all():
        return None
    return _SERIAL_EPOCH + numbers.astype(int).astype("timedelta64[D]")


def _group_dates(days: np.ndarray, column: str) -> Periods:
    distinct, ids = np.unique(days, return_inverse=True)
    note = ""
    if len(distinct) > MAX_DAY_COUNT:
        note = f"The {len(distinct):,} dates in {column!r} are grouped by calendar month."
        distinct, ids = np.unique(days.astype("datetime64[M]"), return_inverse=True)
    return Periods(tuple(map(str, distinct)), ids, note)


def _order_labels(labels: Sequence[str], column: str, location: str) -> Periods:
    """Order `labels` by time, and merge the spellings of one period, such as Jan and January."""
    times = _parse_times(labels)
    keys: Sequence[object]
    order: Sequence[object]
    if times:
        keys, order, note = times, _sort_times(times), ""
    elif len(labels) <= MAX_UNORDERED_COUNT:
        keys = [" ".join(label.casefold().split()) for label in labels]
        order = list(dict.fromkeys(keys))
        note = (
            f"The labels in {column!r} cannot be ordered by time, so the periods are in the order "
            f"of their first rows. {_TIME_HINT}"
        )
    else:
        raise UserError(
            f"{location}: the {len(labels)} values of {column!r} cannot be read as times of one "
            f"kind: {format_names(labels)}. {_TIME_HINT}"
        )
    indices = {key: index for index, key in enumerate(order)}
    ids = np.array([indices[key] for key in keys])
    _, first_indices = np.unique(ids, return_index=True)
    return Periods(tuple(labels[index].removesuffix(".0") for index in first_indices), ids, note)


def _parse_times(labels: Sequence[str]) -> list[_Time]:
    """Return the time of each label, or an empty list unless all are times of the same kind."""
    if all(re.fullmatch(NUMBER_PATTERN, label) for label in labels):
        numbers = [float(round_number(label)) for label in labels]
        # 2026.1 and 2026.10 are equal numbers, but different months.
        if len(set(numbers)) == len({label.removesuffix(".0") for label in labels}):
            return [("", (number,)) for number in numbers]
    times = [time for label in labels if (time := _parse_time(label.casefold()))]
    kinds = {(unit, len(numbers)) for unit, numbers in times}
    return times if len(times) == len(labels) and len(kinds) == 1 else []


def _parse_time(label: str) -> _Time | None:
    """Parse a lowercase label such as `2026-01`, `jan-26`, `q1 2026`, `2026-w05` or `wave 3`."""
    if month := _MONTH.search(label):
        unit, index, remainder = "month", _MONTHS.index(month[0][:3]) + 1, _MONTH.sub("", label)
        # In "Jan 26", the number may be a day.
        year = re.fullmatch(r"\W*([0-9]{4})?\W*|\.? ?[-/'’]([0-9]{2})", remainder)
    elif part := _QUARTER_OR_HALF.search(label):
        unit, index, remainder = part[1], int(part[2]), _QUARTER_OR_HALF.sub("", label)
        year = re.fullmatch(r"[\W_]*(?:fy ?)?(?:([0-9]{4})|([0-9]{2}))?[\W_]*", remainder)
    else:
        unit = re.sub(r"[\W0-9_]", "", label)
        match list(map(int, re.findall("[0-9]+", label))):
            case [number]:
                return unit, (number,)
            case [first, second] if max(first, second) >= 1000:
                return unit or "month", (first, second) if first >= 1000 else (second, first)
        return None
    if not year:
        return None
    if year[1] or year[2]:
        return unit, (int(year[1] or f"{'19' if year[2] >= '69' else '20'}{year[2]}"), index)
    return unit, (index,)


def _sort_times(times: Sequence[_Time]) -> list[_Time]:
    """Sort the distinct `times`. Consecutive months without a year may run past December."""
    ordered = sorted(set(times))
    if ordered[0] == ("month", (1,)):
        months = [numbers[0] for _, numbers in ordered]
        starts = [index for index, month in enumerate(months) if (month - 2) % 12 + 1 not in months]
        if len(starts) == 1:
            return ordered[starts[0] :] + ordered[: starts[0]]
    return ordered
