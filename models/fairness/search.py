"""Find the most accurate candidate that meets `max_gap` and `min_ratio` on the validation rows.

The candidates are score adjustments of one fit, so the search trains nothing. It is Newton's method
on the Lagrange multipliers: each measured candidate corrects the estimate of where the bound is
met.
"""

from dataclasses import dataclass

import numpy as np

from fairveil.models.data import Predictions, Predictor
from fairveil.models.fairness.adjustment import ScoreAdjustment, solve_multipliers
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.decision_rule import (
    DEFAULT_THRESHOLD,
    DecisionRule,
)
from fairveil.models.fairness.metrics import (
    compute_baseline_margin,
    compute_bound,
    compute_compared_rates,
    compute_gap,
    estimate_gap_error,
    is_collapsed,
)
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.goals import Criterion, FairnessGoal
from fairveil.models.privacy.row_sums import RowSums

CANDIDATE_COUNT, PRIVATE_CANDIDATE_COUNT = 16, 7
# A candidate is useful only if it keeps this fraction of the unadjusted model's margin over the
# majority label.
MIN_MARGIN_FRACTION = 1 / 3
_RATE_ERROR_WEIGHT = 5  # the cost of missing `selection_rate`, relative to a loss of accuracy


@dataclass(frozen=True)
class Candidate:
    """A score adjustment of the fitted model, and its results on the validation rows."""

    predictor: Predictor  # before the decision rule
    counts: np.ndarray  # the predictor's confusion matrices on the validation rows
    noise_multiplier: float
    gap: float
    bound: float
    baseline_margin: float  # see `compute_baseline_margin`
    unadjusted_margin: float

    @property
    def exceeds_baseline(self) -> bool:
        return self.baseline_margin > max(0, MIN_MARGIN_FRACTION * self.unadjusted_margin)

    @property
    def is_acceptable(self) -> bool:
        return self.gap <= self.bound and self.exceeds_baseline

    @property
    def positive_rate(self) -> float:
        return float(self.counts[..., 1].sum() / max(self.counts.sum(), 1))


@dataclass(frozen=True)
class _FixedDecisions:
    """A `Predictor` whose decisions on the validation rows are already known."""

    decisions: np.ndarray

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        return Predictions(self.decisions)


def search_candidates(
    adjustment: ScoreAdjustment,
    scorer: HoldoutScorer,
    sums: RowSums,
    goal: FairnessGoal,
    rule: DecisionRule,
    density: float = 1,
) -> Candidate:
    """Score candidates one at a time, and return the best one that meets the bound of `goal`.

    If none meets the bound, return the closest one that has not collapsed. If `goal` has a
    `selection_rate`, `density` is the density of the raw scores at the threshold.
    """
    criterion = goal.measured_criterion
    threshold = rule.raw_threshold
    noise = sums.noise_multiplier
    directions, response = adjustment.compute_directions(
        build_comparisons(criterion, scorer.group_count)
    )
    # The gain is how far a unit shift moves a rate. It is larger for a rare label, whose scores are
    # dense near the threshold.
    initial_gain = density if goal.selection_rate else 0.25 / max(threshold * (1 - threshold), 1e-3)
    mu, gain, offset = np.zeros(len(directions)), initial_gain, 0.0
    candidates: list[Candidate] = []
    predicted, measured = [], []
    for _ in range(PRIVATE_CANDIDATE_COUNT if noise else CANDIDATE_COUNT):
        shift = -mu @ directions
        shift[-1] += offset
        predictor = adjustment.apply_shift(shift, threshold)
        scored = _FixedDecisions(adjustment.decide(shift, threshold)) if adjustment.decide else None
        (counts,) = scorer.count_decisions([scored or predictor], rule, sums).counts
        rates, _ = compute_compared_rates(counts, criterion)
        candidates.append(create_candidate(predictor, counts, noise, goal, rule, candidates))
        target = compute_target_gap(candidates[-1], criterion)
        if len(candidates) == 1 and not candidates[0].gap > target:
            break
        if goal.selection_rate:
            offset += 0.7 * (goal.selection_rate - candidates[-1].positive_rate) / density
        # The rates are modeled as unadjusted − gain·response·μ, and late candidates count most.
        predicted.append(_center_rates((response @ mu).reshape(rates.shape)))
        measured.append(_center_rates(rates))
        reduction = np.nansum((measured[0] - measured[-1]) * predicted[-1])
        damping = 1e-4 / initial_gain**2
        gain = (reduction + damping * gain) / (np.sum(predicted[-1] ** 2) + damping)
        gain = float(np.clip(gain, 0.2 * initial_gain, 10 * initial_gain))
        weights = np.arange(1, len(predicted) + 1) ** 3
        unadjusted = np.average(np.array(measured) + gain * np.array(predicted), 0, weights)
        mu = solve_multipliers(unadjusted, response, target) / gain
    return choose_candidate(candidates, target, goal.selection_rate)


def create_candidate(
    predictor: Predictor,
    counts: np.ndarray,
    noise_multiplier: float,
    goal: FairnessGoal,
    rule: DecisionRule,
    earlier: list[Candidate],
    group_count: int | None = None,
) -> Candidate:
    """Build the `Candidate` for `predictor` from its validation `counts`.

    `earlier` has the previous candidates, of which the first is the unadjusted model. If it is
    empty, `predictor` is that model. Matrices from index `group_count` on count the people without
    a group, who are in no gap.
    """
    margin = float(compute_baseline_margin(counts, is_balanced=rule.threshold != DEFAULT_THRESHOLD))
    counts = counts[:group_count]
    gap = max(map(compute_gap, compute_compared_rates(counts, goal.measured_criterion)[0]))
    bound, unadjusted_margin = (
        compute_bound(counts, goal),
        earlier[0].baseline_margin if earlier else margin,
    )
    return Candidate(predictor, counts, noise_multiplier, gap, bound, margin, unadjusted_margin)


def compute_target_gap(candidate: Candidate, criterion: Criterion) -> float:
    """Return the gap that the search aims for, which is slightly below the candidate's bound.

    A model exactly at the bound would miss it on new rows half the time. So the target is lower by
    a quarter of the gap's standard error, and at most by an eighth of the bound.
    """
    error = estimate_gap_error(candidate.counts, criterion, candidate.noise_multiplier)
    return candidate.bound - min(candidate.bound / 8, error / 4)


def choose_candidate(
    candidates: list[Candidate], target: float, selection_rate: float | None
) -> Candidate:
    def compute_rate_penalty(candidate: Candidate) -> float:
        return (
            _RATE_ERROR_WEIGHT * abs(candidate.positive_rate - selection_rate)
            if selection_rate
            else 0
        )

    usable = [
        c
        for c in candidates
        if (selection_rate or not is_collapsed(c.counts)) and not np.isnan(c.gap)
    ] or candidates[:1]
    if not (feasible := [c for c in usable if c.gap <= c.bound]):
        return min(usable, key=lambda c: c.gap - c.bound + compute_rate_penalty(c))
    return max(
        feasible, key=lambda c: c.baseline_margin - abs(c.gap - target) - compute_rate_penalty(c)
    )


def _center_rates(rates: np.ndarray) -> np.ndarray:
    counts = np.sum(~np.isnan(rates), axis=1, keepdims=True)
    return rates - np.nansum(rates, axis=1, keepdims=True) / counts.clip(1)
