"""Check a bound on counts of decisions, for groups that may be small, absent or weighted."""

from dataclasses import dataclass, replace

import numpy as np

from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.bounds import Bound, BoundCheck, MinRatio
from fairveil.models.fairness.intervals import DEFAULT_ALPHA
from fairveil.models.fairness.metrics import compute_compared_rates


@dataclass(frozen=True)
class DecisionCounts:
    """Sums over some rows, as arrays [group, label, decision].

    The label axis has the negative label, the positive label and, optionally, pending outcomes.
    """

    weights: np.ndarray
    squared_weights: np.ndarray  # equal to `weights` if the rows are unweighted
    noise_multiplier: float = 0

    def compute_effective_counts(self, bound: Bound) -> np.ndarray:
        """Return confusion matrices by the value of `bound.attribute`, of the rows it compares.

        The rows behind each compared rate are scaled to their own effective number, by Kish's
        formula. Under parity, the labels are irrelevant, and pending rows count as negative.
        """
        weights, squares = map(bound.attribute.sum_counts, (self.weights, self.squared_weights))
        axes = (1, 2) if bound.criterion == "parity" else (2,)
        scales = weights.sum(axes, keepdims=True) / squares.sum(axes, keepdims=True).clip(1e-300)
        counts = weights * scales
        if bound.criterion == "parity":
            counts[:, 0] += counts[:, 2:].sum(axis=1)
        return counts[:, :2]


def check_bound(bound: Bound, counts: DecisionCounts, alpha: float = DEFAULT_ALPHA) -> BoundCheck:
    """Measure the metric of `bound` among the groups that have rows, with its interval.

    The value and the interval are NaN if the metric is undefined.
    """
    attribute = bound.attribute
    is_present = attribute.sum_counts(counts.weights).any(axis=(1, 2))
    if is_present.sum() < 2:
        return BoundCheck(bound, np.nan, np.nan, np.nan)
    matrices = counts.compute_effective_counts(bound)[is_present]
    if counts.noise_multiplier:  # each value's noise depends on the number of its groups
        check = bound.check(counts.weights, counts.noise_multiplier, alpha)
    else:
        values = tuple(np.compress(is_present, attribute.values))
        present = Attribute(attribute.name, values, tuple(range(len(values))), attribute.is_part)
        check = replace(bound, attribute=present).check(matrices, 0, alpha)
    if np.isnan(check.value):
        return BoundCheck(bound, np.nan, np.nan, np.nan)
    gap, ratio = _compute_fairest_limits(matrices, bound, alpha)
    if isinstance(bound, MinRatio):
        return BoundCheck(bound, check.value, check.low, max(check.high, ratio))
    return BoundCheck(bound, check.value, min(check.low, gap), check.high)


@np.errstate(invalid="ignore", divide="ignore")
def _compute_fairest_limits(counts: np.ndarray, bound: Bound, alpha: float) -> tuple[float, float]:
    """Return the lower confidence limit of the gap, and the upper one of the ratio.

    These limits decide whether a bound is violated. At the small `alpha` of many periods, a normal
    approximation misses too often for a group with few rows or few positive decisions. So each
    rate gets Clopper and Pearson's exact limits, and each pair of rates is combined by the method
    of variance estimates recovery (MOVER), with Bonferroni's correction.
    """
    from scipy.special import betaincinv  # an audit without bounds or periods spares this import

    rates, sizes = compute_compared_rates(counts, bound.criterion)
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
