"""The metrics of two labels. The counts are confusion matrices [group, label, decision]."""

from collections.abc import Sequence

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.metrics.base import (
    MetricNames,
    Ranking,
    TaskMetrics,
    compute_ranges,
    is_rare_outcome,
)
from fairveil.models.goals import Criterion, FairnessGoal
from fairveil.models.privacy.row_sums import RowSums

# Under ε, a stratum's counts of negative and positive decisions are released as their sum and their
# difference. Each row of this matrix has a norm of 1, so the sensitivity is 1. Most of that norm is
# on the difference, which determines a rate.
COUNT_ENCODING = np.array([[0.5, -(0.75**0.5)], [0.5, 0.75**0.5]])
_ACCURACIES, _RATIO = ("accuracy", "balanced_accuracy"), "selection_rate_ratio"


class BinaryMetrics(TaskMetrics):
    """Accuracy, and the gaps in the rates of positive decisions."""

    names = MetricNames(
        main="accuracy",
        validation=(*_ACCURACIES, "dp_gap", "tpr_gap", "eo_gap", _RATIO),
        gaps=("dp_gap", "tpr_gap", "fpr_gap", "eo_gap", _RATIO),
        intervals=(*_ACCURACIES, "precision", "positive_rate", _RATIO),
        group_intervals=(*_ACCURACIES, "precision", "positive_rate", "tpr", "fpr"),
        paired=(*_ACCURACIES, "dp_gap", "tpr_gap", "eo_gap", "eo_gap_sum", _RATIO),
    )
    baseline_name = "the majority label"
    output_name = "decision"
    baseline_failure_hint = "threshold: balanced"

    def count_predictions(self, predictions: Predictions, rows: EncodedDataset) -> np.ndarray:
        return compute_confusion_matrices(predictions.decisions, rows)

    def count_rows(self, counts: np.ndarray) -> np.ndarray:
        return counts.sum(axis=(-2, -1))

    def count_events(self, counts: np.ndarray, criterion: Criterion) -> np.ndarray:
        labels = build_comparisons(criterion, 1)[:, 0]
        return np.moveaxis(np.tensordot(labels, counts, (1, -2)), 0, -3)

    def build_comparisons(self, criterion: Criterion, group_count: int) -> np.ndarray:
        return build_comparisons(criterion, group_count)

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_group_rates(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        sizes, selected = self.count_rows(counts), counts[..., 1].sum(axis=-1)
        fpr, tpr = np.moveaxis(counts[..., 1] / counts.sum(axis=-1), -1, 0)
        return {
            "rows": sizes,
            "accuracy": (counts[..., 0, 0] + counts[..., 1, 1]) / sizes,
            "balanced_accuracy": (tpr + 1 - fpr) / 2,
            "majority_accuracy": counts.sum(axis=-1).max(axis=-1) / sizes,
            "precision": counts[..., 1, 1] / selected,
            "positive_rate": selected / sizes,
            "tpr": tpr,
            "fpr": fpr,
        }

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_metric_arrays(
        self, counts: np.ndarray, group_count: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return the metrics, with `eo_gap_sum` and Acc/Fair as Eponeshnikov et al. define them."""
        rates = self.compute_group_rates(counts[..., :group_count, :, :])
        overall = self.compute_group_rates(counts.sum(axis=-3))
        dp_gap, tpr_gap, fpr_gap = (
            compute_ranges(rates[name]) for name in ("positive_rate", "tpr", "fpr")
        )
        return {
            "accuracy": overall["accuracy"],
            "dp_gap": dp_gap,
            "tpr_gap": tpr_gap,
            "fpr_gap": fpr_gap,
            "eo_gap": np.maximum(tpr_gap, fpr_gap),
            "eo_gap_sum": tpr_gap + fpr_gap,
            "acc_fair_dp": overall["accuracy"] / (1 + dp_gap),
            "acc_fair_eo": overall["accuracy"] / (1 + tpr_gap + fpr_gap),
            _RATIO: 1 - dp_gap / np.fmax.reduce(rates["positive_rate"], axis=-1),
            **{
                name: overall[name]
                for name in ("positive_rate", "balanced_accuracy", "majority_accuracy", "precision")
            },
        }

    def compute_baseline_margin(self, counts: np.ndarray, *, is_balanced: bool) -> np.ndarray:
        """Return the accuracy minus the majority label's, or the balanced accuracy minus 0.5."""
        rates = self.compute_group_rates(counts.sum(axis=-3))
        if is_balanced:
            return rates["balanced_accuracy"] - 0.5
        return rates["accuracy"] - rates["majority_accuracy"]

    def is_collapsed(self, counts: np.ndarray) -> bool:
        rarer_decision, rarer_label = (counts.sum(axis=(0, axis)).min() for axis in (1, 2))
        return is_rare_outcome(rarer_decision, rarer_label, counts.sum())

    def has_collapsed(self, counts: np.ndarray, goal: FairnessGoal) -> bool:
        """Apply `is_collapsed`, unless `goal` asks for a rare decision and that decision occurs."""
        is_requested = goal.selection_rate and counts.sum(axis=(0, 1)).all()
        return self.is_collapsed(counts) and not is_requested

    def compute_noise_variances(
        self, counts: np.ndarray, criterion: Criterion, noise_multiplier: float | np.ndarray
    ) -> np.ndarray:
        rates, sizes = self.compute_compared_rates(counts, criterion)
        stratum_counts = build_comparisons(criterion, len(counts)).sum(axis=2)
        sum_weight, difference_weight = COUNT_ENCODING[1]
        factors = difference_weight**-2 + ((2 * np.nan_to_num(rates) - 1) / sum_weight) ** 2
        return stratum_counts * factors * (noise_multiplier / 2 / sizes.clip(1)) ** 2

    def compute_noise_stds(self, counts: np.ndarray, noise_multiplier: float) -> dict[str, float]:
        accuracy = self.compute_metrics(counts)["accuracy"]
        sum_weight, difference_weight = COUNT_ENCODING[1]
        factor = np.sqrt(2 * len(counts)) * np.hypot(
            1 / difference_weight, (2 * accuracy - 1) / sum_weight
        )
        std = float(factor * noise_multiplier / 2 / max(1, counts.sum()))
        return {"accuracy": std} | self._compute_gap_noise_stds(counts, noise_multiplier)

    def sample_counts(
        self, counts: np.ndarray, noise_multiplier: float, sample_count: int = 1_000
    ) -> np.ndarray:
        """Draw from Jeffreys's posterior, and perturb each draw as the privacy noise does."""
        rng, shape = np.random.default_rng(0), (sample_count, *counts.shape)
        noise = rng.normal(0, noise_multiplier, shape) @ np.linalg.inv(COUNT_ENCODING)
        return (rng.gamma(counts + 0.5, size=shape) + noise).clip(1e-6)

    def compute_effective_counts(
        self, weights: np.ndarray, squared_weights: np.ndarray, criterion: Criterion
    ) -> np.ndarray:
        """Apply Kish's formula. A third label, of pending rows, is negative under parity."""
        axes = (1, 2) if criterion == "parity" else (2,)
        squares = squared_weights.sum(axes, keepdims=True).clip(1e-300)
        counts = weights * (weights.sum(axes, keepdims=True) / squares)
        if criterion == "parity":
            counts[:, 0] += counts[:, 2:].sum(axis=1)
        return counts[:, :2]

    def compute_shift_gains(
        self, counts: np.ndarray, criterion: Criterion, edges: Sequence[float]
    ) -> np.ndarray:
        return np.ones((2, 1))  # for odds too, whose two comparisons share the one score

    def list_shift_ids(self, comparison_count: int) -> np.ndarray:
        return np.zeros(comparison_count, int)

    def list_rankings(self, scores: np.ndarray, labels: np.ndarray) -> list[Ranking]:
        return [Ranking(scores, labels)]

    def _release_counts(
        self, predictions: Predictions, rows: EncodedDataset, sums: RowSums
    ) -> np.ndarray:
        """Release the matrices. Each person adds one row of `COUNT_ENCODING` to the sum."""
        encoded = self.count_predictions(predictions, rows) @ COUNT_ENCODING
        return (sums.release(encoded, sensitivity=1) @ np.linalg.inv(COUNT_ENCODING)).clip(0)


BINARY_METRICS = BinaryMetrics()


def compute_confusion_matrices(decisions: np.ndarray, rows: EncodedDataset) -> np.ndarray:
    """Return the weighted counts of `rows` as [group, class, decision], for two or more classes."""
    class_count = rows.target.class_count
    entry_ids = class_count * rows.stratum_ids + decisions
    counts = np.bincount(entry_ids, rows.weights, class_count * rows.stratum_count)
    return counts.reshape(rows.group_count, class_count, class_count)
