"""Create synthetic rows that have given counts, to compute metrics from counts alone."""

import numpy as np

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.decision_rule import SCORE_EDGES, fit_cumulative
from fairveil.models.fairness.metrics.base import Ranking
from fairveil.models.target import BINARY_TARGET
from fairveil.tasks.evaluation.measurement import Measurement


def synthesize_measurement(
    counts: np.ndarray, histogram: np.ndarray | None, count_noise: float, score_noise: float
) -> Measurement:
    return Measurement(
        counts, *synthesize_predictions(counts, histogram), count_noise, score_noise, True
    )


def synthesize_predictions(
    counts: np.ndarray, histogram: np.ndarray | None
) -> tuple[Predictions, EncodedDataset]:
    """Create predictions and featureless rows that match the noised `counts` and `histogram`."""
    decision_counts = counts.round().astype(int).reshape(-1, 2)
    stratum_ids, decisions = np.divmod(
        np.repeat(np.arange(decision_counts.size), decision_counts.ravel()), 2
    )
    scores = None
    if histogram is not None:
        scores = np.concatenate(
            list(map(_compute_quantiles, histogram, decision_counts.sum(axis=1)))
        )
    labels, groups = BINARY_TARGET.split_stratum_ids(stratum_ids)
    dataset = EncodedDataset(np.zeros((len(decisions), 0)), labels, groups, len(counts))
    return Predictions(decisions == 1, scores), dataset


def synthesize_ranking(histogram: np.ndarray, sizes: np.ndarray) -> Ranking:
    """Create the scores of `sizes` non-members and members, from their noised `histogram`."""
    sizes = sizes.round().astype(int)
    scores = np.concatenate(list(map(_compute_quantiles, histogram, sizes)))
    return Ranking(scores, np.arange(2).repeat(sizes))


def _compute_quantiles(noised_counts: np.ndarray, row_count: int) -> np.ndarray:
    """Return `row_count` scores, at evenly spaced quantiles of the histogram `noised_counts`.

    No bin is dropped as noise, because the sparse bins hold a rare label's rows.
    """
    is_kept = noised_counts != 0  # exact counts keep their empty bins
    adjusted = noised_counts + (row_count - noised_counts.sum()) * is_kept / max(1, is_kept.sum())
    cumulative = fit_cumulative(adjusted).clip(max=row_count)
    return np.interp(np.arange(row_count) + 0.5, cumulative, SCORE_EDGES)
