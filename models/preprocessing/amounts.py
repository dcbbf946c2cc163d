"""Fit the range of an amount that a model predicts, exactly or from a released histogram."""

import numpy as np

from fairveil.core.errors import UserError, select_hint
from fairveil.models.preprocessing.derivation import MAX_MAGNITUDE
from fairveil.models.target import KNOT_COUNT, AmountHint, AmountTarget

TAIL_FRACTION = 0.01
MIN_LABEL_STD = 1e-3


def derive_amount(amounts: np.ndarray, hint: AmountHint) -> AmountTarget:
    """Return the target whose range is declared, or else holds all `amounts` but far outliers.

    An outlier is further from the middle 98% of the amounts than those are from each other.
    """
    if hint.bounds:
        low, high = hint.bounds
        if amounts.max() < low or amounts.min() > high:
            raise UserError(
                f"{hint.name!r} is from {amounts.min():g} to {amounts.max():g} in the training "
                f"rows, all outside its declared range of {low:g} to {high:g}. Correct "
                f"{select_hint('data.bounds', 'target_bounds')}."
            )
    else:
        finite = amounts.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        low, high, (first, last) = finite.min(), finite.max(), _compute_central_interval(finite)
        if span := last - first:
            low, high = max(low, first - span), min(high, last + span)
    if low == high:
        raise UserError(
            f"{hint.name!r} is {low:g} in all {len(amounts):,} sample(s) of the training rows, so "
            "there is nothing to fit."
        )
    return AmountTarget(float(low), float(high), *_compute_label_moments(amounts, low, high))


def summarize_histogram(
    edges: np.ndarray, cumulative: np.ndarray, low: float, high: float
) -> AmountTarget:
    """Return the target from `low` to `high`, given the released `cumulative` counts at `edges`.

    The target's histogram of predictions has only `KNOT_COUNT` edges, because each adds noise.
    """
    ranks = np.linspace(cumulative[0], cumulative[-1], 201)[1::2]
    mean, std = _compute_label_moments(np.interp(ranks, cumulative, edges), low, high)
    return AmountTarget(float(low), float(high), mean, std, KNOT_COUNT)


def _compute_central_interval(amounts: np.ndarray) -> tuple[float, float]:
    """Return the bounds of the middle 98% of `amounts`.

    If most amounts are equal, as with claims of 0, the interval holds that value and the middle 98%
    of the others. The 99th percentile of all amounts could be among the smallest of those others.
    """
    median = np.median(amounts)
    others = amounts[amounts != median]
    if not 0 < 2 * len(others) < len(amounts):
        first, last = np.quantile(amounts, [TAIL_FRACTION, 1 - TAIL_FRACTION])
        return first, last
    # There may be under 100 others, and then interpolation would read an outlier.
    first = np.quantile(others, TAIL_FRACTION, method="higher")
    last = np.quantile(others, 1 - TAIL_FRACTION, method="lower")
    return min(first, median), max(last, median)


def _compute_label_moments(amounts: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the mean and the standard deviation of `amounts`, as fractions of their range."""
    labels = AmountTarget(low, high).encode_labels(amounts)
    return float(labels.mean()), max(float(labels.std()), MIN_LABEL_STD)
