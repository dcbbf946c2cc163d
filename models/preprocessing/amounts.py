"""Fit the range of an amount that a model predicts, exactly or from a released histogram."""

import numpy as np

from fairveil.core.errors import UserError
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
    else:
        quantiles = [0, TAIL_FRACTION, 1 - TAIL_FRACTION, 1]
        low, first, last, high = np.quantile(amounts.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), quantiles)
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


def _compute_label_moments(amounts: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the mean and the standard deviation of `amounts`, as fractions of their range."""
    labels = AmountTarget(low, high).encode_labels(amounts)
    return float(labels.mean()), max(float(labels.std()), MIN_LABEL_STD)
