"""Compute an audit's figures from plaintext rows, some of whose outcomes may be pending."""

from dataclasses import replace

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions, normalize_weights
from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.bounds import MaxGap, MinRatio
from fairveil.models.fairness.checks import WeightedCounts, check_bound
from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.fairness.metrics.multiclass import WRONG_BY_LABEL
from fairveil.models.goals import Criterion
from fairveil.runner.audit.rows import AuditRows
from fairveil.tasks.evaluation.measurement import Measurement, measure_exactly
from fairveil.tasks.evaluation.scoring import evaluate_measurement
from fairveil.tasks.output import Evaluation

# The prefixes of the names of the figures that need no true labels.
_DECISION_FIGURES = (
    *("rows", "dp_gap", "positive_rate", "selection_rate_ratio"),
    *("rate", "mean_prediction", "mean_gap"),
)


def evaluate_rows(rows: AuditRows, criterion: Criterion) -> Evaluation:
    """Measure the predictions' rates on all `rows`, and the other figures on the labeled ones."""
    if rows.is_labeled.all():
        return _evaluate_labeled_rows(rows, criterion)
    labeled = _evaluate_labeled_rows(rows[rows.is_labeled], criterion)
    overall = _evaluate_labeled_rows(rows.drop_probabilities(), "parity")
    prefixes = (*_DECISION_FIGURES, "gap_") if criterion == "parity" else _DECISION_FIGURES

    def select_figures(figures: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in figures.items() if name.startswith(prefixes)}

    metrics = labeled.metrics | select_figures(overall.metrics)
    if "acc_fair_dp" in metrics:
        metrics["acc_fair_dp"] = metrics["accuracy"] / (1 + metrics["dp_gap"])
    group_rates = {
        group: rates | select_figures(overall.group_rates[group])
        for group, rates in labeled.group_rates.items()
    }
    # A report reads only the predictions from the counts, so those cover the pending rows too.
    return labeled.model_copy(
        update={
            "metrics": metrics,
            "group_rates": group_rates,
            "counts": overall.counts,
            "edges": overall.edges,
        }
    )


def count_decisions(rows: AuditRows) -> WeightedCounts:
    """Count `rows` for the checks of bounds. A pending row counts under parity alone."""
    if rows.target.task == "regression":  # no bound reads the true amounts
        return _measure_rows(rows).get_weighted_counts()
    count_by_group = _count_two_labels if rows.target.task == "binary" else _count_classes
    weights = count_by_group(rows, rows.weights).astype(float)
    return WeightedCounts(
        weights, weights if rows.weights is None else count_by_group(rows, rows.weights**2)
    )


def measure_gaps(
    counts: WeightedCounts, attributes: tuple[Attribute, ...], metrics: TaskMetrics = BINARY_METRICS
) -> dict[str, float]:
    """Return each attribute's gaps and ratio, with 95% intervals such as `dp_gap_low[sex]`.

    `mean_gap` is not among them, as no bound is set on it.
    """
    figures = {}
    for attribute in attributes:
        checks = {
            name: check_bound(MaxGap(attribute, criterion, 1, metrics), counts)
            for criterion, name in GAP_NAMES.items()
            if name in metrics.names.gaps
        }
        if metrics is BINARY_METRICS:
            checks = {
                "dp_gap": checks["dp_gap"],
                "selection_rate_ratio": check_bound(MinRatio(attribute, "parity", 0), counts),
                "tpr_gap": checks["tpr_gap"],
                "fpr_gap": check_bound(MaxGap(attribute, "opportunity", 1), _swap_labels(counts)),
                "eo_gap": checks["eo_gap"],
            }
        for name, check in checks.items():
            for suffix, value in [("", check.value), ("_low", check.low), ("_high", check.high)]:
                figures[attribute.name_metric(name + suffix)] = value
    return figures


def _swap_labels(counts: WeightedCounts) -> WeightedCounts:
    """Swap the two labels, so that the true-positive rate becomes the false-positive rate."""
    order = [1, 0, *range(2, counts.weights.shape[1])]
    return replace(
        counts, weights=counts.weights[:, order], squared_weights=counts.squared_weights[:, order]
    )


def _count_two_labels(rows: AuditRows, weights: np.ndarray | None) -> np.ndarray:
    """Return confusion matrices [group, label, decision], whose third label is the pending one."""
    shape = len(rows.attributes[0].values), 3, 2
    indices = 6 * rows.group_ids + 2 * np.where(rows.is_labeled, rows.labels, 2) + rows.decisions
    return np.bincount(indices, weights, np.prod(shape)).reshape(shape)


def _count_classes(rows: AuditRows, weights: np.ndarray | None) -> np.ndarray:
    """Return the counts of `MulticlassMetrics`. A pending row is a prediction of no true class."""
    metrics, weights = rows.metrics, np.ones(len(rows)) if weights is None else weights
    predictions, wrong_labels = Predictions(rows.decisions), (rows.decisions == 0).astype(int)
    dataset = _create_dataset(rows)
    labeled = replace(dataset, weights=np.where(rows.is_labeled, weights, 0))
    pending = replace(dataset, labels=wrong_labels, weights=np.where(rows.is_labeled, 0, weights))
    pending_counts = metrics.count_predictions(predictions, pending)
    pending_counts[:, WRONG_BY_LABEL] = 0
    return metrics.count_predictions(predictions, labeled) + pending_counts


def _create_dataset(rows: AuditRows) -> EncodedDataset:
    return EncodedDataset(
        np.zeros((len(rows), 0)),
        rows.labels,
        rows.group_ids,
        len(rows.attributes[0].values),
        None if rows.weights is None else normalize_weights(rows.weights),
    ).with_target(rows.target)


def _measure_rows(rows: AuditRows) -> Measurement:
    predictions = Predictions(rows.decisions, rows.scores)
    return measure_exactly(predictions, _create_dataset(rows), rows.attributes)


def _evaluate_labeled_rows(rows: AuditRows, criterion: Criterion) -> Evaluation:
    evaluation = evaluate_measurement(_measure_rows(rows), rows.attributes, criterion)
    if "r2" in evaluation.metrics:  # it is undefined for amounts that do not vary
        subsets = [(evaluation.metrics, rows.labels)] + [
            (figures, rows.labels[rows.group_ids == index])
            for index, figures in enumerate(evaluation.group_rates.values())
        ]
        for figures, amounts in subsets:
            if (amounts == amounts[:1]).all():
                figures.update({name: np.nan for name in figures if name.startswith("r2")})
    return evaluation
