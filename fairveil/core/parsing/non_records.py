"""Find the rows of a normalized table that describe no person: units, descriptions and totals.

A word such as "Total" is never enough to flag a row, because it may be a category. The row's
numbers must also be consistent with a total.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.values import (
    MISSING_VALUES,
    NUMBER_PATTERN,
    YEAR_FIRST_PATTERN,
    parse_numeric,
)

UNITS, DESCRIPTIONS = "holds the columns' units", "describes the columns"
TOTALS, TRUNCATED = "holds totals or statistics of other rows", "is truncated"
_UNIT = re.compile(
    r"[%‰€$£¥#°²³]|^[-=_:+]{3,}$|\b(k?(eur|usd|gbp|chf|jpy|cny|cad|aud|inr|brl|sek|nok|dkk|pln)"
    r"|(euro|dollar|pound|year|yr|month|week|day|hour|minute|second|point|unit|lb)s?"
    r"|percent|pct|ratio|fraction|count|jahre|monate|tage|ans|mois|jours|años|anos|anni"
    r"|[mck]?[gm]|[md]?l|kwh?|mmhg|mmol|bpm|min|sec|yyyy|int|integer|float|double|numeric)\b",
    re.IGNORECASE,
)
_TOTAL_PATTERN = "total|totaal|summe|gesamt|ergebnis|razem|celkem|итог|всего|[合小总總][计計]|합계"
_SUMMARY_LABEL = re.compile(
    rf"{_TOTAL_PATTERN}|\b(sums?|summ?a|somm?[ae]|σ|all|overall|mean|average|avg|mittelwert"
    r"|durchschnitt|moyenne|m[eé]dia|promedio|median|min|minimum|max|maximum|std|stdev|sd|count)\b",
    re.IGNORECASE,
)
_NUMBER, _DATE = re.compile(NUMBER_PATTERN), re.compile(YEAR_FIRST_PATTERN)
_MISSING_VALUES = frozenset(MISSING_VALUES)
# The numbers of first and of last rows that are tested, and the number of rows at each end that
# they are compared with.
_LEADING_ROW_COUNT, _TRAILING_ROW_COUNT, _SAMPLE_ROW_COUNT = 3, 10, 50
_MAX_COLUMN_COUNT = 12  # the most numeric columns that are summed to test one row
_MIN_UNLABELED_ROW_COUNT = 5  # fewer rows, such as 1 and 2, add up to the next one by chance
_STATISTICS = (np.mean, np.median, np.min, np.max, len, lambda values: np.std(values, ddof=1))


class _Column:
    """A column whose first and last rows are inspected before all of it is parsed."""

    def __init__(self, values: pd.Series) -> None:
        self.values = values

    @cached_property
    def sample(self) -> dict[int, str]:
        """The text of the non-missing values in the first and last rows, by row index."""
        array, texts = self.values.array, {}
        for start in {0, max(0, len(array) - _SAMPLE_ROW_COUNT)}:
            for index, value in enumerate(array[start : start + _SAMPLE_ROW_COUNT].tolist(), start):
                if (
                    value is not None
                    and (text := str(value).strip()).lower() not in _MISSING_VALUES
                ):
                    texts[index] = text
        return texts

    @cached_property
    def sampled_numbers(self) -> dict[int, float]:
        return {i: float(text) for i, text in self.sample.items() if _NUMBER.fullmatch(text)}

    @cached_property
    def is_numeric(self) -> bool:
        return self.has_numeric_dtype or _is_majority(list(map(_is_number, self.sample.values())))

    @cached_property
    def has_numeric_dtype(self) -> bool:
        return self.values.dtype.kind in "iuf"

    @cached_property
    def numbers(self) -> np.ndarray:
        return parse_numeric(self.values)

    def has_category(self, index: int) -> bool:
        """Return whether row `index` has text that other sampled rows have too."""
        if self.is_numeric or index not in self.sample:
            return False
        return list(self.sample.values()).count(self.sample[index]) > 1

    def has_summary_label(self, index: int) -> bool:
        if self.has_numeric_dtype:
            return False
        return bool(_SUMMARY_LABEL.search(self.sample.get(index, "")))


def find_non_records(table: pd.DataFrame) -> dict[int, str]:
    """Map the position of each row that is no record to `UNITS`, `DESCRIPTIONS` or `TOTALS`."""
    if len(table) < 2:
        return {}
    columns = [_Column(values) for _, values in table.items()]
    causes = dict(_find_header_extensions(columns))
    causes |= dict.fromkeys(_find_subtotals(columns), TOTALS)
    trailing = range(max(1, len(table) - _TRAILING_ROW_COUNT), len(table))
    leading = range(min(_LEADING_ROW_COUNT, len(table)))
    candidates = [(index, range(index)) for index in trailing]
    candidates += [(index, range(index + 1, len(table))) for index in leading]
    for index, other_rows in candidates:
        if index not in causes and _is_summary(columns, index, other_rows, causes):
            causes[index] = TOTALS
    return dict(sorted(causes.items()))


def create_non_record_error(source: str, row_name: object, cause: str) -> UserError:
    return UserError(
        f"{source}: row {row_name} {cause}, and is not a person's record. Correct or remove that "
        f"row. If it is a record, set {format_key('check_rows')} to false."
    )


def format_non_record_notice(source: str, row_name: object, cause: str) -> str:
    return f"{source}: row {row_name} {cause}, so it gets no prediction."


def drop_rows(table: pd.DataFrame, indices: Sequence[int] | np.ndarray) -> pd.DataFrame:
    """Return `table` without the rows at `indices`, which count from 0."""
    return table.iloc[np.delete(np.arange(len(table)), indices)] if len(indices) else table


def is_unit(text: str) -> bool:
    return bool(_UNIT.search(text))


def _find_header_extensions(columns: Sequence[_Column]) -> Iterator[tuple[int, str]]:
    """Yield the index and cause of each leading row that continues the header.

    Such a row has text in numeric columns, and has no number or category in any column.
    """
    for index in range(_LEADING_ROW_COUNT):
        if any(_is_number(c.sample.get(index, "")) or c.has_category(index) for c in columns):
            return
        texts = [c.sample[index] for c in columns if c.is_numeric and index in c.sample]
        if _is_majority(list(map(is_unit, texts))):
            yield index, UNITS
        elif len(set(texts)) > 1:
            yield index, DESCRIPTIONS
        else:
            return


def _find_subtotals(columns: Sequence[_Column]) -> Iterator[int]:
    """Yield the indices of the subtotal rows.

    A subtotal row has a word for a total, and holds the sums of the rows since the previous such
    row. A column's labeled rows are yielded only if most of them are such sums.
    """
    for column in columns:
        if column.has_numeric_dtype or (column.is_numeric and column is not columns[0]):
            continue
        is_labeled = _find_total_labels(column.values)
        if not len(indices := np.flatnonzero(is_labeled)):
            continue
        filled = (c.numbers for c in columns if c.is_numeric and np.isfinite(c.numbers[indices[0]]))
        numbers = pd.DataFrame(dict(enumerate(islice(filled, _MAX_COLUMN_COUNT))))
        if numbers.empty:
            continue
        blocks = numbers[~is_labeled].groupby(is_labeled.cumsum()[~is_labeled])
        sums, maxima = (
            part.reindex(range(len(indices))).to_numpy() for part in (blocks.sum(), blocks.max())
        )
        stated = numbers.to_numpy()[indices]
        is_sum = np.isclose(stated, sums, rtol=1e-3, atol=0) & (stated != 0)
        is_subtotal = 2 * is_sum.sum(axis=1) > (np.abs(stated) > 0).sum(axis=1)
        if _is_majority(is_subtotal & (is_sum & (stated > maxima)).any(axis=1)):
            yield from indices[is_subtotal].tolist()


def _find_total_labels(values: pd.Series) -> np.ndarray:
    if isinstance(values.dtype, pd.CategoricalDtype):
        is_label = _find_total_labels(values.array.categories.to_series())
        return np.append(is_label, False)[values.array.codes]
    if values.dtype != "str" and pd.api.types.infer_dtype(values) != "string":
        return np.zeros(len(values), bool)
    return values.astype("str").str.contains(_TOTAL_PATTERN, case=False).to_numpy()


def _is_summary(
    columns: Sequence[_Column], index: int, other_rows: range, excluded: Collection[int]
) -> bool:
    """Return whether row `index` summarizes the `other_rows` that are not `excluded`."""
    labeled = [column for column in columns if column.has_summary_label(index)]
    numeric = (
        column for column in columns if column.is_numeric and column.sampled_numbers.get(index)
    )
    filled = list(islice(numeric, _MAX_COLUMN_COUNT))
    stated = [column.sampled_numbers[index] for column in filled]
    # A sum exceeds its terms, which the sample shows without parsing a whole column.
    is_largest = [
        all(
            abs(number) < abs(value)
            for i, number in column.sampled_numbers.items()
            if i in other_rows and i not in excluded
        )
        for column, value in zip(filled, stated, strict=True)
    ]
    if not (labeled or _is_majority(is_largest)):
        return False

    is_term = np.zeros(len(columns[0].values), bool)
    is_term[other_rows.start : other_rows.stop] = True
    is_term[list(excluded)] = False
    terms = [column.numbers[is_term & ~np.isnan(column.numbers)] for column in filled]
    pairs = [(value, part) for value, part in zip(stated, terms, strict=True) if len(part) > 1]
    is_sum = [
        abs(value) > np.abs(part).max() and _is_rounded(value, part.sum(), len(part))
        for value, part in pairs
    ]
    has_category = any(column.has_category(index) for column in columns if column not in labeled)
    if _is_majority(is_sum):
        has_empty_text = any(
            not c.is_numeric and c.sample and index not in c.sample for c in columns
        )
        if labeled or (has_empty_text and not has_category):
            return True
        return is_term.sum() >= _MIN_UNLABELED_ROW_COUNT and (sum(is_sum) > 1 or not has_category)

    # The remaining evidence is weaker. It requires a summary label that occurs only once in its
    # column, and no category elsewhere in the row.
    labels = [c.sample[index] for c in labeled if (c.values == c.values.iloc[index]).sum() == 1]
    if has_category or not labels:
        return False
    if not filled:
        has_zero = any(index in column.sampled_numbers for column in columns)
        return not has_zero and any(re.search(_TOTAL_PATTERN, text.lower()) for text in labels)
    is_aggregate = [
        matches_sum
        or abs(value) > 2 * np.abs(part).max()
        or (not value.is_integer() and _is_rounded(value, part.mean()))
        for matches_sum, (value, part) in zip(is_sum, pairs, strict=True)
    ]
    is_varied = any(len(np.unique(part)) > 2 for _, part in pairs)  # 1 is the maximum of any flag
    return _is_majority(is_aggregate) or (
        is_varied
        and any(
            all(_is_rounded(value, statistic(part)) for value, part in pairs)
            for statistic in _STATISTICS
        )
    )


def _is_rounded(stated: float, exact: float, term_count: int = 1) -> bool:
    """Return whether `stated` equals `exact` to the number of decimals that `stated` shows.

    If `exact` is a sum of `term_count` rounded terms, the tolerance covers their rounding too.
    """
    decimal_count = len(np.format_float_positional(stated).partition(".")[2])
    tolerance = 0.5 * 10.0**-decimal_count * (term_count**0.5 if decimal_count else 1)
    return abs(stated - exact) <= tolerance + 1e-6 * abs(exact)


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _DATE.fullmatch(text))


def _is_majority(flags: Sequence[bool] | np.ndarray) -> bool:
    return 2 * int(np.count_nonzero(flags)) > len(flags)
