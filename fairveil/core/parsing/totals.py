"""Test whether a row holds totals or statistics of other rows.

A word such as "Total" is never enough to flag a row, because it may be a category. The row's
numbers must also be consistent with a total, more closely than a record's are by chance.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from math import comb, isqrt, prod

import numpy as np
import pandas as pd

from fairveil.core.parsing.sampled_column import SampledColumn, is_majority

_TOTAL_PATTERN = "total|totaal|summe|gesamt|ergebnis|razem|celkem|итог|всего|[合小总總][计計]|합계"
_SUMMARY_LABEL = re.compile(
    rf"{_TOTAL_PATTERN}|\b(sums?|summ?a|somm?[ae]|σ|all|overall|mean|average|avg|mittelwert"
    r"|durchschnitt|moyenne|m[eé]dia|promedio|median|min|minimum|max|maximum|std|stdev|sd|count)\b",
    re.IGNORECASE,
)
_MAX_COLUMN_COUNT = 12  # the most numeric columns that are summed to test one row
_MEAN_ROW_COUNT = 3  # the number of last rows that may hold means without a label
# A row is flagged if a record would match the other rows as closely with a lower probability.
_MAX_PROBABILITY = 1e-6
# The assumed probability that a record has a unique summary label, or lacks all of a table's text.
_LABEL_PROBABILITY = 1e-3
_MIN_CATEGORY_ROW_COUNT = 30  # in fewer rows, a category such as "Average" often occurs only once
_STATISTICS = (np.mean, np.median, np.min, np.max, len, lambda values: np.std(values, ddof=1))


def find_subtotals(columns: Sequence[SampledColumn]) -> Iterator[int]:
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
        is_evidence = is_sum & (stated > maxima) & is_subtotal[:, None]
        totals = np.abs(stated[is_evidence])
        probability = prod(np.abs(maxima[is_evidence]) / totals * np.clip(1 / totals, 2e-3, 1))
        if (
            is_majority(is_evidence.any(axis=1))
            and probability * _LABEL_PROBABILITY < _MAX_PROBABILITY
        ):
            yield from indices[is_subtotal].tolist()


def _find_total_labels(values: pd.Series) -> np.ndarray:
    """Return a mask of the `values` that contain a word for "total"."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        is_label = _find_total_labels(values.array.categories.to_series())
        return np.append(is_label, False)[values.array.codes]
    if values.dtype != "str" and pd.api.types.infer_dtype(values) != "string":
        return np.zeros(len(values), bool)
    return values.astype("str").str.contains(_TOTAL_PATTERN, case=False).to_numpy()


def is_summary(
    columns: Sequence[SampledColumn], index: int, other_rows: range, excluded: Collection[int]
) -> bool:
    """Return whether row `index` summarizes the `other_rows` that are not `excluded`."""
    labeled = [column for column in columns if _has_summary_label(column, index)]
    numeric = (c for c in columns if c.is_numeric and index in c.sampled_numbers)
    filled = list(islice(numeric, _MAX_COLUMN_COUNT))
    stated = [column.sampled_numbers[index] for column in filled]
    # A sum exceeds its terms, which the sample shows without parsing a whole column.
    may_have_sum = any(
        all(
            abs(number) < abs(value)
            for i, number in column.sampled_numbers.items()
            if i in other_rows and i not in excluded
        )
        for column, value in zip(filled, stated, strict=True)
    )
    has_category = any(column.has_category(index) for column in columns if column not in labeled)
    has_text = any(index in c.sample and index not in c.sampled_numbers for c in columns)
    row_count = len(columns[0].values)
    may_have_only_means = not has_text and index >= row_count - _MEAN_ROW_COUNT
    if not (labeled or may_have_sum or may_have_only_means):
        return False

    is_term = np.zeros(row_count, bool)
    is_term[other_rows.start : other_rows.stop] = True
    is_term[list(excluded)] = False
    pairs = []
    for column, value in zip(filled, stated, strict=True):
        terms = column.numbers[is_term & ~np.isnan(column.numbers)]
        if len(terms) > 1 and terms.any():
            if not (labeled or may_have_sum or _is_rounded(value, terms.mean())):
                return False
            pairs.append((value, terms))
    labels = [c for c in labeled if (c.values == c.values.iloc[index]).sum() == 1]
    missing_probability = _estimate_missing_probability(columns, index)
    # Imputation gives a record the means too, so they count only in a row without a category.
    allows_means = not has_category and (len(pairs) > 1 or missing_probability < 1)
    probability = _estimate_match_probability(
        pairs, allows_means=allows_means, needs_sum=not (labels or may_have_only_means)
    )
    prior = missing_probability * (_LABEL_PROBABILITY if labels else 1)
    lacks_text = not has_text and any(not c.is_numeric and c.sample for c in columns)
    if lacks_text and any(_is_sum(value, terms) for value, terms in pairs):
        prior = min(prior, _LABEL_PROBABILITY)
    if probability < 1 and probability * prior < _MAX_PROBABILITY:
        return True

    # The remaining evidence is weaker. It requires a summary label that occurs only once in its
    # column and is no category, and no category elsewhere in the row.
    if row_count < _MIN_CATEGORY_ROW_COUNT:
        labels = [c for c in labels if not c.may_be_categorical or missing_probability < 1]
    if has_category or not labels:
        return False
    if not filled:
        return any(re.search(_TOTAL_PATTERN, column.sample[index].lower()) for column in labels)
    return _matches_statistics([(value, terms) for value, terms in pairs if value])


def _has_summary_label(column: SampledColumn, index: int) -> bool:
    """Return whether row `index` has a word such as Total or Mean in `column`."""
    if column.has_numeric_dtype:
        return False
    return bool(_SUMMARY_LABEL.search(column.sample.get(index, "")))


def _matches_statistics(pairs: Sequence[tuple[float, np.ndarray]]) -> bool:
    """Return whether most values are aggregates of their terms, or all are the same statistic.

    `pairs` has the tested row's value and the other rows' values (the terms) for each column.
    """
    is_aggregate = [
        _is_sum(value, terms)
        or abs(value) > 2 * np.abs(terms).max()
        or (not value.is_integer() and _is_rounded(value, terms.mean()))
        for value, terms in pairs
    ]
    is_varied = any(len(np.unique(terms)) > 2 for _, terms in pairs)  # 1 is any flag's maximum
    return is_majority(is_aggregate) or (
        is_varied
        and any(
            all(_is_rounded(value, statistic(terms)) for value, terms in pairs)
            for statistic in _STATISTICS
        )
    )


def _estimate_match_probability(
    pairs: Sequence[tuple[float, np.ndarray]], *, allows_means: bool, needs_sum: bool
) -> float:
    """Estimate the probability that a record matches the sums or means of other rows as well.

    `pairs` has the row's value and the other rows' values for each column. The result is 1 unless
    most values match and one is a sum, or all are means and `needs_sum` is false.
    """
    sums, means = [], []
    for value, terms in pairs:
        if _is_sum(value, terms):
            # The record would be the largest, with a Pareto tail of index 1 beyond the others.
            density = np.abs(terms).max() / value / value / (len(terms) + 1)
            sums.append(min(1, 2 * _get_tolerance(value, len(terms)) * density))
        elif allows_means and _is_rounded(value, terms.mean()):
            means.append(_estimate_value_probability(value, terms))
    match_count, min_count = len(sums) + len(means), len(pairs) // 2 + 1 if sums else len(pairs)
    if match_count < min_count or (needs_sum and not sums):
        return 1
    return comb(len(pairs), match_count) * prod(sums + means)


def _estimate_value_probability(value: float, terms: np.ndarray) -> float:
    """Estimate the probability that a record has `value`, from the `terms` that are nearest."""
    distances, tolerance = np.abs(terms - value), _get_tolerance(value)
    neighbor_count = isqrt(len(terms)) + 1
    radius = np.partition(distances, neighbor_count - 1)[neighbor_count - 1]
    expected_count = neighbor_count * tolerance / max(radius, tolerance)
    if not value.is_integer() and (terms == terms.round()).all():
        expected_count /= len(terms)  # it would also be the only fraction in its column
    return max(float(expected_count), int(np.count_nonzero(distances <= tolerance))) / len(terms)


def _estimate_missing_probability(columns: Sequence[SampledColumn], index: int) -> float:
    """Return the fraction of the sampled rows that lack every value that row `index` lacks."""
    rows = set().union(*(column.sample for column in columns))
    lacking = rows.difference(*(column.sample for column in columns if index not in column.sample))
    return max(1, len(lacking)) / max(1, len(rows))


def _is_sum(stated: float, terms: np.ndarray) -> bool:
    """Return whether `stated` is the rounded sum of `terms`, and exceeds each in magnitude."""
    return abs(stated) > np.abs(terms).max() and _is_rounded(stated, terms.sum(), len(terms))


def _is_rounded(stated: float, exact: float, term_count: int = 1) -> bool:
    """Return whether `stated` equals `exact`, to within the tolerance of `_get_tolerance`."""
    return abs(stated - exact) <= _get_tolerance(stated, term_count)


def _get_tolerance(stated: float, term_count: int = 1) -> float:
    """Return the largest rounding error of `stated`, given the number of decimals that it shows.

    If it is a sum of `term_count` rounded terms, the tolerance covers their rounding too.
    """
    decimal_count = len(np.format_float_positional(stated).partition(".")[2])
    tolerance = 0.5 * 10.0**-decimal_count * (term_count**0.5 if decimal_count else 1)
    return tolerance + 1e-6 * abs(stated)
