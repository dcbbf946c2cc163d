"""Compute an audit's figures from plaintext rows, some of whose outcomes may be pending."""

from dataclasses import replace

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions, normalize_weights
from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.bounds import MaxGap, MinRatio
from fairveil.models.fairness.checks import WeightedCounts, check_bound
from fairveil.models.fairness.metrics.binary import compute_confusion_matrices
from fairveil.models.goals import Criterion
from fairveil.runner.audit.rows import PENDING, AuditRows
from fairveil.tasks.evaluation.measurement import Measurement
from fairveil.tasks.evaluation.scoring import evaluate_measurement
from fairveil.tasks.output import Evaluation

# The prefixes of the names of the figures that need no true labels.
_DECISION_FIGURES = ("rows", "positive_rate", "dp_gap", "selection_rate_ratio")


def evaluate_rows(rows: AuditRows, criterion: Criterion) -> Evaluation:
    """Measure the rates of decisions on all `rows`, and the other figures on the labeled ones."""
    is_labeled = rows.labels != PENDING
    if is_labeled.all():
        return _evaluate_labeled_rows(rows, criterion)
    labeled = _evaluate_labeled_rows(rows[is_labeled], criterion)
    overall = _evaluate_labeled_rows(
        replace(rows, labels=rows.labels.clip(0), scores=None), "parity"
    )
    prefixes = (*_DECISION_FIGURES, "gap_") if criterion == "parity" else _DECISION_FIGURES

    def select_figures(figures: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in figures.items() if name.startswith(prefixes)}

    metrics = labeled.metrics | select_figures(overall.metrics)
    metrics["acc_fair_dp"] = metrics["accuracy"] / (1 + metrics["dp_gap"])
    group_rates = {
        group: rates | select_figures(overall.group_rates[group])
        for group, rates in labeled.group_rates.items()
    }
    return labeled.model_copy(update={"metrics": metrics, "group_rates": group_rates})


def count_decisions(rows: AuditRows) -> WeightedCounts:
    shape = len(rows.attributes[0].values), 3, 2
    indices = 6 * rows.group_ids + 2 * (rows.labels % 3) + rows.decisions  # `PENDING` becomes 2

    def sum_weights(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(indices, weights, np.prod(shape)).reshape(shape).astype(float)

    weights = sum_weights(rows.weights)
    return WeightedCounts(
        weights, weights if rows.weights is None else sum_weights(rows.weights**2)
    )


def measure_gaps(counts: WeightedCounts, attributes: tuple[Attribute, ...]) -> dict[str, float]:
    """Return each attribute's gaps and ratio, with 95% intervals such as `dp_gap_low[sex]`."""
    # With the two labels swapped, the true-positive rate is the false-positive rate.
    order = [1, 0, *range(2, counts.weights.shape[1])]
    swapped = replace(
        counts, weights=counts.weights[:, order], squared_weights=counts.squared_weights[:, order]
    )
    figures = {}
    for attribute in attributes:
        checks = {
            "dp_gap": check_bound(MaxGap(attribute, "parity", 1), counts),
            "selection_rate_ratio": check_bound(MinRatio(attribute, "parity", 0), counts),
            "tpr_gap": check_bound(MaxGap(attribute, "opportunity", 1), counts),
            "fpr_gap": check_bound(MaxGap(attribute, "opportunity", 1), swapped),
            "eo_gap": check_bound(MaxGap(attribute, "odds", 1), counts),
        }
        for name, check in checks.items():
            for suffix, value in [("", check.value), ("_low", check.low), ("_high", check.high)]:
                figures[attribute.name_metric(name + suffix)] = value
    return figures


def _evaluate_labeled_rows(rows: AuditRows, criterion: Criterion) -> Evaluation:
    dataset = EncodedDataset(
        np.zeros((len(rows), 0)),
        rows.labels,
        rows.group_ids,
        len(rows.attributes[0].values),
        None if rows.weights is None else normalize_weights(rows.weights),
    )
    counts = compute_confusion_matrices(rows.decisions, dataset)
    measurement = Measurement(counts, Predictions(rows.decisions, rows.scores), dataset)
    return evaluate_measurement(measurement, rows.attributes, criterion)
