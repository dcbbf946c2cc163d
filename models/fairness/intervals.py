"""Confidence intervals for the gap and the ratio between groups' rates.

Each takes a model's counts by group, and the noise multiplier of all the groups' counts or of
each group's. It combines an interval for each pair of groups by Bonferroni's
correction, so that it misses the true value with a probability of at most `alpha`.
"""

from itertools import combinations
from statistics import NormalDist

import numpy as np

from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.goals import Criterion

DEFAULT_ALPHA = 0.05


def compute_gap_interval(
    counts: np.ndarray,
    criterion: Criterion,
    noise_multiplier: float | np.ndarray = 0,
    alpha: float = DEFAULT_ALPHA,
    metrics: TaskMetrics = BINARY_METRICS,
) -> tuple[float, float]:
    """Return an interval for the gap, from Agresti and Caffo's for each difference."""
    compared = metrics.compute_compared_rates(counts, criterion)
    noise = metrics.compute_noise_variances(counts, criterion, noise_multiplier)
    return compute_rate_gap_interval(*compared, noise, alpha)


def compute_rate_gap_interval(
    rates: np.ndarray, sizes: np.ndarray, noise_variances: np.ndarray, alpha: float
) -> tuple[float, float]:
    """Return the interval of `compute_gap_interval`, given arrays [comparison, group]."""
    low, high = _bound_largest_difference(*_smooth_rates(rates, sizes, noise_variances), alpha)
    return min(low, _compute_fairest_limits(rates, sizes, alpha)[0]), min(1.0, high)


def compute_ratio_interval(
    counts: np.ndarray, noise_multiplier: float | np.ndarray = 0, alpha: float = DEFAULT_ALPHA
) -> tuple[float, float]:
    """Return an interval for the lowest selection rate over the highest, by their logarithms."""
    compared = BINARY_METRICS.compute_compared_rates(counts, "parity")
    noise = BINARY_METRICS.compute_noise_variances(counts, "parity", noise_multiplier)
    rates, variances = _smooth_rates(*compared, noise)
    low, high = _bound_largest_difference(np.log(rates), variances / rates**2, alpha)
    fairest = max(float(np.exp(-low)), _compute_fairest_limits(*compared, alpha)[1])
    return float(np.exp(-high)), fairest


def _smooth_rates(
    rates: np.ndarray, sizes: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rates and their variances, with one more row with and one without the event."""
    smoothed = (np.nan_to_num(rates) * sizes + 1) / (sizes + 2)
    return smoothed, smoothed * (1 - smoothed) / (sizes + 2) + noise


def _bound_largest_difference(
    values: np.ndarray, variances: np.ndarray, alpha: float
) -> tuple[float, float]:
    a, b = np.array(list(combinations(range(values.shape[1]), 2))).T
    differences = np.abs(values[:, a] - values[:, b])
    margins = np.sqrt(variances[:, a] + variances[:, b])
    margins *= NormalDist().inv_cdf(1 - alpha / 2 / differences.size)
    return max(0.0, float((differences - margins).max())), float((differences + margins).max())


@np.errstate(invalid="ignore", divide="ignore")
def _compute_fairest_limits(
    rates: np.ndarray, sizes: np.ndarray, alpha: float
) -> tuple[float, float]:
    """Return the lower confidence limit of the gap, and the upper one of the ratio.

    These limits decide whether a bound is violated. At a small `alpha`, the normal
    approximation misses too often for a group with few rows or few positive decisions. So each
    rate gets Clopper and Pearson's exact limits, and each pair of rates is combined by the method
    of variance estimates recovery (MOVER), with Bonferroni's correction.
    """
    from scipy.special import betaincinv  # slow to import

    tail = alpha / (rates.size * (rates.shape[1] - 1))
    positives, negatives = rates * sizes, (1 - rates) * sizes
    lows = np.nan_to_num(betaincinv(positives, negatives + 1, tail))[:, :, None]
    highs = 1 - np.nan_to_num(betaincinv(negatives, positives + 1, tail))[:, None]
    higher, lower = rates[:, :, None], rates[:, None]
    gaps = higher - lower - np.hypot(higher - lows, highs - lower)
    products, factors = higher * lower, lows * (2 * higher - lows)
    ratios = (products + np.sqrt(products**2 - factors * highs * (2 * lower - highs))) / factors
    return (
        float(np.fmax.reduce(gaps, axis=None, initial=0)),
        float(np.fmin.reduce(ratios, axis=None, initial=1)),
    )
