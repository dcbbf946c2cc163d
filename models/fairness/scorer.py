"""Count models' decisions on the validation rows, wherever those rows are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.metrics import COUNT_ENCODING, compute_confusion_matrices
from fairveil.models.privacy.row_sums import RowSums


class ScoredPredictors(NamedTuple):
    predictors: Sequence[Predictor]  # as they were scored
    counts: np.ndarray  # [predictor, group, label, decision]; a further group is of those with none
    noise_multiplier: float


class HoldoutScorer(Protocol):
    """Counts decisions on plaintext rows, or on rows that their owners hold out."""

    @property
    def group_count(self) -> int:
        """The number of groups, without that of the people who have none."""

    @property
    def is_interactive(self) -> bool:
        """Whether a fit may call `count_decisions` more than once."""

    def count_decisions(
        self, predictors: Sequence[Predictor], rule: DecisionRule, sums: RowSums
    ) -> ScoredPredictors:
        """Count the decisions of each of `predictors` by group and label.

        Args:
            predictors: The models to score.
            rule: Turns each model's raw scores into decisions.
            sums: Releases the counts: once for each predictor if the scorer is interactive, and
                otherwise once for all.

        Returns:
            The released confusion matrices.

        Raises:
            ScoresPendingError: If the rows' owners have not answered yet.
        """


@dataclass(frozen=True)
class PlaintextScorer:
    """A `HoldoutScorer`. `embed` maps the rows to a predictor's inputs, after the fit."""

    validation: EncodedDataset
    embed: Callable[[EncodedDataset], EncodedDataset] = lambda rows: rows

    is_interactive = True

    @property
    def group_count(self) -> int:
        return self.validation.group_count

    def count_decisions(
        self, predictors: Sequence[Predictor], rule: DecisionRule, sums: RowSums
    ) -> ScoredPredictors:
        rows = self._rows
        outputs = (model.predict(rows.features, rows.sensitive_features) for model in predictors)
        counts = [
            release_confusion_matrices(rule.convert(raw).decisions, rows, sums) for raw in outputs
        ]
        return ScoredPredictors(predictors, np.array(counts), sums.noise_multiplier)

    @cached_property
    def _rows(self) -> EncodedDataset:
        return self.embed(self.validation)


def release_confusion_matrices(
    decisions: np.ndarray, rows: EncodedDataset, sums: RowSums
) -> np.ndarray:
    """Release the counts [group, label, decision]. A row adds one row of `COUNT_ENCODING`."""
    counts = compute_confusion_matrices(decisions, rows)
    if not (sums.noise_multiplier and rows.public_row_count):
        return counts  # decoding would leave rounding errors in exact counts
    noised = sums.release(counts @ COUNT_ENCODING, sensitivity=1)
    return (noised @ np.linalg.inv(COUNT_ENCODING)).clip(0)
