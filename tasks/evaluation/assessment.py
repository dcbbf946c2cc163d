"""Measure a post-processed model on the held-out rows, whoever fitted it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fairness.metrics import (
    compute_baseline_margin,
    compute_noise_stds,
    compute_validation_metrics,
    estimate_gap_error,
)
from fairveil.models.fairness.postprocessor import PostprocessedModel
from fairveil.tasks.evaluation.constraint import (
    describe_baseline_failure,
    evaluate_constraint,
    has_collapsed,
)
from fairveil.tasks.evaluation.custom_metrics import Metric, compute_custom_metrics
from fairveil.tasks.evaluation.holdout import Holdout, HoldoutReleases
from fairveil.tasks.evaluation.scoring import evaluate_measurement, sample_counts
from fairveil.tasks.methods import Method
from fairveil.tasks.output import TrialOutput

MIN_MARGIN_PROBABILITY = 0.99  # a useful model beats the majority label with this probability


def score_validation_rows(
    model: PostprocessedModel,
    method: Method,
    holdout: Holdout,
    releases: HoldoutReleases,
    *,
    is_balanced: bool,
) -> dict[str, float]:
    """Return the `validation_*` metrics, by which a study selects a model.

    `validation_useful` is 1 if the model is clearly better than the majority label, and stays so
    under its bound. With `is_balanced`, that is judged by balanced accuracy.
    """
    goal, predictor, candidate = method.fairness, model.predictor, model.candidate
    if candidate:
        counts, noise = candidate.counts, candidate.noise_multiplier
    else:
        assert releases.validation
        _, (counts,), noise = holdout.count_decisions(
            [predictor.base], predictor.rule, releases.validation
        )
        counts = counts[: holdout.group_count]
    margins = compute_baseline_margin(sample_counts(counts, noise), is_balanced=is_balanced)
    exceeds_baseline = np.mean(margins > 0) >= MIN_MARGIN_PROBABILITY and (
        not candidate or candidate.exceeds_baseline
    )
    return compute_validation_metrics(counts) | {
        "validation_gap_error": estimate_gap_error(counts, goal.measured_criterion, noise),
        "validation_collapsed": float(has_collapsed(counts, goal)),
        "validation_useful": float(exceeds_baseline and not has_collapsed(counts, goal)),
    }


def assess_test_rows(
    model: PostprocessedModel,
    method: Method,
    holdout: Holdout,
    releases: HoldoutReleases,
    attributes: Sequence[Attribute],
    custom_metrics: Mapping[str, Metric],
) -> TrialOutput:
    """Return a `TrialOutput` with the test metrics and the verdict.

    The caller adds the guarantees, the explanation and the other metrics with `extend_output`.
    """
    goal, threshold = method.fairness, model.predictor.rule.threshold
    is_balanced = threshold != DEFAULT_THRESHOLD
    measurement = holdout.measure_test_rows(model.predictor, releases)
    group_count = len(attributes[0].values)
    counts, noise = measurement.counts[:group_count], measurement.count_noise
    status, verdict = (
        None,
        describe_baseline_failure(
            counts, goal, is_balanced=is_balanced, is_noised=bool(method.privacy.epsilon)
        ),
    )
    if model.candidate:
        status, reason = evaluate_constraint(
            model.candidate, counts, goal, noise, is_balanced=is_balanced
        )
        verdict = f"{status}: {reason}"
    metrics = compute_custom_metrics(custom_metrics, *measurement.select_grouped(group_count))
    return TrialOutput(
        evaluation=evaluate_measurement(measurement, attributes, goal.measured_criterion),
        other_metrics=metrics | {"threshold": threshold},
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
