"""Work out which bounds hold on new rows, given a model's counts on a sample.

The error of a group's measured rate hardly depends on the small adjustments that a search tries. So
the true rates are the measured ones plus errors with a known distribution, even though the search
saw these rows. The bounds hold with the fraction of such draws in which they are all met.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.bounds import Bound
from fairveil.models.fairness.metrics.base import TaskMetrics

SAMPLE_COUNT = 4_000
_REFERENCE_CONFIDENCE = 0.9


class RateEstimate(NamedTuple):
    """The rate of the compared event in each set of rows of a `BoundSystem`."""

    rates: np.ndarray  # [set]
    errors: np.ndarray  # [sample, set]: draws of the true rate less the measured one


@dataclass(frozen=True)
class BoundSystem:
    """Bounds that must all hold together, with probability `confidence`.

    Each comparison of each bound is a family of sets of rows, whose rates may span a limited range.
    """

    bounds: Sequence[Bound]
    confidence: float
    error_scales: np.ndarray | float = 1.0  # each set's error, over that of equally weighted rows
    comparison_ids: np.ndarray | slice = field(default_factory=lambda: slice(None))  # of each bound

    @property
    def group_count(self) -> int:
        return len(self.bounds[0].attribute.value_ids)

    @property
    def metrics(self) -> TaskMetrics:
        return self.bounds[0].metrics

    @cached_property
    def sets(self) -> np.ndarray:
        """A 0/1 array [set, stratum], with the sets of one family next to each other."""
        return np.vstack([sets for comparisons in self._comparisons for sets in comparisons])

    @cached_property
    def family_ids(self) -> np.ndarray:
        """The index of each set's family."""
        sizes = [len(sets) for comparisons in self._comparisons for sets in comparisons]
        return np.repeat(np.arange(len(sizes)), sizes)

    @cached_property
    def set_comparison_ids(self) -> np.ndarray:
        """The index of each set's comparison, among those of its bound."""
        return np.concatenate([np.arange(len(c)).repeat(c.shape[1]) for c in self._comparisons])

    def select_comparisons(self, comparison_ids: np.ndarray) -> Self:
        """Return the system that has only these comparisons of each bound, to plan with."""
        return replace(self, error_scales=1.0, comparison_ids=comparison_ids)

    def scale_errors(self, rows: Sequence[EncodedDataset], factor: float) -> Self:
        """Return the system for counts of `rows`, whose errors are `factor` times their sampling's.

        Unequal weights count as fewer rows, by Kish's formula within each set.
        """
        sums, squares = np.full((2, len(self.sets)), 1e-12)
        for part in rows:
            weights = np.ones(len(part)) if part.weights is None else part.weights
            sums += self.sets @ np.bincount(part.stratum_ids, weights, self.sets.shape[1])
            squares += self.sets @ np.bincount(part.stratum_ids, weights**2, self.sets.shape[1])
        return replace(self, error_scales=factor * np.sqrt(squares / sums))

    def estimate_rates(self, counts: np.ndarray, noise_multiplier: float) -> RateEstimate:
        """Estimate each set's rate from a model's `counts` by group."""
        counts = counts[: self.group_count]
        samples = self.metrics.sample_counts(counts, noise_multiplier, SAMPLE_COUNT)
        rates = self._compute_rates(counts + 1e-9)
        return RateEstimate(rates, self.error_scales * (self._compute_rates(samples) - rates))

    def compute_allowed_gaps(self, rates: np.ndarray) -> np.ndarray:
        """Return the range that each set's family may span at these `rates`, as [set]."""
        gaps = [bound.compute_allowed_gaps(part) for bound, part in self._split_rates(rates)]
        return np.concatenate(gaps)[self.family_ids]

    def compute_gap_factors(self, rates: np.ndarray) -> np.ndarray:
        """Return each bound's largest ratio of a range to the allowed one, as [bound, ...]."""
        factors = (
            np.ptp(part, axis=-1) / bound.compute_allowed_gaps(part).clip(1e-9)
            for bound, part in self._split_rates(rates)
        )
        return np.array([by_comparison.max(axis=-1) for by_comparison in factors])

    def compute_supported_factor(self, rates: np.ndarray, errors: np.ndarray) -> float:
        """Return the factor on all allowed gaps at which the bounds hold with `confidence`.

        The bounds themselves hold if it is at most 1.
        """
        factors = self.compute_gap_factors((rates + errors).clip(0, 1))
        return float(np.quantile(factors.max(axis=0), self.confidence))

    def compute_separate_factors(self, rates: np.ndarray, errors: np.ndarray) -> tuple[float, ...]:
        """Return a factor for each bound, at which all hold together and each is equally likely."""
        factors = self.compute_gap_factors((rates + errors).clip(0, 1))
        worst_ranks = factors.argsort(axis=1).argsort(axis=1).max(axis=0)
        rank = int(np.quantile(worst_ranks, self.confidence, method="higher"))
        return tuple(np.sort(factors, axis=1)[:, rank].tolist())

    def compute_family_means(self, rates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted mean rate of each set's family, as [set]."""
        totals = np.bincount(self.family_ids, weights * rates)
        return (totals / np.bincount(self.family_ids, weights))[self.family_ids]

    def count_set_rows(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of rows in each set, by a model's `counts`."""
        return self._count_events(counts).sum(axis=-1)

    @cached_property
    def _comparisons(self) -> list[np.ndarray]:
        return [bound.comparisons[self.comparison_ids] for bound in self.bounds]

    def _count_events(self, counts: np.ndarray) -> np.ndarray:
        """Return each set's rows without and with its event, as [..., set, 2]."""
        parts = (
            self.metrics.count_events(bound.attribute.sum_counts(counts), bound.criterion)
            for bound in self.bounds
        )
        shape = *counts.shape[:-3], -1, 2
        selected = [part[..., self.comparison_ids, :, :].reshape(shape) for part in parts]
        return np.concatenate(selected, axis=-2)

    def _compute_rates(self, counts: np.ndarray) -> np.ndarray:
        without, with_event = np.moveaxis(self._count_events(counts), -1, 0)
        return with_event / (without + with_event)

    def _split_rates(self, rates: np.ndarray) -> list[tuple[Bound, np.ndarray]]:
        """Split `rates` [..., set] into each bound's array [..., comparison, value]."""
        shapes = [comparisons.shape[:2] for comparisons in self._comparisons]
        parts = np.split(rates, np.cumsum(np.prod(shapes, axis=1))[:-1].tolist(), axis=-1)
        return [
            (bound, part.reshape(*rates.shape[:-1], *shape))
            for bound, part, shape in zip(self.bounds, parts, shapes, strict=True)
        ]


def inflate_noise(noise_multiplier: float, candidate_count: int) -> float:
    """Return the noise that allows for choosing the luckiest of `candidate_count` noised counts.

    Unlike the sampling error, the privacy noise is new for each candidate. This is Šidák's
    correction.
    """
    quantile = NormalDist().inv_cdf
    corrected = quantile(_REFERENCE_CONFIDENCE ** (1 / candidate_count))
    return noise_multiplier * corrected / quantile(_REFERENCE_CONFIDENCE)
