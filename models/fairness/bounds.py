"""The limits that `max_gap` and `min_ratio` set on each attribute, and their check on counts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.values import normalize_label
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.fairness.intervals import (
    DEFAULT_ALPHA,
    compute_gap_interval,
    compute_ratio_interval,
)
from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.goals import Criterion, FairnessGoal, Limits

RATIO_NAME = "selection_rate_ratio"


@dataclass(frozen=True)
class Bound(ABC):
    """A limit on how far the compared rates may differ among an attribute's values.

    Methods take the counts of all the groups, as `metrics` defines them.
    """

    attribute: Attribute
    criterion: Criterion
    limit: float
    metrics: TaskMetrics = BINARY_METRICS

    @property
    @abstractmethod
    def base_metric(self) -> str:
        """The name of the bounded metric, without the attribute."""

    @property
    def metric(self) -> str:
        """The name of the bounded metric in results, such as `dp_gap[sex]`."""
        return self.attribute.name_metric(self.base_metric)

    @cached_property
    def comparisons(self) -> np.ndarray:
        """A 0/1 array [comparison, value, stratum] of the rows whose rates are compared."""
        membership = self.attribute.membership
        return membership @ self.metrics.build_comparisons(self.criterion, membership.shape[1])

    @abstractmethod
    def compute_allowed_gaps(self, rates: np.ndarray) -> np.ndarray:
        """Return the largest range that the bound allows `rates` along their last axis."""

    @abstractmethod
    def scale_gap(self, factor: float) -> Self:
        """Return the bound that allows `factor` times this one's gap, to three decimals."""

    @abstractmethod
    def is_met_by(self, value: float) -> bool:
        """Return whether `value` of the metric is within the limit. NaN is not."""

    @abstractmethod
    def format_condition(self) -> str:
        """Return the bound as an inequality, such as `dp_gap[sex] ≤ 0.05`."""

    @abstractmethod
    def _compute_interval(
        self, counts: np.ndarray, noise_multipliers: np.ndarray, alpha: float
    ) -> tuple[float, float]: ...

    def check(
        self, counts: np.ndarray, noise_multiplier: float = 0, alpha: float = DEFAULT_ALPHA
    ) -> "BoundCheck":
        """Measure the metric, with an interval that misses it with a probability of `alpha`."""
        counts, noise = (
            self.attribute.sum_counts(counts),
            self.attribute.scale_noise(noise_multiplier),
        )
        value = self.metrics.compute_metrics(counts)[self.base_metric]
        low, high = self._compute_interval(counts, noise, alpha)
        return BoundCheck(self, value, float(np.fmin(low, value)), float(np.fmax(high, value)))


class MaxGap(Bound):
    @property
    def base_metric(self) -> str:
        return GAP_NAMES[self.criterion]

    def compute_allowed_gaps(self, rates: np.ndarray) -> np.ndarray:
        return np.full(rates.shape[:-1], self.limit)

    def scale_gap(self, factor: float) -> Self:
        return replace(self, limit=min(1, _round_up(factor * self.limit)))

    def is_met_by(self, value: float) -> bool:
        return value <= self.limit

    def format_condition(self) -> str:
        return f"{self.metric} ≤ {self.limit:g}"

    def _compute_interval(
        self, counts: np.ndarray, noise_multipliers: np.ndarray, alpha: float
    ) -> tuple[float, float]:
        return compute_gap_interval(counts, self.criterion, noise_multipliers, alpha, self.metrics)


class MinRatio(Bound):
    @property
    def base_metric(self) -> str:
        return RATIO_NAME

    def compute_allowed_gaps(self, rates: np.ndarray) -> np.ndarray:
        return (1 - self.limit) * rates.max(axis=-1)

    def scale_gap(self, factor: float) -> Self:
        return replace(self, limit=max(0, round(1 - _round_up(factor * (1 - self.limit)), 3)))

    def is_met_by(self, value: float) -> bool:
        return value >= self.limit

    def format_condition(self) -> str:
        return f"{self.metric} ≥ {self.limit:g}"

    def _compute_interval(
        self, counts: np.ndarray, noise_multipliers: np.ndarray, alpha: float
    ) -> tuple[float, float]:
        return compute_ratio_interval(counts, noise_multipliers, alpha)


@dataclass(frozen=True)
class BoundCheck:
    """A bounded metric's `value` on some rows, and its confidence interval."""

    bound: Bound
    value: float
    low: float
    high: float

    @property
    def is_confirmed(self) -> bool:
        """Whether the whole interval is within the bound."""
        return self.bound.is_met_by(self.low) and self.bound.is_met_by(self.high)

    @property
    def is_violated(self) -> bool:
        """Whether the whole interval is past the bound."""
        is_within = self.bound.is_met_by(self.low) or self.bound.is_met_by(self.high)
        return not (is_within or math.isnan(self.value))


def resolve_bounds(
    goal: FairnessGoal, attributes: Sequence[Attribute], metrics: TaskMetrics = BINARY_METRICS
) -> tuple[Bound, ...]:
    """Return the bounds of `goal` on `attributes`, which `list_attributes` gave.

    A single number bounds the first attribute, which tells all the groups apart.

    Raises:
        UserError: If a mapping names no attribute, or one that has a single value.
    """

    def pair_limits(key: str, limits: Limits | None) -> list[tuple[Attribute, float]]:
        if not isinstance(limits, Mapping):
            return [(attributes[0], limits)] if limits else []
        return [(_find_attribute(key, name, attributes), limit) for name, limit in limits.items()]

    criterion = goal.measured_criterion
    return (
        *(
            MaxGap(a, criterion, limit, metrics)
            for a, limit in pair_limits("max_gap", goal.max_gap)
        ),
        *(MinRatio(a, "parity", limit) for a, limit in pair_limits("min_ratio", goal.min_ratio)),
    )


def _find_attribute(key: str, name: str, attributes: Sequence[Attribute]) -> Attribute:
    for attribute in attributes:
        if normalize_label(attribute.name) != normalize_label(name):
            continue
        if len(attribute.values) < 2:
            raise UserError(f"{key} has a bound for {name!r}, which has only one group.")
        return attribute
    names = format_names([attribute.name for attribute in attributes[1:] or attributes])
    raise UserError(
        f"{key} has a bound for {name!r}, which is not a sensitive attribute. Bound one of "
        f"{names}, or add that column to the sensitive ones."
    )


def _round_up(gap: float) -> float:
    return math.ceil(round(1000 * gap, 6)) / 1000


def validate_strata(
    train: EncodedDataset, goal: FairnessGoal, attributes: Sequence[Attribute], source: str
) -> None:
    """Raise `UserError` if a group has none of the rows that the method's criterion compares.

    Under bounds on single attributes, a crossed group may lack them.
    """
    train.target.validate_group_count(train.group_count)
    if not (goal.is_fair and goal.criterion):
        return
    counts = np.bincount(train.stratum_ids, minlength=train.stratum_count)
    metrics = get_task_metrics(train.target)
    default = MaxGap(attributes[0], goal.criterion, 1, metrics)
    for bound in resolve_bounds(goal, attributes, metrics) or [default]:
        if not (sizes := (bound.comparisons @ counts).min(axis=0)).all():
            raise UserError(
                f"{source}: group {bound.attribute.values[sizes.argmin()]!r} lacks the training "
                f"rows that `fairness: {goal.criterion}` compares. Use more rows, or merge it with "
                "another."
            )
