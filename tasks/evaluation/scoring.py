"""Compute a model's metrics on labeled rows, overall and by group, with their uncertainty.

It imports neither PyTorch nor scikit-learn, so `fairveil audit` starts quickly.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from fairveil.models.fairness.attributes import Attribute, compute_attribute_gaps
from fairveil.models.fairness.intervals import compute_gap_interval, compute_ratio_interval
from fairveil.models.goals import Criterion
from fairveil.models.target import AmountTarget
from fairveil.tasks.evaluation.measurement import Measurement
from fairveil.tasks.evaluation.rankings import ScoreTable
from fairveil.tasks.output import Evaluation

FOLD_COUNT, MIN_FOLD_SIZE = 20, 10
RANKING_METRICS = "auc", "auc_low", "auc_high", "calibration_error"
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


def evaluate_measurement(
    measurement: Measurement, attributes: Sequence[Attribute], criterion: Criterion = "parity"
) -> Evaluation:
    """Compute the overall and the per-group metrics of `measurement`, with their intervals.

    `attributes` come from `list_attributes`. If `measurement` has one more group than they do, it
    holds the people who have no group.
    """
    group_names = attributes[0].values
    task_metrics, counts = measurement.metrics, measurement.counts
    group_count, samples = len(group_names), measurement.sample_counts()
    metrics = task_metrics.compute_metrics(counts, group_count)
    sampled = task_metrics.compute_metric_arrays(samples, group_count)
    for name in task_metrics.names.intervals:
        low, high = _compute_interval(metrics[name], sampled[name])
        metrics |= {f"{name}_low": float(low), f"{name}_high": float(high)}
    metrics |= _compute_gap_intervals(measurement, attributes, criterion)
    rates = _compute_group_rates(measurement, samples)
    groups = {
        group: {name: float(values[index]) for name, values in rates.items()}
        for index, group in enumerate(group_names)
    }
    curves: dict[str, np.ndarray] = {}
    if not isinstance(target := measurement.rows.target, AmountTarget):
        metrics |= _measure_rankings(measurement, groups, curves)
    errors = {name: [float(np.std(sampled[name]))] for name in task_metrics.names.paired}
    if not measurement.is_synthetic and len(measurement.rows) >= FOLD_COUNT * MIN_FOLD_SIZE:
        errors = _compute_jackknife_errors(measurement, group_count)
    return Evaluation(
        metrics=metrics,
        group_rates=groups,
        calibration_curves=curves,
        errors=errors,
        target=target,
        counts=counts,
        count_noise=measurement.count_noise,
        edges=measurement.edges,
    )


def _compute_group_rates(measurement: Measurement, samples: np.ndarray) -> dict[str, np.ndarray]:
    """Return each group's figures and their intervals, such as `rate[a]` and `rate_low[a]`."""
    task_metrics = measurement.metrics
    rates, sampled = map(task_metrics.compute_group_rates, (measurement.counts, samples))
    for name in sampled:
        base_name, bracket, class_name = name.partition("[")
        if base_name in task_metrics.names.group_intervals:
            low, high = (f"{base_name}_{end}{bracket}{class_name}" for end in ("low", "high"))
            rates[low], rates[high] = _compute_interval(rates[name], sampled[name])
    return rates


def _compute_gap_intervals(
    measurement: Measurement, attributes: Sequence[Attribute], criterion: Criterion
) -> dict[str, float]:
    """Return the interval of the criterion's gap, and each crossed attribute's figures."""
    task_metrics, counts = measurement.metrics, measurement.counts
    figures = {"gap_low": np.nan, "gap_high": np.nan} | compute_attribute_gaps(
        counts, attributes, task_metrics
    )
    for attribute in attributes if counts.any() else attributes[1:]:
        sums, noise = attribute.sum_counts(counts), attribute.scale_noise(measurement.count_noise)
        intervals = {"gap": compute_gap_interval(sums, criterion, noise, metrics=task_metrics)}
        if attribute.is_part and "selection_rate_ratio" in task_metrics.names.gaps:
            intervals["selection_rate_ratio"] = compute_ratio_interval(sums, noise)
        figures |= {
            attribute.name_metric(f"{name}_{end}"): value
            for name, interval in intervals.items()
            for end, value in zip(("low", "high"), interval, strict=True)
        }
    return figures


def _measure_rankings(
    measurement: Measurement, groups: dict[str, dict[str, float]], curves: dict[str, np.ndarray]
) -> dict[str, float]:
    """Return `RANKING_METRICS`, and add each group's to `groups` and its curve to `curves`.

    With several classes, each figure is the mean over the classes that have it, and there is no
    curve.
    """
    rows, is_pooled = measurement.rows, measurement.has_pooled_scores
    tables = [
        ScoreTable(ranking, rows.weights, measurement.score_noise)
        for ranking in measurement.list_rankings()
    ]
    if not tables:
        return dict.fromkeys(RANKING_METRICS, np.nan)

    def measure(
        members: np.ndarray | slice, group_count: int
    ) -> tuple[dict[str, float], np.ndarray]:
        figures, all_curves = zip(
            *(table.measure(members, group_count) for table in tables), strict=True
        )
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            means = {name: float(np.nanmean([f[name] for f in figures])) for name in figures[0]}
        return means, all_curves[0] if len(tables) == 1 else np.zeros((0, 2))

    for index, group in enumerate(() if is_pooled else groups):
        figures, curve = measure(rows.sensitive_features == index, 1)
        groups[group] |= figures
        curves |= {group: curve} if len(curve) else {}
    return measure(slice(None), 1 if is_pooled else len(measurement.counts))[0]


def _compute_interval(value: np.ndarray | float, samples: np.ndarray) -> np.ndarray:
    """Return the 95% interval of `samples`, widened to include `value`, or NaN if that is NaN."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.quantile(samples, [0.025, 0.975], axis=0)
    return np.array([np.minimum(low, value), np.maximum(high, value)])


def _compute_jackknife_errors(measurement: Measurement, group_count: int) -> dict[str, list[float]]:
    """Return each fold's jackknife contribution to the error of each paired metric.

    The squared contributions sum to the metric's variance. The squared differences between two
    models' contributions sum to the variance of their paired comparison.
    """
    task_metrics, rows, predictions = measurement.metrics, measurement.rows, measurement.predictions
    fold_slices = (slice(start, None, FOLD_COUNT) for start in range(FOLD_COUNT))
    folds = [
        task_metrics.count_predictions(predictions.select(fold), rows[fold]) for fold in fold_slices
    ]
    metrics = task_metrics.compute_metric_arrays(measurement.counts - np.array(folds), group_count)
    scale = np.sqrt((FOLD_COUNT - 1) / FOLD_COUNT)
    return {
        name: (scale * (metrics[name] - metrics[name].mean())).tolist()
        for name in task_metrics.names.paired
    }
