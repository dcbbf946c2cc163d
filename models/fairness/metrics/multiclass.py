"""The metrics of several classes.

The counts are [group, 3, class]: the correct predictions of each class, the wrong ones by their
predicted class, and the wrong ones by their true class. They give every rate that a confusion
matrix gives, and their privacy noise does not grow with the number of classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.metrics.base import MetricNames, Ranking, TaskMetrics, is_rare_outcome
from fairveil.models.fairness.metrics.binary import compute_confusion_matrices
from fairveil.models.goals import Criterion
from fairveil.models.privacy.row_sums import RowSums
from fairveil.models.target import MulticlassTarget

CORRECT, WRONG_BY_DECISION, WRONG_BY_LABEL = range(3)
# The factors on those three rows in a release. A correct prediction adds to the first, and a wrong
# one to the other two, so each person adds a vector of norm 1.
RELEASE_WEIGHTS = np.sqrt([[1.0], [0.6], [0.4]])
_MAIN_METRICS = "accuracy", "balanced_accuracy", "dp_gap", "tpr_gap"


@dataclass(frozen=True)
class MulticlassMetrics(TaskMetrics):
    """Accuracy, and the gaps in each class's rate (`dp_gap`) and in its recall (`tpr_gap`)."""

    target: MulticlassTarget

    names = MetricNames(
        main="accuracy",
        validation=_MAIN_METRICS,
        gaps=("dp_gap", "tpr_gap"),
        intervals=("accuracy", "balanced_accuracy"),
        group_intervals=("accuracy", "balanced_accuracy", "rate", "recall"),
        paired=_MAIN_METRICS,
    )
    baseline_name = "the majority class"

    def count_predictions(self, predictions: Predictions, rows: EncodedDataset) -> np.ndarray:
        matrices = compute_confusion_matrices(predictions.decisions, rows)
        correct = matrices.diagonal(axis1=1, axis2=2)
        wrong = matrices * (1 - np.eye(self.target.class_count))
        return np.stack([correct, wrong.sum(axis=1), wrong.sum(axis=2)], axis=1)

    def count_rows(self, counts: np.ndarray) -> np.ndarray:
        return _count_decisions(counts).sum(axis=-1)

    def count_events(self, counts: np.ndarray, criterion: Criterion) -> np.ndarray:
        with_event, without = counts[..., CORRECT, :], counts[..., WRONG_BY_LABEL, :]
        if criterion == "parity":
            with_event = _count_decisions(counts)
            without = with_event.sum(axis=-1, keepdims=True) - with_event
        return np.stack([without, with_event], axis=-1).swapaxes(-2, -3)

    def build_comparisons(self, criterion: Criterion, group_count: int) -> np.ndarray:
        comparisons = build_comparisons(criterion, group_count, self.target.class_count)
        return np.broadcast_to(comparisons, (self.target.class_count, *comparisons.shape[1:]))

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_group_rates(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        sizes, correct = self.count_rows(counts), counts[..., CORRECT, :]
        labels = _count_labels(counts)
        by_class = {"rate": _count_decisions(counts) / sizes[..., None], "recall": correct / labels}
        return {
            "rows": sizes,
            "accuracy": correct.sum(axis=-1) / sizes,
            "balanced_accuracy": np.nansum(by_class["recall"], -1) / (labels > 0).sum(axis=-1),
            "majority_accuracy": labels.max(axis=-1) / labels.sum(axis=-1),
            **{
                f"{name}[{class_name}]": values[..., index]
                for name, values in by_class.items()
                for index, class_name in enumerate(self.target.class_names)
            },
        }

    def compute_metric_arrays(
        self, counts: np.ndarray, group_count: int | None = None
    ) -> dict[str, np.ndarray]:
        overall, grouped = self.compute_group_rates(counts.sum(-3)), counts[..., :group_count, :, :]
        return {
            "accuracy": overall["accuracy"],
            "dp_gap": self._compute_gap(grouped, "parity"),
            "tpr_gap": self._compute_gap(grouped, "opportunity"),
            "balanced_accuracy": overall["balanced_accuracy"],
            "majority_accuracy": overall["majority_accuracy"],
        }

    def compute_baseline_margin(self, counts: np.ndarray, *, is_balanced: bool) -> np.ndarray:
        rates = self.compute_group_rates(counts.sum(axis=-3))
        if is_balanced:
            return rates["balanced_accuracy"] - 1 / self.target.class_count
        return rates["accuracy"] - rates["majority_accuracy"]

    def is_collapsed(self, counts: np.ndarray) -> bool:
        total = counts.sum(axis=0)
        decisions, labels = _count_decisions(total), _count_labels(total)
        other_decisions, other_labels = (part.sum() - part.max() for part in (decisions, labels))
        return is_rare_outcome(other_decisions, other_labels, decisions.sum())

    def compute_noise_variances(
        self, counts: np.ndarray, criterion: Criterion, noise_multiplier: float | np.ndarray
    ) -> np.ndarray:
        rates, sizes = self.compute_compared_rates(counts, criterion)
        rates, variances = np.nan_to_num(rates), RELEASE_WEIGHTS[:, 0] ** -2
        with_event, without = variances[CORRECT], variances[WRONG_BY_LABEL]
        if criterion == "parity":
            with_event += variances[WRONG_BY_DECISION]
            without = (self.target.class_count - 1) * with_event
        factors = with_event * (1 - rates) ** 2 + without * rates**2
        return factors * (noise_multiplier / sizes.clip(1)) ** 2

    def compute_noise_stds(self, counts: np.ndarray, noise_multiplier: float) -> dict[str, float]:
        accuracy = self.compute_metrics(counts)["accuracy"]
        factor = np.hypot(1 - accuracy, accuracy / RELEASE_WEIGHTS[WRONG_BY_DECISION, 0])
        spread = np.sqrt(len(counts) * self.target.class_count) * noise_multiplier
        std = float(factor * spread / max(1, self.count_rows(counts).sum()))
        return {"accuracy": std} | self._compute_gap_noise_stds(counts, noise_multiplier)

    def sample_counts(
        self, counts: np.ndarray, noise_multiplier: float, sample_count: int = 1_000
    ) -> np.ndarray:
        """Draw from a Dirichlet posterior with a prior of two rows, and add the privacy noise."""
        rng, shape = np.random.default_rng(0), (sample_count, *counts.shape)
        noise = rng.normal(0, noise_multiplier, shape) / RELEASE_WEIGHTS
        return (rng.gamma(counts + 1 / self.target.class_count, size=shape) + noise).clip(1e-6)

    def compute_effective_counts(
        self, weights: np.ndarray, squared_weights: np.ndarray, criterion: Criterion
    ) -> np.ndarray:
        totals, squares = (
            self.count_events(part, criterion).sum(axis=-1) for part in (weights, squared_weights)
        )
        return weights * (totals / squares.clip(1e-300)).T[:, None]

    def compute_shift_gains(
        self, counts: np.ndarray, criterion: Criterion, edges: Sequence[float]
    ) -> np.ndarray:
        """Assume that a class's score takes rows from each other class by that class's size."""
        sizes = _count_labels(counts.sum(axis=0)) + _count_decisions(counts.sum(axis=0)) + 1
        fractions = sizes / sizes.sum()
        gains = 2 * (np.diag(fractions) - np.outer(fractions, fractions))
        scales = np.sqrt(gains.diagonal())
        return gains if criterion == "parity" else gains / np.outer(scales, scales)

    def list_shift_ids(self, comparison_count: int) -> np.ndarray:
        return np.arange(comparison_count)

    def list_rankings(self, scores: np.ndarray, labels: np.ndarray) -> list[Ranking]:
        return [Ranking(column, labels == index) for index, column in enumerate(scores.T)]

    def _release_counts(
        self, predictions: Predictions, rows: EncodedDataset, sums: RowSums
    ) -> np.ndarray:
        encoded = RELEASE_WEIGHTS * self.count_predictions(predictions, rows)
        return (sums.release(encoded, sensitivity=1) / RELEASE_WEIGHTS).clip(0)


def _count_decisions(counts: np.ndarray) -> np.ndarray:
    return counts[..., CORRECT, :] + counts[..., WRONG_BY_DECISION, :]


def _count_labels(counts: np.ndarray) -> np.ndarray:
    return counts[..., CORRECT, :] + counts[..., WRONG_BY_LABEL, :]
