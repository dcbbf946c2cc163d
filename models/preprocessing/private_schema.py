"""A schema whose undeclared columns are estimated within a privacy budget.

Two noised histograms determine such a column's type and its whole encoding. The first counts its
missing values, its codes such as V58, its other text, each of a fixed list of numeric codes, and
its other numbers by octave (the interval between two powers of two). The second places the bounds
and knots of numbers, or finds the categories that are common enough to name. Each row adds one to
one bin of each histogram, whatever the other rows hold. The columns' names are public. A target
that is an amount counts as one more such column, even if its range is declared.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_setting, select_hint
from fairveil.core.parsing.values import count_labels, parse_numeric
from fairveil.models.preprocessing.amounts import summarize_histogram
from fairveil.models.preprocessing.codes import CANDIDATE_CODES, are_negative_codes, is_far_value
from fairveil.models.preprocessing.derivation import (
    MAX_CATEGORY_COUNT,
    MIN_CATEGORY_FRACTION,
    MIN_CATEGORY_SIZE,
    count_letter_codes,
)
from fairveil.models.preprocessing.knots import add_even_knots, count_private_segments
from fairveil.models.preprocessing.schema import (
    CategoricalColumn,
    Column,
    NumericColumn,
    Schema,
    SchemaHints,
)
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.row_sums import PrivateRowSums
from fairveil.models.target import AmountHint, AmountTarget

SCHEMA_FRACTION = 0.3

_POWERS = 2.0 ** np.arange(-30, 51)
_OCTAVES = np.concatenate([-_POWERS[::-1], _POWERS])
_ZERO_INDEX = len(_POWERS) - 1  # the index of the bin that contains 0
_BIN_STDS = 4  # the least expected count of a bin, in standard deviations of the noise
_THRESHOLD_STDS = 5  # an empty bin passes less than once in three million
_TAIL_FRACTION = 0.005
_MAX_BIN_COUNT, _MIN_EMPTY_BIN_COUNT, _DECLARED_BIN_COUNT = 128, 8, 24
_MIN_MAGNITUDE = 4 * _POWERS[0]


def get_reservation(column_count: int) -> dict[str, Any]:
    """Return the arguments that reserve two releases for each of the undeclared columns."""
    return {"fraction": SCHEMA_FRACTION, "steps": 2 * column_count, "selects": True}


def estimate_schema(
    table: pd.DataFrame, labels: np.ndarray, hints: SchemaHints, budget: PrivacyBudget
) -> Schema:
    """Keep the declared columns, and estimate the others from the training rows in `table`.

    A column or a category whose counts are below the noise threshold is dropped. Declared bounds
    get even segments, which read no data. `labels` are read only if they are amounts.
    """
    declared, nominal, target = hints.declared, hints.nominal, hints.target
    categorical = {*nominal, *(c.name for c in declared if isinstance(c, CategoricalColumn))}
    segment_count = hints.segment_count or count_private_segments(
        budget.row_count,
        budget.epsilon / budget.noise_factor,
        len(set(table.columns) - categorical),
    )
    columns_by_name: dict[str, Column | None] = {
        c.name: add_even_knots(c, segment_count) for c in declared
    }
    undeclared = [name for name in table.columns if name not in columns_by_name]
    if estimated_count := hints.count_estimated_columns(len(table.columns)):
        sums = budget.reserve(**get_reservation(estimated_count))
        columns_by_name |= {
            n: _estimate_column(table[n], sums, n in nominal, segment_count) for n in undeclared
        }
    columns = tuple(column for name in table.columns if (column := columns_by_name[name]))
    if undeclared and not columns:
        raise UserError(
            f"{budget.row_count} training rows are too few to estimate any column's bounds or "
            f"categories at epsilon = {budget.epsilon:g}. Declare them in "
            f"{format_setting('data.bounds')} and {format_setting('data.categories')}, or "
            "raise epsilon."
        )
    if isinstance(target, AmountHint):
        return Schema(columns=columns, target=_estimate_amount(labels, target, sums))
    return Schema(columns=columns, target=target)


def _estimate_amount(amounts: np.ndarray, hint: AmountHint, sums: PrivateRowSums) -> AmountTarget:
    """Estimate the distribution of a target's `amounts`, and their range unless it is declared."""
    if hint.bounds:
        edges = np.linspace(*hint.bounds, _DECLARED_BIN_COUNT + 1)
        return summarize_histogram(edges, _release_cumulative(amounts, edges, sums), *hint.bounds)
    octaves = _clear_noise(sums.release(_compute_histogram(amounts, _OCTAVES), sensitivity=1), sums)
    if octaves.any():
        edges = _split_octaves(octaves, sums)
        cumulative = _release_cumulative(amounts, edges, sums)
        low, high = _find_range(edges, cumulative, octaves.sum(), sums)
        if max(-low, high) >= _MIN_MAGNITUDE:
            return summarize_histogram(edges, cumulative, low if abs(low) > _POWERS[0] else 0, high)
    setting = select_hint("data.bounds", "target_bounds")
    raise UserError(
        f"the training rows are too few to estimate the range of {hint.name!r} at this epsilon, or "
        f"nearly all of them are 0. Declare it in {setting}, or raise epsilon."
    )


def _estimate_column(
    values: pd.Series, sums: PrivateRowSums, is_nominal: bool, segment_count: int
) -> Column | None:
    """Estimate the encoding of `values` in two releases of `sums`.

    The result is None for a categorical column in which no category passes the noise threshold.
    """
    numbers = parse_numeric(values)
    present = numbers[~np.isnan(numbers)]
    missing = values.isna().sum()
    letter_codes = count_letter_codes(count_labels(values[np.isnan(numbers)]))
    text = len(values) - missing - len(present) - letter_codes
    candidate_ids = pd.Index(CANDIDATE_CODES).get_indexer(present)
    exact = [
        np.array([missing, letter_codes, text]),
        np.bincount(candidate_ids + 1, minlength=1 + len(CANDIDATE_CODES))[1:],
        _compute_histogram(present[candidate_ids < 0], _OCTAVES),
    ]
    noised = _clear_noise(sums.release(np.concatenate(exact), sensitivity=1), sums)
    (missing, letter_codes, text), candidates, octaves = np.split(noised, [3, 3 + len(exact[1])])

    min_count = max(MIN_CATEGORY_SIZE, MIN_CATEGORY_FRACTION * sums.row_count)
    if not is_nominal and letter_codes < min_count and octaves.sum() + candidates.sum() > text:
        is_code = _identify_codes(candidates, octaves)
        octaves += _compute_histogram(CANDIDATE_CODES, _OCTAVES, candidates * ~is_code)
        codes = CANDIDATE_CODES[is_code]
        (low, *knots, high), fill = _estimate_edges(
            present[~np.isin(present, codes)], octaves, sums, segment_count
        )
        return NumericColumn(
            name=values.name,
            low=low,
            high=high,
            fill=fill,
            flag_missing=bool(missing + text >= min_count),
            codes=tuple(codes),
            accepts_text=True,
        ).with_knots(knots)
    counts = sums.select_keys(count_labels(values))
    categories = [name for name, count in counts.items() if count >= min_count][:MAX_CATEGORY_COUNT]
    return (
        CategoricalColumn(name=values.name, categories=tuple(sorted(categories)))
        if categories
        else None
    )


def _identify_codes(candidate_counts: np.ndarray, octaves: np.ndarray) -> np.ndarray:
    """Mark the `CANDIDATE_CODES` that were seen, and that the amounts' octaves do not explain."""
    is_seen, seen_octaves = candidate_counts > 0, np.flatnonzero(octaves)
    if not len(seen_octaves):
        return np.zeros(len(is_seen), bool)
    low, high = _OCTAVES[seen_octaves[0]], _OCTAVES[seen_octaves[-1] + 1]
    is_code = np.array([code > high and is_far_value(code, high, low) for code in CANDIDATE_CODES])
    is_negative = CANDIDATE_CODES < 0
    if seen_octaves[0] >= _ZERO_INDEX and are_negative_codes(
        CANDIDATE_CODES[is_seen & is_negative], len(seen_octaves), _OCTAVES[seen_octaves[-1]]
    ):
        is_code |= is_negative
    return is_seen & is_code


def _estimate_edges(
    values: np.ndarray, octaves: np.ndarray, sums: PrivateRowSums, segment_count: int
) -> tuple[list[float], float]:
    """Estimate a column's bounds with the knots between them, and its median, in one release."""
    edges = _split_octaves(octaves, sums)
    cumulative = _release_cumulative(values, edges, sums)
    low, high = _find_range(edges, cumulative, octaves.sum(), sums)
    median = np.interp(cumulative[[0, -1]].mean(), cumulative, edges)
    # The count of a bin with many rows is capped, so that it does not take all the knots.
    capped = np.append(
        0, np.diff(cumulative).clip(max=2 * _compute_bin_size(octaves, sums)).cumsum()
    )
    start, end = np.interp([low, high], edges, capped)
    knots = np.interp(np.linspace(start, end, segment_count + 1), capped, edges)
    if max(-low, high) < _MIN_MAGNITUDE:  # nearly all values are zero
        return [0.0, 1.0], 0.0
    return np.where(np.abs(knots) <= _POWERS[0], 0, knots).tolist(), float(median)


def _clear_noise(counts: np.ndarray, sums: PrivateRowSums) -> np.ndarray:
    """Return the released `counts`, with 0 for each that noise alone could explain."""
    return counts * (counts >= MIN_CATEGORY_SIZE + _THRESHOLD_STDS * sums.noise_multiplier)


def _compute_bin_size(octaves: np.ndarray, sums: PrivateRowSums) -> float:
    """Return the number of rows for each bin of the second histogram, given the first's counts."""
    return max(_BIN_STDS * sums.noise_multiplier, octaves.sum() / _MAX_BIN_COUNT)


def _split_octaves(octaves: np.ndarray, sums: PrivateRowSums) -> np.ndarray:
    """Return the edges that cut each octave with a nonzero count into bins of about equal mass.

    One more bin lies beyond each end, where sparse octaves may have been lost in the noise.
    """
    bin_size = _compute_bin_size(octaves, sums)
    parts = [
        np.linspace(
            _OCTAVES[index],
            _OCTAVES[index + 1],
            1 + (1 if index == _ZERO_INDEX else math.ceil(octaves[index] / bin_size)),
        )
        for index in np.flatnonzero(octaves)
    ]
    first, last = np.flatnonzero(octaves)[[0, -1]]
    return np.unique(np.concatenate([*parts, _OCTAVES.take([first - 1, last + 2], mode="clip")]))


def _release_cumulative(values: np.ndarray, edges: np.ndarray, sums: PrivateRowSums) -> np.ndarray:
    """Release the histogram of `values`, and return its strictly increasing counts at `edges`."""
    from scipy.optimize import isotonic_regression  # slow to import

    counts = sums.release(_compute_histogram(values, edges), sensitivity=1)
    for ordered in (counts, counts[::-1]):
        _clear_empty_end(ordered, sums.noise_multiplier)
    return isotonic_regression(np.append(0, counts.cumsum())).x + np.linspace(0, 1e-3, len(edges))


def _find_range(
    edges: np.ndarray, cumulative: np.ndarray, row_count: float, sums: PrivateRowSums
) -> np.ndarray:
    """Return the lower and the upper bound, given the released `cumulative` counts at `edges`.

    Beyond each bound lies only noise, or a small fraction of the `row_count` rows.
    """
    tail = min(_TAIL_FRACTION * row_count + 2 * sums.noise_multiplier, np.ptp(cumulative) / 4)
    return np.interp([cumulative[0] + tail, cumulative[-1] - tail], cumulative, edges)


def _clear_empty_end(counts: np.ndarray, noise_std: float) -> None:
    """Set a long leading run of bins to zero if it holds only noise, which would add up."""
    length = int(np.argmax(counts > _BIN_STDS * noise_std))
    if length >= _MIN_EMPTY_BIN_COUNT and counts[:length].sum() < 3 * noise_std * length**0.5:
        counts[:length] = 0


def _compute_histogram(
    values: np.ndarray, edges: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Count the values between the edges. The outer bins take whatever lies beyond them."""
    return np.bincount(np.searchsorted(edges[1:-1], values, "right"), weights, len(edges) - 1)
