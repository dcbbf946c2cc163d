"""An adversary that reads only the classifier's decisions, and so minimizes the reported gap.

An adversary on the latent must learn thousands of weights, which privacy noise dominates. This one
has a Lagrange multiplier for each group and compared event, learned from counts of decisions. Once
the multipliers converge, the learner's penalty for each event is proportional to

    strength · Σ_groups (the group's fraction of rows) · (its rate − the overall rate)²,

with a sigmoid or a softmax standing in for the decision wherever a gradient is needed. The events
are a positive decision, each of several classes, or an amount over each of its quantiles. One
decision for everyone would close every gap, so a further multiplier keeps the others from becoming
rare.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fairveil.models.goals import Criterion
from fairveil.models.kernels.jit import compile_cached
from fairveil.models.laftr.game import AMOUNT_THRESHOLD_COUNT

_MAX_MULTIPLIER = 4.0
# The lowest count of a decision, as a fraction of the rows with that label.
_MIN_DECISION_FRACTION = 0.5
# For several classes, the fraction of a row's squared norm that its compared event takes.
_EVENT_FRACTION = 0.85
# The factors from a multiplier to a penalty. Two classes' multipliers move in opposite directions.
_CLASS_PENALTY_SCALE, _AMOUNT_PENALTY_SCALE = 0.5, 0.5
_QUANTILE_LEVELS = (np.arange(AMOUNT_THRESHOLD_COUNT) + 0.5) / AMOUNT_THRESHOLD_COUNT
_MIN_THRESHOLD_DISTANCE = 1e-3


class Adversary(ABC):
    """The multipliers that the decision adversaries of all targets share.

    `penalties` and `threshold` are those of `GradientBackend.compute_sums`. At a `strength` of 0
    the penalties stay zero.
    """

    penalties: np.ndarray
    threshold: Any = 0.0

    def __init__(self, shape: tuple[int, int], strength: float, step_size: float) -> None:
        """Create multipliers of the `shape` [comparison, group]."""
        self.strength, self._step_size, self._step_count = strength, step_size, 0
        self._multipliers, self._mean_sizes = np.zeros((2, *shape))

    def summarize_counts(self, counts: np.ndarray) -> np.ndarray:
        """Return the statistic that `step` reads. A row adds a vector of norm 1 to it."""
        return counts

    def step(self, counts: np.ndarray, *, noise_std: float) -> None:
        """Update the penalties and the threshold from one batch.

        `counts` is from `summarize_counts`, and has noise with the standard deviation `noise_std`.
        """
        if self.strength:
            self._step_count += 1
            self._update_penalties(counts, noise_std)

    @abstractmethod
    def _update_penalties(self, counts: np.ndarray, noise_std: float) -> None:
        """Do the part of `step` that depends on the target."""

    def _update_multipliers(self, events: np.ndarray, noise_std: float) -> np.ndarray:
        """Step the multipliers by `events` [comparison, group, 2], and return them centered."""
        centered = np.empty_like(self._multipliers)
        _update_group_penalties(
            centered,
            self._multipliers,
            self._mean_sizes,
            np.ascontiguousarray(events),
            self._step_count,
            self._step_size,
            self.strength,
            noise_std,
        )
        return centered


class DecisionAdversary(Adversary):
    """The adversary of two labels, which penalizes a positive decision by label and group.

    A decision is positive where its logit exceeds `threshold`. If `selection_rate` is set,
    `threshold` is adapted to reach that rate.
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
        super().__init__((2, group_count), strength, step_size)
        self._criterion, self.threshold, self._selection_rate = criterion, threshold, selection_rate
        self.penalties = np.zeros((2, group_count))
        self._mean_label_counts = np.zeros(2)
        self._floor_multipliers = np.zeros(2)  # by decision
        self._has_floor = not (threshold or selection_rate)

    def _update_penalties(self, counts: np.ndarray, noise_std: float) -> None:
        events = counts.sum(0, keepdims=True) if self._criterion == "parity" else counts
        self.penalties = self._update_multipliers(events, noise_std)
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


class ClassAdversary(Adversary):
    """The adversary of several classes, which equalizes each class's rate or its recall."""

    def __init__(
        self,
        criterion: Criterion,
        group_count: int,
        class_count: int,
        *,
        strength: float,
        step_size: float,
    ) -> None:
        super().__init__((class_count, group_count), strength, step_size)
        self._is_parity = criterion == "parity"
        self.penalties = np.zeros((class_count, group_count, class_count))
        self._mean_label_counts, self._floor_multiplier = np.zeros(class_count), 0.0

    def summarize_counts(self, counts: np.ndarray) -> np.ndarray:
        """Return the compared events by class and group, and then one column of class totals.

        The totals are by label for parity, and by decision for opportunity. Unlike in the whole
        confusion matrices, few noised entries then add up to a rate.
        """
        if self._is_parity:
            events, totals = counts.sum(0).T, counts.sum((1, 2))
        else:
            correct = counts.diagonal(axis1=0, axis2=2).T
            events, totals = np.hstack([counts.sum(2) - correct, correct]), counts.sum((0, 1))
        return np.column_stack(
            [math.sqrt(_EVENT_FRACTION) * events, math.sqrt(1 - _EVENT_FRACTION) * totals]
        )

    def _update_penalties(self, counts: np.ndarray, noise_std: float) -> None:
        events = counts[:, :-1] / math.sqrt(_EVENT_FRACTION)
        totals = counts[:, -1] / math.sqrt(1 - _EVENT_FRACTION)
        class_totals = events.sum(1)
        if self._is_parity:
            label_counts, decision_counts = totals, class_totals
            pairs = np.stack([events.sum(0) - events, events], axis=2)
            self.penalties[:] = _CLASS_PENALTY_SCALE * self._update_multipliers(pairs, noise_std).T
        else:
            label_counts, decision_counts = class_totals, totals
            pairs = events.reshape(len(events), 2, -1).swapaxes(1, 2)
            multipliers = _CLASS_PENALTY_SCALE * self._update_multipliers(pairs, noise_std)
            self.penalties[:] = multipliers[..., None] * np.eye(len(events))[:, None]
        # The floor applies to all other classes together, since even an unconstrained model may
        # seldom predict one of them.
        self._mean_label_counts += (label_counts - self._mean_label_counts) / self._step_count
        majority, row_count = self._mean_label_counts.argmax(), self._mean_label_counts.sum()
        floor = _MIN_DECISION_FRACTION * (row_count - self._mean_label_counts[majority])
        deficit = floor - (decision_counts.sum() - decision_counts[majority])
        multiplier = self._floor_multiplier + self._step_size * deficit / max(row_count, 1)
        self._floor_multiplier = min(max(multiplier, 0), _MAX_MULTIPLIER)
        self.penalties[..., majority] += self._floor_multiplier


class AmountAdversary(Adversary):
    """The adversary of an amount, which equalizes the groups' distributions of outputs.

    `threshold` follows the quantiles of all outputs. So shrinking the outputs closes no gap, and
    there is no floor.
    """

    def __init__(self, group_count: int, *, strength: float, step_size: float) -> None:
        super().__init__((AMOUNT_THRESHOLD_COUNT, group_count), strength, step_size)
        self.penalties = np.zeros((group_count, AMOUNT_THRESHOLD_COUNT))
        self.threshold = np.linspace(-1.0, 1.0, AMOUNT_THRESHOLD_COUNT)

    def _update_penalties(self, counts: np.ndarray, noise_std: float) -> None:
        cumulative = counts[0].T.cumsum(0)
        events = np.empty((*self._multipliers.shape, 2))
        events[..., 0], events[..., 1] = cumulative[:-1], cumulative[-1] - cumulative[:-1]
        multipliers = self._update_multipliers(events, 2 * noise_std)  # half the bins add noise
        self.penalties[:] = _AMOUNT_PENALTY_SCALE * multipliers.T
        _update_quantiles(self.threshold, cumulative.sum(1), self._step_size)


@compile_cached("(f8[::1], f8[::1], f8)")
def _update_quantiles(thresholds: np.ndarray, cumulative: np.ndarray, step_size: float) -> None:
    """Move `thresholds` towards `_QUANTILE_LEVELS` in place, and keep them strictly increasing.

    `cumulative` has the noised number of outputs under each threshold, and then that of all.
    """
    span, floor = thresholds[-1] - thresholds[0], -math.inf
    for index in range(len(thresholds)):
        level = min(max(cumulative[index] / max(cumulative[-1], 1), 0), 1)
        change = 2 * step_size * max(span, 0.1) * (_QUANTILE_LEVELS[index] - level)
        thresholds[index] = max(min(max(thresholds[index] + change, -100), 100), floor)
        floor = thresholds[index] + _MIN_THRESHOLD_DISTANCE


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
    """Update `penalties`, `multipliers` and `mean_sizes`, each [comparison, group], in place.

    `counts` is [comparison, group, 2]: the rows without and with the compared event. Its first axis
    has length 1 if all comparisons are the same.
    """
    groups = range(counts.shape[1])
    for index in range(len(penalties)):
        events = counts[min(index, len(counts) - 1)]
        total_size = positive_count = weighted_sum = 0.0
        for group in groups:
            batch_size = events[group, 0] + events[group, 1]
            mean_sizes[index, group] += (batch_size - mean_sizes[index, group]) / step_count
            total_size += max(mean_sizes[index, group], 1)
            positive_count += events[group, 1]
        overall_rate = min(max(positive_count / total_size, 0), 1)
        for group in groups:
            size = max(mean_sizes[index, group], 1)
            batch_size = events[group, 0] + events[group, 1]
            excess = (events[group, 1] - overall_rate * batch_size) / size
            # The update of a group's multiplier shrinks with its signal-to-noise ratio.
            shrinkage = 1 / (1 + (3 * noise_std / size) ** 2)
            multiplier = multipliers[index, group] + step_size * shrinkage * excess
            multiplier /= 1 + step_size / strength
            multipliers[index, group] = min(max(multiplier, -_MAX_MULTIPLIER), _MAX_MULTIPLIER)
            weighted_sum += multipliers[index, group] * size
        for group in groups:
            penalties[index, group] = multipliers[index, group] - weighted_sum / total_size
