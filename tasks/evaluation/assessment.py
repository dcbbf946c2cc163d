"""Measure a post-processed model on the held-out rows, whoever fitted it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fairveil.models.fairness.attributes import compute_attribute_gaps
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.fairness.postprocessor import PostprocessedModel
from fairveil.tasks.evaluation.constraint import (
    describe_baseline_failure,
    evaluate_constraint,
)
from fairveil.tasks.evaluation.custom_metrics import Metric, compute_custom_metrics
from fairveil.tasks.evaluation.holdout import Holdout, HoldoutReleases
from fairveil.tasks.evaluation.measurement import measure_exactly
from fairveil.tasks.evaluation.scoring import evaluate_measurement
from fairveil.tasks.evaluation.unmerged_groups import evaluate_unmerged_groups
from fairveil.tasks.methods import Method
from fairveil.tasks.output import TrialOutput
from fairveil.tasks.splits.encoded import DatasetSplits

MIN_MARGIN_PROBABILITY = 0.99  # a useful model beats a constant one with this probability


def score_validation_rows(
    model: PostprocessedModel,
    method: Method,
    holdout: Holdout,
    releases: HoldoutReleases,
    splits: DatasetSplits,
    *,
    is_balanced: bool,
) -> dict[str, float]:
    """Return the `validation_*` metrics, by which a study selects a model.

    `validation_useful` is 1 if the model is clearly better than a constant one, and stays so
    under its bound. With `is_balanced`, that is judged by balanced accuracy.

    Under a bound, the gaps are those of all the rows that measured it, and `supported_*` is the
    limit on each bounded metric that holds on new rows.
    """
    goal, predictor, candidate = method.fairness, model.predictor, model.candidate
    task_metrics = get_task_metrics(splits.schema.target)
    if candidate:
        counts, gap_counts, noise = candidate.counts
    else:
        assert releases.validation
        _, (counts,), noise = holdout.count_decisions(
            [predictor.base], predictor.rule, releases.validation
        )
        counts = gap_counts = counts[: holdout.group_count]
    margins = task_metrics.compute_baseline_margin(
        task_metrics.sample_counts(counts, noise), is_balanced=is_balanced
    )
    exceeds_baseline = np.mean(margins > 0) >= MIN_MARGIN_PROBABILITY and (
        not candidate or candidate.exceeds_baseline
    )
    gaps = {
        name: value
        for name, value in task_metrics.compute_metrics(gap_counts).items()
        if name in task_metrics.names.gaps and name in task_metrics.names.validation
    }
    gaps |= compute_attribute_gaps(gap_counts, splits.metadata.attributes, task_metrics)
    supported = candidate.supported_bounds if candidate else []
    is_collapsed = task_metrics.has_collapsed(counts, goal)
    return task_metrics.compute_validation_metrics(counts) | {
        **{f"validation_{name}": value for name, value in gaps.items()},
        **{f"supported_{bound.metric}": bound.limit for bound in supported},
        "validation_gap_error": task_metrics.estimate_gap_error(
            gap_counts, goal.measured_criterion, noise
        ),
        "validation_collapsed": float(is_collapsed),
        "validation_useful": float(exceeds_baseline and not is_collapsed),
    }


def assess_test_rows(
    model: PostprocessedModel,
    method: Method,
    holdout: Holdout,
    releases: HoldoutReleases,
    splits: DatasetSplits,
    custom_metrics: Mapping[str, Metric],
) -> TrialOutput:
    """Return a `TrialOutput` with the test metrics and the verdict.

    The caller adds the guarantees, the explanation and the other metrics with `extend_output`.
    """
    goal, threshold = method.fairness, model.predictor.rule.threshold
    is_balanced = threshold != DEFAULT_THRESHOLD
    measurement = holdout.measure_test_rows(model.predictor, releases)
    attributes, group_count = splits.metadata.attributes, holdout.group_count
    if not measurement.is_synthetic:
        measurement = measure_exactly(measurement.predictions, measurement.rows, attributes)
    counts, noise = measurement.counts[:group_count], measurement.count_noise
    task_metrics = measurement.metrics
    thresholds = {"threshold": threshold} if splits.schema.target.task == "binary" else {}
    status, is_noised = None, bool(method.privacy.epsilon)
    verdict = describe_baseline_failure(
        task_metrics, counts, goal, is_balanced=is_balanced, is_noised=is_noised
    )
    if model.candidate:
        status, reason = evaluate_constraint(
            model.candidate, measurement.get_weighted_counts(), goal, is_balanced=is_balanced
        )
        verdict = f"{status}: {reason}"
    metrics = compute_custom_metrics(custom_metrics, *measurement.select_grouped(group_count))
    unmerged = evaluate_unmerged_groups(model, method, measurement, splits)
    return TrialOutput(
        evaluation=evaluate_measurement(measurement, attributes, goal.measured_criterion),
        unmerged=unmerged,
        other_metrics=metrics | thresholds | (unmerged.gaps if unmerged else {}),
        noise_stds=task_metrics.compute_noise_stds(counts, noise) if noise else {},
        is_collapsed=task_metrics.has_collapsed(counts, goal),
        constraint_status=status,
        verdict=verdict,
        settings=method.settings,
        guarantees=[],
        explanation=None,
    )


def extend_output(output: TrialOutput, metrics: dict[str, float], **fields: Any) -> TrialOutput:
    """Return a copy of `output` with further `metrics`, and with `fields` replaced."""
    return output.model_copy(update=fields | {"other_metrics": output.other_metrics | metrics})
