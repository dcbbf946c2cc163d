"""Adjust a trained model's score along estimates of group membership.

Under a bound on the gap in decisions (Franco et al., Eq. 5), the best classifier thresholds the
unconstrained score less Σ μ·P(group | x)/P(group), with one Lagrange multiplier μ for each group.
A regression on the features, or on a model of the group, estimates those probabilities. So every μ
is a model that costs no training, and that reads no sensitive attribute. Other targets
follow the same rule, with one such shift for each class or knot: see `shifts`.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from scipy.optimize import lsq_linear
from sklearn.decomposition import PCA
from torch import nn

from fairveil.models.data import EncodedDataset, Predictions, Predictor
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.shifts import LinearTerms, ShiftedPredictor
from fairveil.models.nn.network import Network
from fairveil.models.target import BINARY_TARGET

ADJUSTMENT_FRACTION = 0.1  # of the remaining privacy budget, for an adjustment beside DP-SGD
MAX_COMPONENT_COUNT = 256
LOGITS_PER_PROBABILITY = 6
MAX_OPTIMISM_FRACTION = 0.25
ShiftFunction = Callable[[np.ndarray, DecisionRule], Predictor]


@dataclass(frozen=True)
class HeldOutScores:
    """Rows with the scores and the vectors a of models that were not fitted to them.

    `predict` takes a shift v and the decision rule, and returns the rows' adjusted predictions.
    """

    rows: EncodedDataset
    scores: np.ndarray
    predict: Callable[[np.ndarray, DecisionRule], Predictions]


@dataclass(frozen=True)
class ScoreAdjustment:
    """A family of models that add a linear term v·a to a fitted model's score.

    Each row has a vector a, whose last entry is 1. The shift v selects a model of the family. It
    is [width] for two labels, and otherwise [class or knot, width].

    Attributes:
        sums: The sum of a over each stratum, as an array [stratum, width].
        precision: The regularized inverse of the covariance of a, without its last entry.
        apply_shift: Given v and a decision rule, returns the model whose score exceeds the rule's
            threshold where the unadjusted score plus v·a does.
        held_out: The rows on which to count decisions, in place of the validation rows.
        degrees_of_freedom: The effective number of coefficients that a shift takes from the
            training rows. It is given only for a model that is regularized enough for its decisions
            on those rows to count too.
    """

    sums: np.ndarray
    precision: np.ndarray
    apply_shift: ShiftFunction
    held_out: HeldOutScores | None = None
    degrees_of_freedom: float | None = None

    @classmethod
    def from_terms(
        cls,
        terms: np.ndarray,
        train: EncodedDataset,
        apply_shift: ShiftFunction,
    ) -> Self:
        """Build an adjustment from `terms`, the vectors a of `train`, read without noise."""
        covariance = np.atleast_2d(np.cov(terms[:, :-1].T))
        ridge = np.trace(covariance) / len(terms) + 1e-9
        precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
        return cls(train.sum_by_stratum(terms), precision, apply_shift)

    def compute_directions(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a shift for each of `sets` [set, stratum], and the response matrix.

        Entry (i, j) of that matrix is how much shift j changes the mean score of set i.
        """
        mean = self.sums[:, :-1].sum(axis=0) / self.sums[:, -1].sum()
        offsets = self._compute_means(sets)[:, :-1] - mean
        slopes = offsets @ self.precision.T
        response = slopes @ offsets.T
        return np.column_stack([slopes, -slopes @ mean]), (response + response.T) / 2

    def compute_optimism(self, sets: np.ndarray) -> np.ndarray:
        """Return the part of the response matrix that holds only on the training rows.

        A shift follows the sampling error in its set's mean, which new rows do not share.
        """
        stratum_sizes = self.sums[: sets.shape[1], -1]
        sizes = (sets @ stratum_sizes).clip(1)
        overlaps = sets * stratum_sizes @ sets.T / np.outer(sizes, sizes)
        return (self.degrees_of_freedom or 0) * (overlaps - 1 / stratum_sizes.sum())

    def can_count_training_rows(self, sets: np.ndarray) -> bool:
        """Return whether the optimism is a small enough part of the response to be corrected."""
        optimism, response = self.compute_optimism(sets), self.compute_directions(sets)[1]
        is_small = optimism.trace() <= MAX_OPTIMISM_FRACTION * response.trace()
        return self.degrees_of_freedom is not None and bool(is_small)

    def estimate_mean_scores(self, sets: np.ndarray) -> np.ndarray:
        """Estimate the mean score of each of `sets`, by a linear fit to two labels' sums alone."""
        row_count = self.sums[:, -1].sum()
        mean, positives = (
            rows.sum(axis=0) / row_count
            for rows in (self.sums, BINARY_TARGET.select_positive(self.sums))
        )
        slopes = self.precision @ (positives - positives[-1] * mean)[:-1]
        return positives[-1] + (self._compute_means(sets) - mean)[:, :-1] @ slopes

    def _compute_means(self, sets: np.ndarray) -> np.ndarray:
        sums = sets @ self.sums[: sets.shape[1]]
        return sums / sums[:, -1:].clip(1)


def solve_multipliers(
    rates: np.ndarray, response: np.ndarray, radii: np.ndarray, family_ids: np.ndarray
) -> np.ndarray:
    """Return the smallest μ that brings rates − response·μ within `radii` of a center.

    Each family of sets has a center of its own. The primal problem is bounded least squares: choose
    the centers, and each set's deviation from its center, that move the rates least in the norm of
    the inverse response. Its multipliers add up to zero within each family.
    """
    size, membership = len(rates), np.eye(family_ids.max() + 1)[family_ids]
    whitening = np.linalg.inv(np.linalg.cholesky(response + 1e-3 * np.eye(size)))
    limits = np.append(radii.clip(1e-12), np.full(membership.shape[1], np.inf))
    design = whitening @ np.hstack([np.eye(size), membership])
    solution = lsq_linear(design, whitening @ rates, (-limits, limits), "bvls", tol=1e-13)
    return -whitening.T @ solution.fun


def build_logit_adjustment(network: Network, train: EncodedDataset) -> ScoreAdjustment:
    """Build an adjustment that shifts the weights of the logistic model `network`.

    If there are many features, the shift is restricted to their leading principal components.
    """
    x = train.features.astype(float)
    basis = np.eye(x.shape[1])
    if x.shape[1] > MAX_COMPONENT_COUNT:
        basis = PCA(min(MAX_COMPONENT_COUNT, len(x)), random_state=0).fit(x).components_.T

    def apply_shift(shift: np.ndarray, rule: DecisionRule) -> Predictor:
        if shift.ndim > 1:
            coefficients = np.column_stack([shift[:, :-1] @ basis.T, shift[:, -1]])
            return ShiftedPredictor.from_rule(network, LinearTerms(), coefficients, rule)
        threshold = rule.raw_threshold
        scale = LOGITS_PER_PROBABILITY / max(4 * threshold * (1 - threshold), 1e-3)
        adjusted = copy.deepcopy(network)
        last = cast(nn.Linear, adjusted.classifier[-1])
        last.weight.add_(torch.from_numpy(scale * basis @ shift[:-1]))
        last.bias.add_(scale * shift[-1])
        return adjusted

    return ScoreAdjustment.from_terms(
        np.column_stack([x @ basis, np.ones(len(x))]), train, apply_shift
    )
