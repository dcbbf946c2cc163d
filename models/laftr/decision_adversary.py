"""An adversary that reads only the classifier's decisions, and so minimizes the reported gap.

An adversary on the latent must learn thousands of weights, which privacy noise dominates. This one
has a Lagrange multiplier for each group (and label), learned from counts of decisions. Once the
multipliers converge, the learner's penalty is proportional to

    strength · Σ_groups (the group's fraction of rows) · (its positive rate − the overall rate)²,

with a sigmoid standing in for the decision wherever a gradient is needed. One decision for
everyone would close every gap, so a further multiplier keeps each decision from becoming rare.
"""

import numpy as np

from fairveil.models.goals import Criterion
from fairveil.models.kernels.jit import compile_cached

_MAX_MULTIPLIER = 4.0
# The lowest count of a decision, as a fraction of the rows with that label.
_MIN_DECISION_FRACTION = 0.5


class DecisionAdversary:
    """An adversary that sets `penalties` on a positive decision, by label and group.

    At a `strength` of 0 the penalties stay zero. A decision is positive where its logit exceeds
    `threshold`. If `selection_rate` is set, `threshold` is adapted to reach that rate.
    """

    def __init__(
        self,
        criterion: Criterion,
        group_count: int,
        *,
        strength: float,
        step_size: float,
        threshold: float = 0,
        selection_rate: float | None = None,
    ) -> None:
        self._criterion, self.strength, self._step_size = criterion, strength, step_size
        self.threshold, self._selection_rate = threshold, selection_rate
        self.penalties = np.zeros((2, group_count))
        self._mean_sizes = np.zeros((2, group_count))
        self._mean_label_counts = np.zeros(2)
        self._multipliers = np.zeros((2, group_count))
        self._floor_multipliers = np.zeros(2)  # by decision
        self._has_floor = not (threshold or selection_rate)
        self._step_count = 0

    def step(self, counts: np.ndarray, *, noise_std: float) -> None:
        """Update the penalties and the threshold from one batch's decision counts.

        `counts` is [label, group, decision], and has noise with the standard deviation `noise_std`.
        """
        if not self.strength:
            return
        self._step_count += 1
        _update_group_penalties(
            self.penalties,
            self._multipliers,
            self._mean_sizes,
            counts.sum(0, keepdims=True) if self._criterion == "parity" else counts,
            self._step_count,
            self._step_size,
            self.strength,
            noise_std,
        )
        if self._criterion == "opportunity":
            self.penalties[0] = 0
        totals = counts.sum(1)  # by label and decision
        self._mean_label_counts += (totals.sum(1) - self._mean_label_counts) / self._step_count
        decision_counts, row_count = totals.sum(0), max(self._mean_label_counts.sum(), 1)
        if self._has_floor:
            deficits = _MIN_DECISION_FRACTION * self._mean_label_counts - decision_counts
            self._floor_multipliers += self._step_size / row_count * deficits
            self._floor_multipliers = self._floor_multipliers.clip(0, _MAX_MULTIPLIER)
            self.penalties -= self._floor_multipliers[1] - self._floor_multipliers[0]
        if rate := self._selection_rate:
            error = (decision_counts[1] / row_count - rate) / (rate * (1 - rate))
            self.threshold += 2 * self._step_size * min(max(error, -1), 1)


@compile_cached("(f8[:, ::1], f8[:, ::1], f8[:, ::1], f8[:, :, ::1], i8, f8, f8, f8)")
def _update_group_penalties(
    penalties: np.ndarray,
    multipliers: np.ndarray,
    mean_sizes: np.ndarray,
    counts: np.ndarray,
    step_count: int,
    step_size: float,
    strength: float,
    noise_std: float,
) -> None:
    """Update `penalties`, `multipliers` and `mean_sizes`, each [label, group], in place.

    `counts` is [label, group, decision]. Its first axis has length 1 if the labels are pooled.
    """
    groups = range(counts.shape[1])
    for label in range(2):
        label_counts = counts[min(label, len(counts) - 1)]
        total_size = positive_count = weighted_sum = 0.0
        for group in groups:
            batch_size = label_counts[group, 0] + label_counts[group, 1]
            mean_sizes[label, group] += (batch_size - mean_sizes[label, group]) / step_count
            total_size += max(mean_sizes[label, group], 1)
            positive_count += label_counts[group, 1]
        overall_rate = min(max(positive_count / total_size, 0), 1)
        for group in groups:
            size = max(mean_sizes[label, group], 1)
            batch_size = label_counts[group, 0] + label_counts[group, 1]
            excess = (label_counts[group, 1] - overall_rate * batch_size) / size
            # The update of a group's multiplier shrinks with its signal-to-noise ratio.
            shrinkage = 1 / (1 + (3 * noise_std / size) ** 2)
            multiplier = multipliers[label, group] + step_size * shrinkage * excess
            multiplier /= 1 + step_size / strength
            multipliers[label, group] = min(max(multiplier, -_MAX_MULTIPLIER), _MAX_MULTIPLIER)
            weighted_sum += multipliers[label, group] * size
        for group in groups:
            penalties[label, group] = multipliers[label, group] - weighted_sum / total_size
