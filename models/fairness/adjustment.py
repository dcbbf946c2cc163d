"""Adjust a trained model's score along estimates of group membership.

Under a bound on the gap in decisions (Franco et al., Eq. 5), the best classifier thresholds the
unconstrained score less Σ μ·P(group | x)/P(group), with one Lagrange multiplier μ for each group.
A regression on the features, or on a model of the group, estimates those probabilities. So every μ
is a model that costs no training, and that reads no sensitive attribute.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.decomposition import PCA
from torch import nn

from fairveil.models.data import EncodedDataset, Predictor, compute_moments
from fairveil.models.nn.network import Network
from fairveil.models.target import BINARY_TARGET

MAX_COMPONENT_COUNT = 256
LOGITS_PER_PROBABILITY = 6
MAX_OPTIMISM_FRACTION = 0.25


@dataclass(frozen=True)
class HeldOutScores:
    """Rows with the scores and the vectors a of models that were not fitted to them.

    `decide` takes a shift v and a threshold, and returns the rows' adjusted decisions.
    """

    rows: EncodedDataset
    scores: np.ndarray
    decide: Callable[[np.ndarray, float], np.ndarray]


@dataclass(frozen=True)
class ScoreAdjustment:
    """A family of models that add a linear term v·a to a fitted model's score.

    Each row has a vector a, whose last entry is 1. The shift v selects a model of the family.

    Attributes:
        moments: The sum of a·aᵀ over each stratum, as an array [stratum, width, width].
        precision: The regularized inverse of the covariance of a, without its last entry.
        apply_shift: Given v and a threshold t, returns the model whose score exceeds t where the
            unadjusted score plus v·a does.
        held_out: The rows on which to count decisions, in place of the validation rows.
        degrees_of_freedom: The effective number of coefficients that a shift takes from the
            training rows. It is given only for a model that is regularized enough for its decisions
            on those rows to count too.
    """

    moments: np.ndarray
    precision: np.ndarray
    apply_shift: Callable[[np.ndarray, float], Predictor]
    held_out: HeldOutScores | None = None
    degrees_of_freedom: float | None = None

    @classmethod
    def from_terms(
        cls,
        terms: np.ndarray,
        train: EncodedDataset,
        apply_shift: Callable[[np.ndarray, float], Predictor],
    ) -> Self:
        """Build an adjustment from `terms`, the vectors a of `train`, read without noise."""
        covariance = np.atleast_2d(np.cov(terms[:, :-1].T))
        ridge = np.trace(covariance) / len(terms) + 1e-9
        precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
        return cls(
            compute_moments(terms, train.stratum_ids, train.group_count), precision, apply_shift
        )

    def compute_directions(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a shift for each of `sets` [set, stratum], and the response matrix.

        Entry (i, j) of that matrix is how much shift j changes the mean score of set i.
        """
        total = self.moments.sum(axis=0) / self.moments[:, -1, -1].sum()
        offsets = (self._compute_means(sets) - total[-1])[:, :-1]
        mean = total[-1, :-1]
        slopes = offsets @ self.precision.T
        response = slopes @ offsets.T
        return np.column_stack([slopes, -slopes @ mean]), (response + response.T) / 2

    def compute_optimism(self, sets: np.ndarray) -> np.ndarray:
        """Return the part of the response matrix that holds only on the training rows.

        A shift follows the sampling error in its set's mean, which new rows do not share.
        """
        stratum_sizes = self.moments[: sets.shape[1], -1, -1]
        sizes = (sets @ stratum_sizes).clip(1)
        overlaps = sets * stratum_sizes @ sets.T / np.outer(sizes, sizes)
        return (self.degrees_of_freedom or 0) * (overlaps - 1 / stratum_sizes.sum())

    def can_count_training_rows(self, sets: np.ndarray) -> bool:
        """Tell whether the optimism is a small enough part of the response to be corrected."""
        optimism, response = self.compute_optimism(sets), self.compute_directions(sets)[1]
        is_small = optimism.trace() <= MAX_OPTIMISM_FRACTION * response.trace()
        return self.degrees_of_freedom is not None and bool(is_small)

    def estimate_mean_scores(self, sets: np.ndarray) -> np.ndarray:
        """Estimate the mean score of each of `sets`, by a linear fit to the moments alone."""
        row_count = self.moments[:, -1, -1].sum()
        mean, positives = (
            rows[:, -1].sum(axis=0) / row_count
            for rows in (self.moments, BINARY_TARGET.select_positive(self.moments))
        )
        slopes = self.precision @ (positives - positives[-1] * mean)[:-1]
        return positives[-1] + (self._compute_means(sets) - mean)[:, :-1] @ slopes

    def _compute_means(self, sets: np.ndarray) -> np.ndarray:
        sums = sets @ self.moments[: sets.shape[1], -1]
        return sums / sums[:, -1:].clip(1)


def solve_multipliers(
    rates: np.ndarray, response: np.ndarray, radii: np.ndarray, family_ids: np.ndarray
) -> np.ndarray:
    """Return the smallest μ that brings rates − response·μ within `radii` of a center.

    Each family of sets has a center of its own. This solves the dual: minimize
    μᵀ·response·μ/2 − μ·rates + radii·|μ|, with each family's μ adding up to zero.
    """
    size = len(rates)
    signed = np.hstack([np.eye(size), -np.eye(size)])  # μ is a positive part less a negative part
    quadratic = signed.T @ (response + 1e-3 * np.eye(size)) @ signed
    linear = np.tile(radii, 2) - rates @ signed
    sums = np.eye(family_ids.max() + 1)[family_ids].T @ signed
    solution = minimize(
        lambda parts: (parts @ (quadratic @ parts / 2 + linear), quadratic @ parts + linear),
        np.zeros(2 * size),
        jac=True,
        bounds=[(0, None)] * (2 * size),
        constraints={"type": "eq", "fun": lambda parts: sums @ parts, "jac": lambda _: sums},
        method="SLSQP",
        tol=1e-12,
    )
    return signed @ solution.x


def build_logit_adjustment(network: Network, train: EncodedDataset) -> ScoreAdjustment:
    """Build an adjustment that shifts the weights of the logistic model `network`.

    If there are many features, the shift is restricted to their leading principal components.
    """
    x = train.features.astype(float)
    basis = np.eye(x.shape[1])
    if x.shape[1] > MAX_COMPONENT_COUNT:
        basis = PCA(min(MAX_COMPONENT_COUNT, len(x)), random_state=0).fit(x).components_.T

    def apply_shift(shift: np.ndarray, threshold: float) -> Network:
        scale = LOGITS_PER_PROBABILITY / max(4 * threshold * (1 - threshold), 1e-3)
        adjusted = copy.deepcopy(network)
        last = cast(nn.Linear, adjusted.classifier[-1])
        last.weight.add_(torch.from_numpy(scale * basis @ shift[:-1]))
        last.bias.add_(scale * shift[-1])
        return adjusted

    return ScoreAdjustment.from_terms(
        np.column_stack([x @ basis, np.ones(len(x))]), train, apply_shift
    )
