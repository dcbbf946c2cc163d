"""Compute a model's metrics on labeled rows, overall and by group, with their uncertainty.

It imports neither PyTorch nor scikit-learn, so `fairveil audit` starts quickly.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.attributes import Attribute, compute_attribute_gaps
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.models.fairness.decision_rule import SCORE_EDGES
from fairveil.models.fairness.intervals import compute_gap_interval, compute_ratio_interval
from fairveil.models.fairness.metrics import (
    compute_confusion_matrices,
    compute_group_rates,
    compute_metric_arrays,
    compute_metrics,
    sample_counts,
)
from fairveil.models.goals import Criterion
from fairveil.tasks.output import Evaluation

BIN_COUNT = 10
FOLD_COUNT, MIN_FOLD_SIZE = 20, 10
INTERVAL_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "precision",
    "positive_rate",
    "selection_rate_ratio",
)
INTERVAL_RATES = ("accuracy", "balanced_accuracy", "precision", "positive_rate", "tpr", "fpr")
PROBE_METRICS = (
    "accuracy",
    "dp_gap",
    "tpr_gap",
    "fpr_gap",
    "eo_gap",
    "eo_gap_sum",
    "acc_fair_dp",
    "acc_fair_eo",
    "positive_rate",
)
PAIRED_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "dp_gap",
    "tpr_gap",
    "eo_gap",
    "eo_gap_sum",
    "selection_rate_ratio",
)


@dataclass(frozen=True)
class Measurement:
    """A model's confusion matrices, with the rows and predictions that they count.

    If only the counts are known, as under ε, `rows` and `predictions` are synthetic.
    """

    counts: np.ndarray
    predictions: Predictions
    rows: EncodedDataset
    count_noise: float = 0  # the noise multiplier of `counts`
    score_noise: float = 0  # the noise multiplier of the scores' histogram
    is_synthetic: bool = False
    has_pooled_scores: bool = False  # whether the scores are known only for all groups together

    def get_weighted_counts(self) -> WeightedCounts:
        squares = self.counts
        if self.rows.weights is not None:
            rows = replace(self.rows, weights=self.rows.weights**2)
            squares = compute_confusion_matrices(self.predictions.decisions, rows)
        return WeightedCounts(self.counts, squares, self.count_noise)

    def select_grouped(self, group_count: int) -> tuple[Predictions, EncodedDataset]:
        """Return the predictions and the rows, without the people who have no group."""
        (decisions, scores), is_kept = self.predictions, self.rows.sensitive_features < group_count
        if self.has_pooled_scores:
            scores = None
        elif is_kept.all():
            return self.predictions, self.rows
        return Predictions(
            decisions[is_kept], None if scores is None else scores[is_kept]
        ), self.rows[is_kept]


def evaluate_measurement(
    measurement: Measurement, attributes: Sequence[Attribute], criterion: Criterion = "parity"
) -> Evaluation:
    """Compute the overall and the per-group metrics of `measurement`, with their intervals.

    `attributes` come from `list_attributes`. If `measurement` has one more group than they do, it
    holds the people who have no group.
    """
    group_names = attributes[0].values
    counts, noise, group_count = measurement.counts, measurement.count_noise, len(group_names)
    samples = sample_counts(counts, noise)
    metrics = compute_metrics(counts, group_count)
    sampled = compute_metric_arrays(samples, group_count)
    rates, sampled_rates = compute_group_rates(counts), compute_group_rates(samples)
    for name in INTERVAL_METRICS:
        metrics[f"{name}_low"], metrics[f"{name}_high"] = map(
            float, _compute_interval(metrics[name], sampled[name])
        )
    for name in INTERVAL_RATES:
        rates[f"{name}_low"], rates[f"{name}_high"] = _compute_interval(
            rates[name], sampled_rates[name]
        )
    metrics["gap_low"], metrics["gap_high"] = (
        compute_gap_interval(counts[:group_count], criterion, noise)
        if counts.any()
        else (np.nan, np.nan)
    )
    groups = {
        group: {name: float(values[index]) for name, values in rates.items()}
        for index, group in enumerate(group_names)
    }
    metrics |= compute_attribute_gaps(counts, attributes)
    for attribute in attributes[1:]:
        sums, value_noise = attribute.sum_counts(counts), attribute.scale_noise(noise)
        intervals = {
            "gap": compute_gap_interval(sums, criterion, value_noise),
            "selection_rate_ratio": compute_ratio_interval(sums, value_noise),
        }
        metrics |= {
            attribute.name_metric(f"{name}_{end}"): value
            for name, interval in intervals.items()
            for end, value in zip(("low", "high"), interval, strict=True)
        }
    metrics |= dict.fromkeys(["auc", "auc_low", "auc_high", "calibration_error"], np.nan)
    curves: dict[str, np.ndarray] = {}
    if measurement.predictions.scores is not None and len(measurement.rows):
        table, rows = _ScoreTable(measurement), measurement.rows
        is_pooled = measurement.has_pooled_scores
        metrics |= table.measure(slice(None), 1 if is_pooled else len(counts))[0]
        for index, group in enumerate(() if is_pooled else group_names):
            figures, curve = table.measure(rows.sensitive_features == index, 1)
            groups[group] |= figures
            curves |= {group: curve} if len(curve) else {}
    errors = {name: [float(np.std(sampled[name]))] for name in PAIRED_METRICS}
    if not measurement.is_synthetic and len(measurement.rows) >= FOLD_COUNT * MIN_FOLD_SIZE:
        errors = _compute_jackknife_errors(measurement, group_count)
    return Evaluation(metrics=metrics, group_rates=groups, calibration_curves=curves, errors=errors)


class _ScoreTable:
    """The distinct scores in ascending order, so that no subset of the rows needs a sort."""

    def __init__(self, measurement: Measurement) -> None:
        assert measurement.predictions.scores is not None
        self._scores, self._ranks = np.unique(measurement.predictions.scores, return_inverse=True)
        self._rows, self._noise = measurement.rows, measurement.score_noise

    @np.errstate(invalid="ignore", divide="ignore")
    def measure(
        self, members: np.ndarray | slice, group_count: int
    ) -> tuple[dict[str, float], np.ndarray]:
        """Return the AUC and calibration metrics of the rows `members`, and their curve.

        The calibration curve is an array [bin, (mean score, rate of the positive label)].
        """
        rows, scores = self._rows, self._scores
        weights = None if rows.weights is None else rows.weights[members]
        totals = np.bincount(
            2 * self._ranks[members] + rows.labels[members], weights, 2 * len(scores)
        )
        negatives, positives = totals.reshape(-1, 2).T
        sizes = negatives.sum(), positives.sum()
        # DeLong's placements: for each score, the fraction of the other label's rows that a row
        # with that score is ranked correctly against.
        of_positives = (negatives.cumsum() - negatives / 2) / sizes[0]
        of_negatives = 1 - (positives.cumsum() - positives / 2) / sizes[1]
        auc = float(positives @ of_positives / sizes[1])
        variance = (
            negatives @ (of_negatives - auc) ** 2 / sizes[0] ** 2
            + positives @ (of_positives - auc) ** 2 / sizes[1] ** 2
        )
        # Noise in a histogram makes its cumulative sum a Brownian bridge.
        variance += (
            self._noise**2
            * group_count
            * (len(SCORE_EDGES) - 1)
            / 12
            * np.sum(np.power(sizes, -2.0))
        )
        low, high = np.clip(auc + np.array([-1.96, 1.96]) * np.sqrt(variance), 0, 1)
        figures = {
            "auc": auc,
            "auc_low": float(low),
            "auc_high": float(high),
            "calibration_error": np.nan,
        }
        if scores[0] < 0 or scores[-1] > 1 or not sum(sizes):
            return figures, np.zeros((0, 2))
        counts = negatives + positives
        equal_width = np.searchsorted(np.linspace(0, 1, BIN_COUNT + 1)[1:-1], scores)
        figures["calibration_error"] = float(
            np.abs(np.bincount(equal_width, positives - counts * scores)).sum() / counts.sum()
        )
        bin_count = min(BIN_COUNT, int(counts.sum() // (2 * MIN_FOLD_SIZE)))
        equal_mass = (bin_count * (counts.cumsum() - counts / 2) / counts.sum()).astype(int)
        bin_sizes, *sums = (
            np.bincount(equal_mass, values) for values in (counts, counts * scores, positives)
        )
        return figures, (np.array(sums) / bin_sizes).T[bin_sizes >= MIN_FOLD_SIZE]


def _compute_interval(value: np.ndarray | float, samples: np.ndarray) -> np.ndarray:
    """Return the 95% interval of `samples`, widened to include `value`, or NaN if that is NaN."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.quantile(samples, [0.025, 0.975], axis=0)
    return np.array([np.minimum(low, value), np.maximum(high, value)])


def _compute_jackknife_errors(measurement: Measurement, group_count: int) -> dict[str, list[float]]:
    """Return each fold's jackknife contribution to the error of each of `PAIRED_METRICS`.

    The squared contributions sum to the metric's variance. The squared differences between two
    models' contributions sum to the variance of their paired comparison.
    """
    rows, decisions = measurement.rows, measurement.predictions.decisions
    fold_slices = (slice(start, None, FOLD_COUNT) for start in range(FOLD_COUNT))
    folds = np.array(
        [compute_confusion_matrices(decisions[fold], rows[fold]) for fold in fold_slices]
    )
    metrics = compute_metric_arrays(measurement.counts - folds, group_count)
    scale = np.sqrt((FOLD_COUNT - 1) / FOLD_COUNT)
    return {
        name: (scale * (metrics[name] - metrics[name].mean())).tolist() for name in PAIRED_METRICS
    }
