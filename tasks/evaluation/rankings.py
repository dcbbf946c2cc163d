"""Measure how well scores rank the rows of a class, and how well they are calibrated."""

import numpy as np

from fairveil.models.fairness.decision_rule import SCORE_BIN_COUNT
from fairveil.models.fairness.metrics.base import Ranking

BIN_COUNT, MIN_BIN_SIZE = 10, 10


class ScoreTable:
    """The distinct scores in ascending order, so that no subset of the rows needs a sort."""

    def __init__(self, ranking: Ranking, weights: np.ndarray | None, noise_std: float) -> None:
        self._scores, self._ranks = np.unique(ranking.scores, return_inverse=True)
        self._labels, self._weights, self._noise = ranking.is_member, weights, noise_std

    @np.errstate(invalid="ignore", divide="ignore")
    def measure(
        self, members: np.ndarray | slice, group_count: int
    ) -> tuple[dict[str, float], np.ndarray]:
        """Return the AUC and calibration metrics of the rows `members`, and their curve.

        The calibration curve is an array [bin, (mean score, rate of the positive label)].
        """
        scores = self._scores
        weights = None if self._weights is None else self._weights[members]
        totals = np.bincount(
            2 * self._ranks[members] + self._labels[members], weights, 2 * len(scores)
        )
        negatives, positives = totals.reshape(-1, 2).T
        sizes = negatives.sum(), positives.sum()
        # DeLong's placements: for each score, the fraction of the other label's rows that a row
        # with that score is ranked correctly against.
        of_positives = (negatives.cumsum() - negatives / 2) / sizes[0]
        of_negatives = 1 - (positives.cumsum() - positives / 2) / sizes[1]
        auc = float(positives @ of_positives / sizes[1])
        variance = (
            negatives @ (of_negatives - auc) ** 2 / sizes[0] ** 2
            + positives @ (of_positives - auc) ** 2 / sizes[1] ** 2
        )
        # Noise in a histogram makes its cumulative sum a Brownian bridge.
        variance += (
            self._noise**2 * group_count * SCORE_BIN_COUNT / 12 * np.sum(np.power(sizes, -2.0))
        )
        low, high = np.clip(auc + np.array([-1.96, 1.96]) * np.sqrt(variance), 0, 1)
        figures = {
            "auc": auc,
            "auc_low": float(low),
            "auc_high": float(high),
            "calibration_error": np.nan,
        }
        if scores[0] < 0 or scores[-1] > 1 or not sum(sizes):
            return figures, np.zeros((0, 2))
        counts = negatives + positives
        equal_width = np.searchsorted(np.linspace(0, 1, BIN_COUNT + 1)[1:-1], scores)
        figures["calibration_error"] = float(
            np.abs(np.bincount(equal_width, positives - counts * scores)).sum() / counts.sum()
        )
        bin_count = min(BIN_COUNT, int(counts.sum() // (2 * MIN_BIN_SIZE)))
        equal_mass = (bin_count * (counts.cumsum() - counts / 2) / counts.sum()).astype(int)
        bin_sizes, *sums = (
            np.bincount(equal_mass, values) for values in (counts, counts * scores, positives)
        )
        return figures, (np.array(sums) / bin_sizes).T[bin_sizes >= MIN_BIN_SIZE]
