"""Count models' decisions on the validation rows, wherever those rows are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.privacy.row_sums import RowSums


class ScoredPredictors(NamedTuple):
    predictors: Sequence[Predictor]  # the models in the form in which they were scored
    # Each predictor's counts by group. An extra last group counts the people who have no group.
    counts: np.ndarray
    noise_multiplier: float


class HoldoutScorer(Protocol):
    """A counter of decisions on plaintext validation rows, or on rows that owners hold out."""

    @property
    def group_count(self) -> int:
        """The number of groups. The people who have no group are not counted as one."""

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
            The released counts, which are confusion matrices for two labels.

        Raises:
            ScoresPendingError: If the rows' owners have not answered yet.
        """


@dataclass(frozen=True)
class PlaintextScorer:
    """The `HoldoutScorer` of validation rows that are in plaintext in this process.

    `embed` maps the rows to a predictor's inputs. It is first called after the fit.
    """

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
        metrics = get_task_metrics(rows.target)
        counts = [metrics.release_counts(rule.convert(raw), rows, sums) for raw in outputs]
        return ScoredPredictors(predictors, np.array(counts), sums.noise_multiplier)

    @cached_property
    def _rows(self) -> EncodedDataset:
        return self.embed(self.validation)
