"""Measure a post-processed model on the held-out rows, whoever fitted it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairveil.models.fairness.attributes import ATTRIBUTE_METRICS, Attribute, compute_attribute_gaps
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fairness.metrics import (
    VALIDATION_METRICS,
    compute_baseline_margin,
    compute_metrics,
    compute_noise_stds,
    compute_validation_metrics,
    estimate_gap_error,
    has_collapsed,
    sample_counts,
)
from fairveil.models.fairness.postprocessor import PostprocessedModel
from fairveil.tasks.evaluation.constraint import (
    describe_baseline_failure,
    evaluate_constraint,
)
from fairveil.tasks.evaluation.custom_metrics import Metric, compute_custom_metrics
from fairveil.tasks.evaluation.holdout import Holdout, HoldoutReleases
from fairveil.tasks.evaluation.scoring import evaluate_measurement
from fairveil.tasks.evaluation.unmerged_groups import evaluate_unmerged_groups
from fairveil.tasks.methods import Method
from fairveil.tasks.output import TrialOutput
from fairveil.tasks.splits.encoded import DatasetSplits

GAPS = set(VALIDATION_METRICS) & set(ATTRIBUTE_METRICS)
MIN_MARGIN_PROBABILITY = 0.99  # a useful model beats the majority label with this probability


def score_validation_rows(
    model: PostprocessedModel,
    method: Method,
    holdout: Holdout,
    releases: HoldoutReleases,
    attributes: Sequence[Attribute],
    *,
    is_balanced: bool,
) -> dict[str, float]:
    """Return the `validation_*` metrics, by which a study selects a model.

    `validation_useful` is 1 if the model is clearly better than the majority label, and stays so
    under its bound. With `is_balanced`, that is judged by balanced accuracy.

    Under a bound, the gaps are those of all the rows that measured it, and `supported_*` is the
    limit on each bounded metric that holds on new rows.
    """
    goal, predictor, candidate = method.fairness, model.predictor, model.candidate
    if candidate:
        counts, gap_counts, noise = candidate.counts
    else:
        assert releases.validation
        _, (counts,), noise = holdout.count_decisions(
            [predictor.base], predictor.rule, releases.validation
        )
        counts = gap_counts = counts[: holdout.group_count]
    margins = compute_baseline_margin(sample_counts(counts, noise), is_balanced=is_balanced)
    exceeds_baseline = np.mean(margins > 0) >= MIN_MARGIN_PROBABILITY and (
        not candidate or candidate.exceeds_baseline
    )
    gaps = {name: value for name, value in compute_metrics(gap_counts).items() if name in GAPS}
    gaps |= compute_attribute_gaps(gap_counts, attributes)
    supported = candidate.supported_bounds if candidate else []
    return compute_validation_metrics(counts) | {
        **{f"validation_{name}": value for name, value in gaps.items()},
        **{f"supported_{bound.metric}": bound.limit for bound in supported},
        "validation_gap_error": estimate_gap_error(gap_counts, goal.measured_criterion, noise),
        "validation_collapsed": float(has_collapsed(counts, goal)),
        "validation_useful": float(exceeds_baseline and not has_collapsed(counts, goal)),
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
    counts, noise = measurement.counts[:group_count], measurement.count_noise
    status, verdict = (
        None,
        describe_baseline_failure(
            counts, goal, is_balanced=is_balanced, is_noised=bool(method.privacy.epsilon)
        ),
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
        other_metrics=metrics | {"threshold": threshold} | (unmerged.gaps if unmerged else {}),
        noise_stds=compute_noise_stds(counts, noise) if noise else {},
        is_collapsed=has_collapsed(counts, goal),
        constraint_status=status,
        verdict=verdict,
        settings=method.settings,
        guarantees=[],
        explanation=None,
    )


def extend_output(output: TrialOutput, metrics: dict[str, float], **fields: Any) -> TrialOutput:
    """Return a copy of `output` with further `metrics`, and with `fields` replaced."""
    return output.model_copy(update=fields | {"other_metrics": output.other_metrics | metrics})
