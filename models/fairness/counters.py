"""Count the decisions of an adjusted model, on all the rows that may judge it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.adjustment import HeldOutScores
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.privacy.row_sums import RowSums


class DecisionCounts(NamedTuple):
    """A model's counts by group, as its `TaskMetrics` defines them."""

    held_out: np.ndarray  # of rows that the model was not fitted to
    total: np.ndarray  # of those and of any training rows that count too
    noise_multiplier: float = 0


class DecisionCounter(Protocol):
    def count_decisions(
        self, predictor: Predictor, shift: np.ndarray, rule: DecisionRule
    ) -> DecisionCounts:
        """Count the decisions of `predictor`, which is the fitted model adjusted by `shift`."""


@dataclass(frozen=True)
class ValidationCounter:
    """A `DecisionCounter` of the validation rows, and of any `train` rows, which may be none."""

    scorer: HoldoutScorer
    sums: RowSums
    train: EncodedDataset

    def count_decisions(
        self, predictor: Predictor, shift: np.ndarray, rule: DecisionRule
    ) -> DecisionCounts:
        _, (counts,), noise = self.scorer.count_decisions([predictor], rule, self.sums)
        if not len(self.train):
            return DecisionCounts(counts, counts, noise)
        predictions = rule.convert(predictor.predict(self.train.features))
        added = get_task_metrics(self.train.target).count_predictions(predictions, self.train)
        return DecisionCounts(counts, counts + added)


@dataclass(frozen=True)
class CrossFitCounter:
    """A `DecisionCounter` of rows whose held-out scores are known."""

    held_out: HeldOutScores

    def count_decisions(
        self, predictor: Predictor, shift: np.ndarray, rule: DecisionRule
    ) -> DecisionCounts:
        predictions, rows = self.held_out.predict(shift, rule), self.held_out.rows
        counts = get_task_metrics(rows.target).count_predictions(predictions, rows)
        return DecisionCounts(counts, counts)
