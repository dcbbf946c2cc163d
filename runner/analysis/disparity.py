"""Find the two groups whose predictions differ most, and how sure that is."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np

from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.bounds import BoundCheck, MaxGap, MinRatio
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.models.fairness.intervals import DEFAULT_ALPHA, compute_rate_gap_interval
from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.goals import Criterion
from fairveil.runner.analysis.wording import RateName
from fairveil.tasks.output import TrialOutput

MIN_GROUP_SIZE = 50  # a group with fewer rows is set apart
FOUR_FIFTHS = 0.8


@dataclass(frozen=True)
class Disparity:
    """The difference in one rate between two groups."""

    rate: RateName
    # By group: the worst off, the largest of the others if it is clearly better off, and the best.
    values: dict[str, float]
    gap: BoundCheck  # between the worst and the best, with an interval that allows for all pairs
    tied_groups: list[str]  # those whose rate cannot be told apart from the worst group's
    comparison_index: int = 0  # the index of the rate's class, or of the edge of an amount's bins

    @property
    def worst_group(self) -> str:
        return next(iter(self.values))

    @property
    def is_clear(self) -> bool:
        return self.gap.low > 0


@dataclass(frozen=True)
class GroupComparison:
    """A comparison of the groups of `attribute`, which leaves out the very small ones."""

    counts: WeightedCounts
    attribute: Attribute
    metrics: TaskMetrics = BINARY_METRICS
    min_group_size: int = MIN_GROUP_SIZE

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each group's number of rows, which is Kish's effective one under weights."""
        return self.metrics.count_rows(self._get_effective_counts("positive_rate")[0]).round()

    @cached_property
    def small_groups(self) -> dict[str, int]:
        """The size of each group under `min_group_size`. It is empty unless two others remain."""
        if (self.sizes >= self.min_group_size).sum() < 2:
            return {}
        pairs = zip(self.attribute.values, self.sizes, strict=True)
        return {group: int(size) for group, size in pairs if 0 < size < self.min_group_size}

    def include_small_groups(self) -> Self:
        """Return a copy that compares the very small groups too."""
        return replace(self, min_group_size=0)

    def find_disparity(
        self, rate: RateName, *, is_high_worse: bool, prefers_clear: bool = True
    ) -> Disparity | None:
        """Return the disparity in `rate`, or None if fewer than two groups have that rate.

        With `prefers_clear`, the worst group has the worst rate among those that are clearly worse
        off than another. So a group with an extreme but uncertain rate hides no clear disparity.
        If `rate` has a value for each class or amount, the result is the widest of theirs.
        """
        matrices, criterion = self._get_effective_counts(rate)
        noise = self.attribute.scale_noise(self.counts.noise_multiplier)
        comparisons = np.array(
            [
                *self.metrics.compute_compared_rates(matrices, criterion),
                self.metrics.compute_noise_variances(matrices, criterion, noise),
            ]
        ).swapaxes(0, 1)
        disparities = (
            self._compare_groups(
                rate,
                comparison,
                DEFAULT_ALPHA / len(comparisons),
                1 if is_high_worse else -1,
                prefers_clear=prefers_clear,
            )
            for comparison in comparisons
        )
        return max(
            (replace(item, comparison_index=i) for i, item in enumerate(disparities) if item),
            key=lambda item: (prefers_clear and item.is_clear, item.gap.value),
            default=None,
        )

    def find_widest_disparity(self, rate: RateName) -> Disparity | None:
        """Return the highest and the lowest group where `rate` differs most, clearly or not."""
        return self.find_disparity(rate, is_high_worse=True, prefers_clear=False)

    def check_four_fifths_rule(self, *, is_positive_favorable: bool) -> BoundCheck | None:
        """Check the ratio of the favorable decision's rates, or return None if it is undefined."""
        matrices, criterion = self._get_effective_counts("positive_rate")
        matrices = matrices[self._list_compared_indices(self.metrics.count_rows(matrices))]
        matrices = matrices if is_positive_favorable else matrices[..., ::-1]
        if len(matrices) < 2 or not matrices[..., 1].any():
            return None
        bound = MinRatio(self._create_attribute(len(matrices)), criterion, FOUR_FIFTHS)
        return bound.check(matrices, self.counts.noise_multiplier)

    def _compare_groups(
        self,
        rate: RateName,
        comparison: np.ndarray,
        alpha: float,
        sign: int,
        *,
        prefers_clear: bool,
    ) -> Disparity | None:
        """Return the disparity in one class's or amount's rates. A `sign` of 1 makes high worse.

        The rows of `comparison` are the groups' rates, their sizes and the noise's variances.
        """
        if len(indices := self._list_compared_indices(comparison[1])) < 2:
            return None
        rates, sizes, noise_variances = comparison = comparison[:, indices]
        names = [self.attribute.values[index] for index in indices]
        smoothed = (rates * sizes + 1) / (sizes + 2)
        variances = smoothed * (1 - smoothed) / (sizes + 2) + noise_variances
        alpha *= 2 / len(names) / (len(names) - 1)
        z_scores = sign * (smoothed[:, None] - smoothed) / np.sqrt(variances[:, None] + variances)
        is_worse = (z_scores > NormalDist().inv_cdf(1 - alpha / 2)) & prefers_clear
        is_eligible = is_worse if is_worse.any() else ~np.eye(len(names), dtype=bool)
        order = np.argsort(-sign * rates, kind="stable")
        worst = next(index for index in order if is_eligible[index].any())
        best = next(index for index in order[::-1] if is_eligible[worst, index])
        largest = max((i for i in order if i != worst), key=lambda i: self.sizes[indices[i]])
        shown = [worst, largest, best] if is_worse[worst, largest] else [worst, best]
        is_tied = z_scores[worst] < NormalDist().inv_cdf(1 - DEFAULT_ALPHA / 2)
        gap = float(abs(rates[worst] - rates[best]))
        pair_rates, pair_sizes, pair_variances = comparison[:, None, [worst, best]]
        low, high = compute_rate_gap_interval(pair_rates, pair_sizes, pair_variances, alpha)
        bound = MaxGap(self._create_attribute(2), _get_criterion(rate), 0, self.metrics)
        return Disparity(
            rate,
            {names[index]: float(rates[index]) for index in shown},
            BoundCheck(bound, gap, min(low, gap), max(high, gap)),
            [names[index] for index in order if is_tied[index] and index not in (worst, best)],
        )

    def _get_effective_counts(self, rate: RateName) -> tuple[np.ndarray, Criterion]:
        """Return the effective counts, and the criterion that compares `rate` on them."""
        bound = MaxGap(self.attribute, _get_criterion(rate), 1, self.metrics)
        matrices = self.counts.compute_effective_counts(bound)
        return matrices[:, ::-1] if rate == "fpr" else matrices, bound.criterion

    def _list_compared_indices(self, sizes: np.ndarray) -> np.ndarray:
        is_small = np.isin(self.attribute.values, list(self.small_groups))
        return np.flatnonzero((sizes > 0) & ~is_small)

    def _create_attribute(self, group_count: int) -> Attribute:
        indices = tuple(range(group_count))
        return Attribute(self.attribute.name, tuple(map(str, indices)), indices)


def _get_criterion(rate: RateName) -> Criterion:
    return "opportunity" if rate in ("tpr", "fpr", "recall") else "parity"


def restore_counts(output: TrialOutput) -> WeightedCounts:
    """Return the test rows' counts and their noise. Format 2 stored only the groups' rates."""
    if (stored := output.evaluation.counts) is not None:
        stored = stored[: len(output.evaluation.group_rates)].astype(float)
        return WeightedCounts(stored, stored, output.evaluation.count_noise)
    matrices = []
    for rates in output.evaluation.group_rates.values():
        size, selected, precision, accuracy = np.nan_to_num(
            [rates[name] for name in ("rows", "positive_rate", "precision", "accuracy")]
        )
        true_positive = selected * precision
        true_negative = accuracy - true_positive
        negatives = [true_negative, selected - true_positive]
        matrices.append(size * np.array([negatives, [1 - selected - true_negative, true_positive]]))
    counts, noise_multiplier = np.round(matrices, 6).clip(0), 0.0
    if noise_std := output.noise_stds.get("accuracy"):  # it is proportional to the multiplier
        noise_multiplier = noise_std / BINARY_METRICS.compute_noise_stds(counts, 1)["accuracy"]
    return WeightedCounts(counts, counts, noise_multiplier)
