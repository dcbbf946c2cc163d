"""`max_gap` and `min_ratio` where owners score the candidates, so all must be named in advance.

The moments give the Lagrange multipliers that equalize the groups' mean scores. The candidates are
multiples of those. With several multipliers, further candidates scatter around that line.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fairveil.models.config import MethodTags
from fairveil.models.data import Predictor
from fairveil.models.fairness.adjustment import ScoreAdjustment, solve_multipliers
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.search import (
    Candidate,
    choose_candidate,
    compute_target_gap,
    create_candidate,
)
from fairveil.models.privacy.mechanisms import GaussianMechanism

LINE_CANDIDATE_COUNT, SCATTERED_CANDIDATE_COUNT = 56, 104
MAX_MULTIPLE, SCATTER = 2.2, 0.35


class ScoredPredictors(NamedTuple):
    predictors: Sequence[Predictor]  # as the owners received them
    counts: np.ndarray  # [predictor, group, label, decision]; the last group is of those with none
    noise_multiplier: float


class BatchScorer(Protocol):
    group_count: int

    def score_validation_rows(
        self,
        predictors: Sequence[Predictor],
        rule: DecisionRule,
        mechanism: GaussianMechanism | None,
    ) -> ScoredPredictors:
        """A fit may call this once. It makes one release through `mechanism`."""


def search_in_one_round(
    adjustment: ScoreAdjustment,
    scorer: BatchScorer,
    mechanism: GaussianMechanism | None,
    tags: MethodTags,
    rule: DecisionRule,
) -> Candidate:
    criterion = tags.criterion or "parity"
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
    predictors, counts, noise = scorer.score_validation_rows(adjusted, rule, mechanism)
    candidates: list[Candidate] = []
    for predictor, matrices in zip(predictors, counts, strict=True):
        candidates.append(
            create_candidate(predictor, matrices, noise, tags, rule, candidates, scorer.group_count)
        )
    if candidates[0].gap <= compute_target_gap(candidates[0], criterion):
        return candidates[0]
    nearest = min(candidates, key=lambda c: np.nan_to_num(abs(c.gap - c.bound), nan=np.inf))
    return choose_candidate(candidates, compute_target_gap(nearest, criterion), None)
