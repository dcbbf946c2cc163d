"""Fit any scorer with a score adjustment along boosted trees' estimate of the group.

A flexible model knows its training rows better than new ones, so a bound cannot be measured on its
scores for them. Cross-fitting scores each row by models that were fitted to the other rows. All the
rows then both train the model and measure its bound.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fairveil.models.boosting.adjusted import (
    AdjustedPredictor,
    TreeTerms,
    compute_terms,
    shift_scores,
)
from fairveil.models.boosting.training import fit_group_trees
from fairveil.models.boosting.trees import TreeEnsemble
from fairveil.models.data import EncodedDataset, Predictions, Predictor, decide_by_scores
from fairveil.models.fairness.adjustment import HeldOutScores, ScoreAdjustment
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.shifts import (
    ShiftedPredictor,
    apply_shifts,
    compute_scores,
    select_knots,
)
from fairveil.models.fitting import FitContext, FitResult

SCORE_FOLD_COUNT, GROUP_FOLD_COUNT = 3, 2
MAX_CROSS_FIT_VALIDATION_COUNT = 50_000  # more validation rows measure a bound well enough alone
MAX_MOMENT_ROW_COUNT = 50_000


def fit_adjustable[Scorer: Predictor](
    fit_scorer: Callable[[EncodedDataset], Scorer],
    average: Callable[[Sequence[Scorer]], Predictor],
    train: EncodedDataset,
    context: FitContext,
) -> FitResult:
    """Return a model from `fit_scorer`, with its adjustment. This reads the rows without noise.

    After cross-fitting, the model is the `average` of the folds' models. One that was fitted again
    to all the rows would have rates of its own, which the folds do not measure.
    """
    base: Predictor
    rows = context.validation
    if context.has_random_split and len(rows) <= MAX_CROSS_FIT_VALIDATION_COUNT:
        rows = rows.concatenate(train)
        folds = list(_split_folds(rows, SCORE_FOLD_COUNT))
        scorers = [fit_scorer(others) for others, _ in folds]
        scores = np.concatenate(
            [
                compute_scores(scorer, fold.features, fold.sensitive_features)
                for scorer, (_, fold) in zip(scorers, folds, strict=True)
            ]
        )
        base, group_folds = average(scorers), list(_split_folds(rows, GROUP_FOLD_COUNT))
    else:
        base, group_folds = fit_scorer(train), [(train, rows)]
        scores = compute_scores(base, rows.features, rows.sensitive_features)
    models = [fit_group_trees(others, context.schema, context.seed) for others, _ in group_folds]
    probabilities = [
        model.compute_probabilities(fold.features)
        for model, (_, fold) in zip(models, group_folds, strict=True)
    ]
    terms, group_model = (
        compute_terms(scores, np.vstack(probabilities)),
        TreeEnsemble.average(models),
    )

    def apply_shift(shift: np.ndarray, rule: DecisionRule) -> Predictor:
        if shift.ndim > 1:
            return ShiftedPredictor.from_rule(base, TreeTerms(group_model), shift, rule)
        return AdjustedPredictor(base, group_model, shift, rule.raw_threshold)

    def predict_held_out(shift: np.ndarray, rule: DecisionRule) -> Predictions:
        if shift.ndim > 1:
            shifted = apply_shifts(scores, terms @ shift.T, select_knots(rule))
        else:
            shifted = shift_scores(scores, terms @ shift, rule.raw_threshold)
        return rule.convert(decide_by_scores(shifted))

    sample = slice(MAX_MOMENT_ROW_COUNT)
    adjustment = ScoreAdjustment.from_terms(terms[sample], rows[sample], apply_shift)
    held_out = HeldOutScores(rows, scores, predict_held_out)
    return FitResult(base, replace(adjustment, held_out=held_out))


def _split_folds(
    rows: EncodedDataset, fold_count: int
) -> Iterator[tuple[EncodedDataset, EncodedDataset]]:
    """Yield the other rows and the rows of each fold.

    Folds are contiguous, since the rows are shuffled with each person's next to each other.
    """
    fold_ids = np.arange(len(rows)) * fold_count // len(rows)
    for index in range(fold_count):
        yield rows[fold_ids != index], rows[fold_ids == index]
