"""Meet `max_gap` and `min_ratio` with one round of scoring.

Where owners score the candidates on their own rows, all candidates must be chosen in advance.
The moments give the Lagrange multipliers that equalize the groups' mean scores. The candidates are
multiples of those. With several multipliers, further candidates scatter around that line.
"""

import numpy as np

from fairveil.models.fairness.adjustment import ScoreAdjustment, solve_multipliers
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.fairness.search import (
    Candidate,
    choose_candidate,
    compute_target_gap,
    create_candidate,
)
from fairveil.models.goals import FairnessGoal
from fairveil.models.privacy.row_sums import RowSums

LINE_CANDIDATE_COUNT, SCATTERED_CANDIDATE_COUNT = 56, 104
MAX_MULTIPLE, SCATTER = 2.2, 0.35


def search_in_one_round(
    adjustment: ScoreAdjustment,
    scorer: HoldoutScorer,
    sums: RowSums,
    goal: FairnessGoal,
    rule: DecisionRule,
) -> Candidate:
    criterion = goal.measured_criterion
    comparisons = build_comparisons(criterion, scorer.group_count)
    directions, response = adjustment.compute_directions(comparisons)
    center = solve_multipliers(adjustment.estimate_mean_scores(comparisons), response, 0)
    multipliers = np.outer(np.linspace(0, MAX_MULTIPLE, LINE_CANDIDATE_COUNT), center)
    if len(center) > 2:
        rng, shape = np.random.default_rng(0), (SCATTERED_CANDIDATE_COUNT, *comparisons.shape[:2])
        offsets = rng.normal(0, SCATTER * np.abs(center).mean(), shape)
        offsets = (offsets - offsets.mean(axis=2, keepdims=True)).reshape(len(offsets), -1)
        scattered = rng.uniform(0.4, 1.6, (len(offsets), 1)) * (center + offsets)
        multipliers = np.vstack([multipliers, scattered])
    adjusted = [adjustment.apply_shift(-mu @ directions, rule.raw_threshold) for mu in multipliers]
    predictors, counts, noise = scorer.count_decisions(adjusted, rule, sums)
    candidates: list[Candidate] = []
    for predictor, matrices in zip(predictors, counts, strict=True):
        candidates.append(
            create_candidate(predictor, matrices, noise, goal, rule, candidates, scorer.group_count)
        )
    if candidates[0].gap <= compute_target_gap(candidates[0], criterion):
        return candidates[0]
    nearest = min(candidates, key=lambda c: np.nan_to_num(abs(c.gap - c.bound), nan=np.inf))
    return choose_candidate(candidates, compute_target_gap(nearest, criterion), None)
