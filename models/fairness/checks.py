"""Check a bound on counts of decisions, for groups that may be small, absent or weighted."""

from dataclasses import dataclass, replace

import numpy as np

from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.bounds import Bound, BoundCheck
from fairveil.models.fairness.intervals import DEFAULT_ALPHA


@dataclass(frozen=True)
class WeightedCounts:
    """A model's counts by group, of the rows' weights and of their squares.

    For two labels, the label axis may have a third entry, for the rows whose outcome is pending.
    """

    weights: np.ndarray
    squared_weights: np.ndarray  # equal to `weights` if the rows are unweighted
    noise_multiplier: float = 0

    def compute_effective_counts(self, bound: Bound) -> np.ndarray:
        """Return the counts by the value of `bound.attribute`, for the rows that it compares.

        The rows behind each compared rate are scaled to their own effective number.
        """
        weights, squares = map(bound.attribute.sum_counts, (self.weights, self.squared_weights))
        return bound.metrics.compute_effective_counts(weights, squares, bound.criterion)


def check_bound(bound: Bound, counts: WeightedCounts, alpha: float = DEFAULT_ALPHA) -> BoundCheck:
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
    return replace(check, bound=bound)
