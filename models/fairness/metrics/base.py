"""The interface through which bounds, searches and evaluations read a task's counts.

A model's counts are sums over rows, as an array [group, ·, ·] whose last two axes belong to the
task. They can be added across groups, folds and sites, and are all that a trial learns of its
held-out rows under ε. The methods that return arrays also take a stack of counts, on leading axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions, decide_by_scores
from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.goals import Criterion, FairnessGoal
from fairveil.models.privacy.row_sums import RowSums


class MetricNames(NamedTuple):
    """The metrics of a task that each step reports. `main` is the one that ranks models."""

    main: str
    validation: tuple[str, ...]  # measured on the validation rows
    gaps: tuple[str, ...]  # also measured for each attribute that is crossed with another
    intervals: tuple[str, ...]  # given with a confidence interval
    group_intervals: tuple[str, ...]  # the same for each group, by the name before any "["
    paired: tuple[str, ...]  # whose differences between two models have a standard error


class Ranking(NamedTuple):
    """Scores that should be higher for the rows of one class than for the others."""

    scores: np.ndarray
    is_member: np.ndarray


class TaskMetrics(ABC):
    """How the predictions of one kind of target are counted, released and measured.

    A comparison is a kind of row and an event, such as the rows of the positive label and a
    positive decision. A gap is the largest range, among the groups, of any comparison's rate.
    """

    names: ClassVar[MetricNames]
    baseline_name: ClassVar[str]  # the constant prediction that a useful model beats
    output_name: ClassVar[str] = "prediction"  # what the model gives each person
    baseline_failure_hint: ClassVar[str] = "more informative columns"  # ends the warning

    @abstractmethod
    def count_predictions(self, predictions: Predictions, rows: EncodedDataset) -> np.ndarray:
        """Return the exact counts of `predictions`, which a `DecisionRule` has converted."""

    @abstractmethod
    def count_rows(self, counts: np.ndarray) -> np.ndarray:
        """Return each group's number of rows."""

    @abstractmethod
    def count_events(self, counts: np.ndarray, criterion: Criterion) -> np.ndarray:
        """Return the rows without and with each comparison's event, as [comparison, group, 2]."""

    @abstractmethod
    def build_comparisons(self, criterion: Criterion, group_count: int) -> np.ndarray:
        """Return a 0/1 array [comparison, group, stratum] of the rows that are compared."""

    @abstractmethod
    def compute_group_rates(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        """Return each group's size and figures, by name. A figure over no rows is NaN."""

    @abstractmethod
    def compute_metric_arrays(
        self, counts: np.ndarray, group_count: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return the overall metrics and the gaps among the first `group_count` groups."""

    @abstractmethod
    def compute_baseline_margin(self, counts: np.ndarray, *, is_balanced: bool) -> np.ndarray:
        """Return by how much the model beats the best constant prediction."""

    @abstractmethod
    def is_collapsed(self, counts: np.ndarray) -> bool:
        """Return whether nearly all rows get the same prediction, which makes every gap small."""

    @abstractmethod
    def compute_noise_variances(
        self, counts: np.ndarray, criterion: Criterion, noise_multiplier: float | np.ndarray
    ) -> np.ndarray:
        """Return the variance that privacy noise adds to each rate, as [comparison, group]."""

    @abstractmethod
    def compute_noise_stds(self, counts: np.ndarray, noise_multiplier: float) -> dict[str, float]:
        """Return the privacy noise's standard deviation in the main metrics and in the gaps."""

    @abstractmethod
    def sample_counts(
        self, counts: np.ndarray, noise_multiplier: float, sample_count: int = 1_000
    ) -> np.ndarray:
        """Draw `sample_count` plausible values of the true counts, on a new first axis."""

    @abstractmethod
    def compute_effective_counts(
        self, weights: np.ndarray, squared_weights: np.ndarray, criterion: Criterion
    ) -> np.ndarray:
        """Scale the counts of weighted rows to the effective number behind each compared rate."""

    @abstractmethod
    def compute_shift_gains(
        self, counts: np.ndarray, criterion: Criterion, edges: Sequence[float]
    ) -> np.ndarray:
        """Estimate how far each of a bound's shifts moves each rate, as [comparison, shift].

        `edges` are those of the model's `DecisionRule`.
        """

    @abstractmethod
    def list_shift_ids(self, comparison_count: int) -> np.ndarray:
        """Return the shift that controls each comparison's rates, or -1 if none of its own does."""

    @abstractmethod
    def list_rankings(self, scores: np.ndarray, labels: np.ndarray) -> list[Ranking]:
        """Return the rankings whose mean AUC and calibration error are the model's."""

    @abstractmethod
    def _release_counts(
        self, predictions: Predictions, rows: EncodedDataset, sums: RowSums
    ) -> np.ndarray:
        """Return the counts from one release of `sums`, whose noise multiplier is not 0."""

    def release_counts(
        self, predictions: Predictions, rows: EncodedDataset, sums: RowSums
    ) -> np.ndarray:
        """Release the counts of `predictions`, in one sum with a sensitivity of 1."""
        if sums.noise_multiplier and rows.public_row_count:
            return self._release_counts(predictions, rows, sums)
        return self.count_predictions(predictions, rows)  # decoding would leave rounding errors

    def sample_row_counts(
        self, counts: np.ndarray, predictions: Predictions, rows: EncodedDataset
    ) -> np.ndarray:
        """Draw plausible values of the true counts, given the exact `counts` of known `rows`."""
        return self.sample_counts(counts, 0)

    def refine_edges(
        self, predictions: Predictions, rows: EncodedDataset, memberships: Sequence[np.ndarray]
    ) -> tuple[Predictions, tuple[float, ...]]:
        """Return the predictions to count for exact gaps, and the edges of their bins, if any.

        `memberships` has a 0/1 array [value, group] for each attribute whose gap is reported.
        """
        return predictions, ()

    def convert_epoch_outputs(self, outputs: np.ndarray) -> Predictions:
        """Convert what the `decide` of an `EpochListener` returns to countable predictions."""
        return Predictions(outputs) if outputs.ndim == 1 else decide_by_scores(outputs)

    def has_collapsed(self, counts: np.ndarray, goal: FairnessGoal) -> bool:
        """Return whether nearly all rows get one prediction, though `goal` does not ask for it."""
        return self.is_collapsed(counts)

    def compute_metrics(
        self, counts: np.ndarray, group_count: int | None = None
    ) -> dict[str, float]:
        arrays = self.compute_metric_arrays(counts, group_count)
        return {name: float(value) for name, value in arrays.items()}

    def compute_validation_metrics(self, counts: np.ndarray) -> dict[str, float]:
        metrics = self.compute_metrics(counts)
        return {f"validation_{name}": metrics[name] for name in self.names.validation}

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_compared_rates(
        self, counts: np.ndarray, criterion: Criterion
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rates of the events and the numbers of rows, each [comparison, group]."""
        events = self.count_events(counts, criterion)
        return events[..., 1] / (sizes := events.sum(axis=-1)), sizes

    def estimate_gap_error(
        self, counts: np.ndarray, criterion: Criterion, noise_multiplier: float
    ) -> float:
        """Estimate the gap's standard error, from the sampling of the rows and from the noise."""
        rates, sizes = self.compute_compared_rates(counts, criterion)
        sampling = np.nan_to_num(rates * (1 - rates) / sizes.clip(1))
        noise = self.compute_noise_variances(counts, criterion, noise_multiplier)
        return compute_gap_error(sampling + noise)

    def _compute_gap(self, counts: np.ndarray, criterion: Criterion) -> np.ndarray:
        """Return the largest range of any comparison's rates. It is NaN if none has two."""
        return np.fmax.reduce(compute_ranges(self.compute_compared_rates(counts, criterion)[0]), -1)

    def _compute_gap_noise_stds(
        self, counts: np.ndarray, noise_multiplier: float
    ) -> dict[str, float]:
        return {
            name: compute_gap_error(self.compute_noise_variances(counts, key, noise_multiplier))
            for key, name in GAP_NAMES.items()
            if name in self.names.gaps
        }


def compute_ranges(rates: np.ndarray) -> np.ndarray:
    """Return the highest rate minus the lowest along the last axis, among the defined ones."""
    ranges = np.fmax.reduce(rates, axis=-1) - np.fmin.reduce(rates, axis=-1)
    return np.where(np.isfinite(rates).sum(axis=-1) > 1, ranges, np.nan)


def compute_gap_error(variances: np.ndarray) -> float:
    """Return the standard error of the difference between the two least precise groups' rates.

    `variances` is [comparison, group]. The result is the largest over the comparisons.
    """
    return float(np.sqrt(np.sort(variances, axis=1)[:, -2:].sum(axis=1).max()))


def is_rare_outcome(outcome_count: float, label_count: float, row_count: float) -> bool:
    """Return whether `outcome_count` is under 5% of `row_count` and 20% of `label_count`."""
    return bool(outcome_count < min(0.05 * row_count, 0.2 * label_count))
