"""Measure the user's own model, which a table holds as columns of scores and decisions."""

from dataclasses import dataclass

import numpy as np

from fairveil.models.data import Predictions, decide_by_scores
from fairveil.models.fairness.postprocessor import Postprocessor
from fairveil.models.target import BINARY_TARGET, AmountTarget, Target
from fairveil.tasks.evaluation.assessment import (
    assess_test_rows,
    extend_output,
    score_validation_rows,
)
from fairveil.tasks.evaluation.holdout import HoldoutReleases, PlaintextHoldout
from fairveil.tasks.methods import Method
from fairveil.tasks.output import TrainingProgress
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.trial import TrialOptions, TrialResult, open_budgets


@dataclass(frozen=True)
class ColumnPredictor:
    """A `Predictor` whose features are `Baseline.values`: the scores, and then the decision.

    A predicted amount is not clipped to the target's range, which would change the model's error.
    """

    target: Target = BINARY_TARGET

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        scores = features[:, :-1] if self.target.score_shape else features[:, 0]
        if isinstance(self.target, AmountTarget):
            return decide_by_scores(self.target.scale_amounts(scores))
        implied, given = decide_by_scores(scores).decisions, features[:, -1]
        decisions = np.where(np.isnan(given), implied, given).astype(implied.dtype)
        return Predictions(decisions, None if np.isnan(scores).any() else scores)


def evaluate_existing_model(
    method: Method, splits: DatasetSplits, options: TrialOptions
) -> TrialResult:
    """Apply the study's operating point to the user's model, and evaluate it as in a trial."""
    budgets = open_budgets(splits.metadata.create_policy(method.privacy), splits, options)
    releases = HoldoutReleases.reserve(budgets, method.config, (), splits, explain=False)
    holdout = PlaintextHoldout(splits.validation, test=splits.test)
    attributes = splits.metadata.attributes
    model = Postprocessor(
        method.config,
        splits.train,
        splits.validation,
        attributes=attributes,
        has_random_split=not splits.metadata.time_column,
        scorer=holdout,
        budgets=budgets,
        recorder=options.recorder,
    ).fit(ColumnPredictor(splits.schema.target))
    # The model's own decisions may use any threshold, so balanced accuracy judges them.
    validation = score_validation_rows(model, method, holdout, releases, splits, is_balanced=True)
    output = assess_test_rows(model, method, holdout, releases, splits, options.metrics)
    progress = TrainingProgress(ledger=budgets.get_ledger())
    return TrialResult(extend_output(output, validation), progress, {})
