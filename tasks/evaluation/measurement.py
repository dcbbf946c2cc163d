"""A model's counts on labeled rows, with the rows and the predictions behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.models.fairness.metrics.base import Ranking, TaskMetrics
from fairveil.models.fairness.metrics.lookup import get_task_metrics


@dataclass(frozen=True)
class Measurement:
    """A model's counts by group, with the rows and predictions that they count.

    If only the counts are known, as under ε, `rows` and `predictions` are synthetic. For several
    classes or an amount they are then empty.
    """

    counts: np.ndarray
    predictions: Predictions
    rows: EncodedDataset
    count_noise: float = 0  # the noise multiplier of `counts`
    score_noise: float = 0  # the standard deviation of the noise in the scores' histogram
    is_synthetic: bool = False
    has_pooled_scores: bool = False  # whether the scores are known only for all groups together
    pooled_rankings: Sequence[Ranking] = ()  # they stand in for the scores of empty `rows`
    edges: tuple[float, ...] = ()  # between the bins in which an amount's scores are counted

    @property
    def metrics(self) -> TaskMetrics:
        return get_task_metrics(self.rows.target)

    def list_rankings(self) -> Sequence[Ranking]:
        if self.predictions.scores is None or not len(self.rows):
            return self.pooled_rankings
        return self.metrics.list_rankings(self.predictions.scores, self.rows.labels)

    def sample_counts(self) -> np.ndarray:
        """Draw plausible values of the true counts, on a new first axis."""
        if self.is_synthetic or not len(self.rows):
            return self.metrics.sample_counts(self.counts, self.count_noise)
        return self.metrics.sample_row_counts(self.counts, self.predictions, self.rows)

    def get_weighted_counts(self) -> WeightedCounts:
        squares = self.counts
        if self.rows.weights is not None:
            rows = replace(self.rows, weights=self.rows.weights**2)
            squares = self.metrics.count_predictions(self.predictions, rows)
        return WeightedCounts(self.counts, squares, self.count_noise)

    def select_grouped(self, group_count: int) -> tuple[Predictions, EncodedDataset]:
        """Return the predictions and the rows, without the people who have no group."""
        is_kept, predictions = self.rows.sensitive_features < group_count, self.predictions
        if self.has_pooled_scores:
            predictions = Predictions(predictions.decisions)
        elif is_kept.all():
            return predictions, self.rows
        return predictions.select(is_kept), self.rows[is_kept]


def measure_exactly(
    predictions: Predictions, rows: EncodedDataset, attributes: Sequence[Attribute]
) -> Measurement:
    """Count `predictions` on `rows` that may be read, so that each attribute's gap is exact."""
    metrics, memberships = get_task_metrics(rows.target), [a.membership for a in attributes]
    predictions, edges = metrics.refine_edges(predictions, rows, memberships)
    return Measurement(metrics.count_predictions(predictions, rows), predictions, rows, edges=edges)
