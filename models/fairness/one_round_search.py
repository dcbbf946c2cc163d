"""Meet `max_gap` and `min_ratio` with one round of scoring.

Where owners score the candidates on their own rows, all candidates must be chosen in advance.
The moments give the Lagrange multipliers that equalize the groups' mean scores. The candidates are
multiples of those. With several multipliers, further candidates scatter around that line.
"""

import numpy as np

from fairveil.models.fairness.adjustment import ScoreAdjustment, solve_multipliers
from fairveil.models.fairness.candidates import Candidate, choose_candidate, create_candidate
from fairveil.models.fairness.confidence import BoundSystem, inflate_noise
from fairveil.models.fairness.counters import DecisionCounts
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.privacy.row_sums import RowSums

LINE_CANDIDATE_COUNT, SCATTERED_CANDIDATE_COUNT = 56, 104
MAX_MULTIPLE, SCATTER = 2.2, 0.35


def search_in_one_round(
    adjustment: ScoreAdjustment,
    scorer: HoldoutScorer,
    sums: RowSums,
    system: BoundSystem,
    rule: DecisionRule,
) -> Candidate:
    """Score all candidates in one call of `scorer`, and return the best one for `system`."""
    directions, response = adjustment.compute_directions(system.sets)
    scores = adjustment.estimate_mean_scores(system.sets)
    center = solve_multipliers(scores, response, np.zeros(len(scores)), system.family_ids)
    multipliers = np.outer(np.linspace(0, MAX_MULTIPLE, LINE_CANDIDATE_COUNT), center)
    if len(center) > 2:
        rng, shape = np.random.default_rng(0), (SCATTERED_CANDIDATE_COUNT, len(center))
        offsets = rng.normal(0, SCATTER * np.abs(center).mean(), shape)
        offsets -= [system.compute_family_means(row, np.ones(len(row))) for row in offsets]
        scattered = rng.uniform(0.4, 1.6, (len(offsets), 1)) * (center + offsets)
        multipliers = np.vstack([multipliers, scattered])
    adjusted = [adjustment.apply_shift(-mu @ directions, rule) for mu in multipliers]
    predictors, counts, noise = scorer.count_decisions(adjusted, rule, sums)
    candidates: list[Candidate] = []
    for predictor, matrices in zip(predictors, counts, strict=True):
        estimate = system.estimate_rates(matrices, inflate_noise(noise, len(predictors)))
        counted = DecisionCounts(matrices, matrices, noise)
        candidates.append(create_candidate(predictor, counted, estimate, system, rule, candidates))
    return candidates[0] if candidates[0].meets_bounds else choose_candidate(candidates, None)
