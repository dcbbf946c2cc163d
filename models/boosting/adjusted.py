"""A model whose score is shifted along boosted trees' estimate of the group."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from fairveil.models.boosting.trees import TreeEnsemble
from fairveil.models.data import MIN_THRESHOLD, Predictions, Predictor
from fairveil.models.fairness.shifts import compute_scores


@dataclass(frozen=True)
class AdjustedPredictor:
    """A `Predictor` of two labels that shifts `base` by a linear function of `compute_terms`."""

    base: Predictor
    group_model: TreeEnsemble
    shift: np.ndarray  # the coefficient of each term of `compute_terms`
    threshold: float = 0.5

    @property
    def needs_groups(self) -> bool:
        return getattr(self.base, "needs_groups", False)

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        scores = compute_scores(self.base, features, sensitive_features)
        shifted = self.adjust_scores(scores, self.group_model.compute_probabilities(features))
        return Predictions(shifted > 0.5, shifted)

    def adjust_scores(self, scores: np.ndarray, group_probabilities: np.ndarray) -> np.ndarray:
        """Return the shifted `scores` of `base`, given `group_probabilities` [row, group]."""
        shifts = compute_terms(scores, group_probabilities) @ self.shift
        return shift_scores(scores, shifts, self.threshold)


@dataclass(frozen=True)
class TreeTerms:
    """The `GroupTerms` of `compute_terms`, for a `ShiftedPredictor`."""

    group_model: TreeEnsemble

    def compute_shifts(
        self, features: np.ndarray, scores: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        probabilities = self.group_model.compute_probabilities(features)
        return compute_terms(scores, probabilities) @ coefficients.T


def compute_terms(scores: np.ndarray, group_probabilities: np.ndarray) -> np.ndarray:
    """Return each stratum's estimated probability, followed by a constant 1, as [row, term]."""
    if scores.ndim > 1:
        strata = [group_probabilities * column[:, None] for column in scores.T]
    else:
        strata = [
            positives := group_probabilities * scores[:, None],
            group_probabilities - positives,
        ]
    return np.column_stack([*strata, np.ones(len(scores))])


def shift_scores(scores: np.ndarray, shifts: np.ndarray, threshold: float) -> np.ndarray:
    """Return scores in (0, 1) that exceed `threshold` where `scores + shifts` does.

    The shift is applied to the logits, so unlike that sum the result needs no clipping.
    """
    unshifted, shifted = (
        logit(np.clip(probability, MIN_THRESHOLD, 1 - MIN_THRESHOLD))
        for probability in (threshold, threshold - shifts)
    )
    return expit(logit(scores.clip(2 * MIN_THRESHOLD, 1 - 2 * MIN_THRESHOLD)) - shifted + unshifted)
