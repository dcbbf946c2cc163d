"""Judge whether a model meets its bound on the test rows, and beats a constant prediction."""

from typing import TYPE_CHECKING

import numpy as np

from fairveil.models.fairness.checks import WeightedCounts, check_bound
from fairveil.models.fairness.intervals import DEFAULT_ALPHA
from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.goals import FairnessGoal
from fairveil.tasks.output import ConstraintStatus

if TYPE_CHECKING:
    from fairveil.models.fairness.candidates import Candidate

_HINT = "More rows, a looser bound or, under privacy, a larger epsilon would help."


def evaluate_constraint(
    candidate: "Candidate",
    test_counts: WeightedCounts,
    goal: FairnessGoal,
    *,
    is_balanced: bool = False,
) -> tuple[ConstraintStatus, str]:
    """Return the status of the bounds, given `test_counts`, and the reason for it."""
    bounds, counts = candidate.system.bounds, test_counts.weights[: candidate.system.group_count]
    checks = [check_bound(bound, test_counts, DEFAULT_ALPHA / len(bounds)) for bound in bounds]
    figures = (f"{c.bound.metric} is {c.value:.3f} ({c.low:.3f} to {c.high:.3f})" for c in checks)
    measured = f"on the test rows {' and '.join(figures)}"
    if reason := _describe_useless_model(candidate, counts, goal, measured, is_balanced):
        return ConstraintStatus.MISSED, reason
    is_violated = any(check.is_violated for check in checks)
    if not candidate.meets_bounds:
        is_missed = is_violated or candidate.measured_factor > 1
        status = ConstraintStatus.MISSED if is_missed else ConstraintStatus.UNCLEAR
        return status, f"{candidate.describe_shortfall()}; {measured}. {_HINT}"
    if is_violated:
        return ConstraintStatus.MISSED, (
            f"the test rows contradict it: {measured}. They may differ from the other rows, or "
            "this fit was unlucky. A higher method.confidence leaves a wider margin."
        )
    promise = f"it holds on new rows with {100 * goal.confidence:g}% confidence"
    if all(check.bound.is_met_by(check.value) for check in checks):
        return ConstraintStatus.MET, f"{promise}, and {measured}."
    return ConstraintStatus.UNCLEAR, (
        f"it was fitted so that {promise}, but {measured}, which is past it within the error."
    )


def _describe_useless_model(
    candidate: "Candidate", counts: np.ndarray, goal: FairnessGoal, measured: str, is_balanced: bool
) -> str:
    """Return the reason why the model is not useful whatever its gaps are, or an empty string."""
    task_metrics = candidate.system.metrics
    if task_metrics.has_collapsed(counts, goal):
        output_name = task_metrics.output_name
        return f"nearly everyone gets one {output_name}, so the gap means nothing. {_HINT}"
    if (
        candidate.measured_factor <= 1
        and not candidate.exceeds_baseline
        and candidate.unadjusted_margin > 0
    ):
        name = "balanced_accuracy" if is_balanced else task_metrics.names.main
        score = task_metrics.compute_metrics(candidate.counts.held_out)[name]
        baseline_score = score - candidate.baseline_margin
        return (
            "no useful model meets it without reading the group. The best that does has a "
            f"validation {name.replace('_', ' ')} of {score:.3f}, against "
            f"{abs(baseline_score):.3f} for {task_metrics.baseline_name} and "
            f"{baseline_score + candidate.unadjusted_margin:.3f} without the bound; "
            f"{measured}. Loosen the bound or, where that is lawful, set data.sensitive_as_input."
        )
    test_margin = float(task_metrics.compute_baseline_margin(counts, is_balanced=is_balanced))
    if min(candidate.baseline_margin, test_margin) <= 0:
        return f"it does no better than {task_metrics.baseline_name}; {measured}. {_HINT}"
    return ""


def describe_baseline_failure(
    task_metrics: TaskMetrics,
    counts: np.ndarray,
    goal: FairnessGoal,
    *,
    is_balanced: bool,
    is_noised: bool,
) -> str:
    """Return a warning if the model does not beat a constant one, and else an empty string."""
    if task_metrics.has_collapsed(counts, goal):
        finding = (
            f"The model has collapsed: nearly everyone gets one {task_metrics.output_name}, so "
            "its gaps mean nothing."
        )
    elif task_metrics.compute_baseline_margin(counts, is_balanced=is_balanced) <= 0:
        finding = f"The model is no better than always predicting {task_metrics.baseline_name}."
    else:
        return ""
    privacy_hint = "a larger epsilon, fewer columns, declared bounds and categories, "
    hints = (privacy_hint if is_noised else "") + ("less fairness, " if goal.is_fair else "")
    return f"{finding} Try more rows, {hints}or {task_metrics.baseline_failure_hint}."
