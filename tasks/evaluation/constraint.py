"""Judge whether a model meets its bound on the test rows, and beats the majority label."""

from typing import TYPE_CHECKING

import numpy as np

from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.fairness.intervals import compute_gap_interval
from fairveil.models.fairness.metrics import (
    compute_baseline_margin,
    compute_bound,
    compute_metrics,
    is_collapsed,
)
from fairveil.models.goals import FairnessGoal
from fairveil.tasks.output import ConstraintStatus

if TYPE_CHECKING:
    from fairveil.models.fairness.search import Candidate

_HINT = "More rows, a looser bound or, under privacy, a larger epsilon would help."


def has_collapsed(counts: np.ndarray, goal: FairnessGoal) -> bool:
    """Return whether nearly all rows get the same decision, though `goal` does not ask for that.

    A small `selection_rate` asks for a rare decision. With one, a model has collapsed only if one
    of the decisions never occurs.
    """
    return is_collapsed(counts) and not (goal.selection_rate and counts.sum(axis=(0, 1)).all())


def evaluate_constraint(
    candidate: "Candidate",
    counts: np.ndarray,
    goal: FairnessGoal,
    noise_multiplier: float = 0,
    *,
    is_balanced: bool = False,
) -> tuple[ConstraintStatus, str]:
    """Return the status of the bound on the test rows' `counts`, and the reason for it."""
    criterion = goal.measured_criterion
    metrics = compute_metrics(counts)
    bound = compute_bound(counts, goal)
    low, high = compute_gap_interval(counts, criterion, noise_multiplier)
    gap = metrics[GAP_NAMES[criterion]]
    measured = f"{GAP_NAMES[criterion]} is {gap:.3f} on the test rows"
    measured += f" (95% interval {low:.3f} to {high:.3f})"
    if criterion == "parity":
        measured += f", and selection_rate_ratio {metrics['selection_rate_ratio']:.2f}"
    held = "it held on validation rows, but"
    if has_collapsed(counts, goal):
        return (
            ConstraintStatus.MISSED,
            f"nearly everyone gets one decision, so the gap means nothing. {_HINT}",
        )
    if (
        candidate.gap <= candidate.bound
        and not candidate.exceeds_baseline
        and candidate.unadjusted_margin > 0
    ):
        name, trivial = "accuracy", compute_metrics(candidate.counts)["majority_accuracy"]
        name, trivial = ("balanced accuracy", 0.5) if is_balanced else (name, trivial)
        return ConstraintStatus.MISSED, (
            "no useful model meets it without reading the group. The best that does has a "
            f"validation {name} of {trivial + candidate.baseline_margin:.3f}, against "
            f"{trivial:.3f} for the majority label and "
            f"{trivial + candidate.unadjusted_margin:.3f} without the bound; "
            f"{measured}. Loosen the bound or, where that is lawful, set data.sensitive_as_input."
        )
    if (
        candidate.baseline_margin <= 0
        or compute_baseline_margin(counts, is_balanced=is_balanced) <= 0
    ):
        return (
            ConstraintStatus.MISSED,
            f"it does no better than the majority label; {measured}. {_HINT}",
        )
    if not candidate.gap <= candidate.bound:
        closest = f"the closest candidate has a gap of {candidate.gap:.3f} on validation rows"
        return ConstraintStatus.MISSED, f"{closest}; {measured}. {_HINT}"
    if low > bound:
        return ConstraintStatus.MISSED, f"{held} {measured}. More validation rows would help."
    if high <= bound:
        return ConstraintStatus.MET, f"{measured}."
    if (high - low) / 2 > bound:
        return ConstraintStatus.UNCLEAR, f"{held} the groups are too small to tell; {measured}."
    if gap > bound:
        return ConstraintStatus.UNCLEAR, f"{held} {measured}, past the bound within its error."
    return ConstraintStatus.MET, f"{measured}; the interval does not rule out a larger gap."


def describe_baseline_failure(
    counts: np.ndarray, goal: FairnessGoal, *, is_balanced: bool, is_noised: bool
) -> str:
    """Return a warning if the model does not beat the majority label, and else an empty string."""
    if has_collapsed(counts, goal):
        finding = (
            "The model has collapsed: nearly everyone gets one decision, so its gaps mean nothing."
        )
    elif compute_baseline_margin(counts, is_balanced=is_balanced) <= 0:
        finding = "The model is no better than always predicting the majority label."
    else:
        return ""
    privacy_hint = "a larger epsilon, fewer columns, declared bounds and categories, "
    return (
        f"{finding} Try more rows, {privacy_hint if is_noised else ''}a lower "
        "fairness_weight, or threshold: balanced."
    )
