"""Fit a model's decision rule: its threshold and calibration, or the bins of an amount.

The base rate and the calibration come from the training rows or, where those are encrypted, from
the validation rows. A selection rate is always met on the validation rows.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from fairveil.core.errors import UserError
from fairveil.models.config import MethodConfig
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.decision_rule import (
    DEFAULT_THRESHOLD,
    SCORE_BIN_COUNT,
    SCORE_EDGES,
    DecisionRule,
    bin_scores,
    fit_cumulative,
)
from fairveil.models.fairness.metrics.regression import list_edge_levels
from fairveil.models.privacy.budget import Budget
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.privacy.row_sums import ReplayedSums, RowSums

MIN_COMMON_LABEL_RATE = 0.15  # if a label is rarer than this, `threshold: auto` means `balanced`
# The fractions of the remaining privacy budget that these releases take.
BASE_RATE_FRACTION, CALIBRATION_FRACTION, QUANTILE_FRACTION = 0.01, 0.03, 0.3
MIN_CALIBRATION_ROW_COUNT, CALIBRATION_ROWS_PER_NOISE_STD = 1_000, 200
_CALIBRATION_RIDGE = 2
QUANTILE_STEP_COUNT, _INNER_BIN_COUNT = 2, 12  # a coarse histogram, and a fine one at the threshold
# The density is measured over this fraction of the selection rate, on each side of the threshold.
_DENSITY_RANGE = 0.3
EDGE_FRACTION, _EDGE_BIN_COUNT = 0.03, 32


@dataclass(frozen=True)
class ReferenceRows:
    """The plaintext rows that give the base rate and the calibration, and their budget."""

    dataset: EncodedDataset
    budget: Budget
    recorder: StepRecorder = field(default_factory=StepRecorder)

    def choose_threshold(self, config: MethodConfig) -> float:
        """Return the threshold on the label's probability, releasing the base rate if needed."""
        if isinstance(config.threshold, float):
            return config.threshold
        if not self.dataset.public_row_count:
            return DEFAULT_THRESHOLD
        sums = ReplayedSums(self.budget.reserve(fraction=BASE_RATE_FRACTION), self.recorder)
        weights = 1 if self.dataset.weights is None else self.dataset.unit_weights
        centered = np.sum((self.dataset.labels - 0.5) * weights, keepdims=True)
        (total,) = sums.release(centered, sensitivity=0.5)
        error = 0.5 * sums.noise_multiplier / sums.row_count
        return derive_threshold(config, 0.5 + total / sums.row_count, error)

    def reserve_calibration(self) -> RowSums | None:
        """Reserve the release for `fit_calibration`, unless the rows are too few for one."""
        noise_std = self.budget.estimate_noise_multiplier(CALIBRATION_FRACTION)
        min_row_count = MIN_CALIBRATION_ROW_COUNT + CALIBRATION_ROWS_PER_NOISE_STD * noise_std
        if self.dataset.public_row_count < min_row_count:
            return None
        return ReplayedSums(self.budget.reserve(fraction=CALIBRATION_FRACTION), self.recorder)

    def reserve_edges(self) -> RowSums:
        """Reserve the releases for `fit_edges`."""
        return ReplayedSums(self.budget.reserve(fraction=EDGE_FRACTION, steps=2), self.recorder)

    def fit_calibration(self, scores: np.ndarray, sums: RowSums) -> tuple[float, ...]:
        """Fit `DecisionRule.calibration` to these rows' raw `scores`."""
        bins = self.dataset.labels * SCORE_BIN_COUNT + bin_scores(scores)
        counts = sums.release(np.bincount(bins, minlength=2 * SCORE_BIN_COUNT), sensitivity=1)
        negatives, positives = (np.diff(fit_cumulative(row)) for row in counts.reshape(2, -1))
        return _fit_calibration(negatives, positives)


def fit_edges(scores: np.ndarray, edge_count: int, sums: RowSums) -> tuple[float, ...]:
    """Return `edge_count` evenly spread quantiles of an amount's `scores`.

    Under ε, a first histogram places the bins of a second one where the scores are.
    """
    levels = list_edge_levels(edge_count)
    if not sums.noise_multiplier:
        return tuple(np.quantile(scores, levels).tolist())
    even = np.linspace(0, 1, _EDGE_BIN_COUNT + 1)
    edges = np.unique([0, *_release_quantiles(scores, even, even[1:-1], sums), 1])
    return tuple(_release_quantiles(scores, edges, levels, sums).tolist())


def derive_threshold(config: MethodConfig, base_rate: float, error: float = 0) -> float:
    """Return the threshold that `config.threshold` implies at the positive label's `base_rate`.

    `error` is the standard deviation of the noise in `base_rate`.
    """
    if isinstance(config.threshold, float):
        return config.threshold
    if (
        config.threshold == "auto"
        and min(base_rate, 1 - base_rate) + error >= MIN_COMMON_LABEL_RATE
    ):
        return DEFAULT_THRESHOLD
    margin = min(max(error, 1e-3), 0.25)
    return float(np.clip(base_rate, margin, 1 - margin))


def create_rule(threshold: float, calibration: tuple[float, ...]) -> DecisionRule:
    """Return the rule that decides at `threshold` on the score after `calibration`, if any."""
    raw_threshold = np.interp(threshold, calibration, SCORE_EDGES) if calibration else threshold
    return DecisionRule(float(raw_threshold), calibration)


def fit_selection_threshold(
    rule: DecisionRule,
    scores: np.ndarray | None,
    weights: np.ndarray | None,
    rate: float,
    sums: RowSums,
) -> tuple[DecisionRule, float]:
    """Return the rule that selects a fraction `rate` of the raw `scores`, and their density.

    The density is that at the new threshold. `sums` releases the histograms that locate it.
    """
    if scores is None:
        raise UserError(
            f"selection_rate={rate:g} needs scores, and this model gives only decisions. Remove it."
        )
    spread = _DENSITY_RANGE * min(rate, 1 - rate)
    levels = 1 - rate + np.array([-spread, 0, spread])
    if sums.noise_multiplier:  # exact quantiles need no histogram
        low, _, high = _release_quantiles(scores, SCORE_EDGES, levels, sums)
        # Whole bins of the first histogram, since all the scores may lie in a small part of one.
        first, last = bin_scores(np.array([low, high]))
        inner_edges = np.linspace(SCORE_EDGES[first], SCORE_EDGES[last + 1], _INNER_BIN_COUNT + 1)
        edges = np.unique([0, *inner_edges, 1])
        low, threshold, high = _release_quantiles(scores, edges, levels, sums)
    else:
        low, threshold, high = np.quantile(scores, levels, weights=weights, method="inverted_cdf")
        over, at_least = (
            np.average(m, weights=weights) for m in (scores > threshold, scores >= threshold)
        )
        if at_least - rate < rate - over or not over:  # selecting the tied rows too comes closer
            threshold = np.max(scores[scores < threshold], initial=0)
    return replace(rule, raw_threshold=float(threshold)), float(2 * spread / max(high - low, 1e-4))


def _release_quantiles(
    scores: np.ndarray, edges: np.ndarray, levels: np.ndarray, sums: RowSums
) -> np.ndarray:
    """Estimate the quantiles of `scores` at `levels` from one noised histogram.

    The row count is public, so the noised counts are corrected to sum to it.
    """
    counts = sums.release(np.histogram(scores.clip(0, 1), edges)[0], sensitivity=1)
    cumulative = fit_cumulative(counts + (sums.row_count - counts.sum()) / len(counts))
    return np.interp(levels * sums.row_count, cumulative, edges)


def _fit_calibration(negatives: np.ndarray, positives: np.ndarray) -> tuple[float, ...]:
    """Return the calibrated probability at each of `SCORE_EDGES`, from each bin's label counts.

    The map is a logistic regression on the score and its logit. Its prior leaves the score
    unchanged.
    """

    def expand(scores: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [logit(scores.clip(2e-3, 1 - 2e-3)), 4 * scores - 2, np.ones(len(scores))]
        )

    x, identity = expand((SCORE_EDGES[1:] + SCORE_EDGES[:-1]) / 2), np.array([1.0, 0, 0])

    def compute_loss(weights: np.ndarray) -> float:
        logits = x @ weights
        loss = positives @ np.logaddexp(0, -logits) + negatives @ np.logaddexp(0, logits)
        return (loss + _CALIBRATION_RIDGE * np.sum((weights - identity) ** 2)) / (
            1 + positives.sum() + negatives.sum()
        )

    # The bounds keep the map rising, so that it changes no ranking.
    weights = minimize(
        compute_loss, identity, bounds=[(0.05, None), (0, None), (None, None)], tol=1e-12
    ).x
    return tuple(expit(expand(SCORE_EDGES) @ weights).tolist())
