"""A model whose score is shifted along boosted trees' estimate of the group."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from fairveil.core.errors import UserError
from fairveil.models.boosting.trees import TreeEnsemble
from fairveil.models.data import MIN_THRESHOLD, Predictions, Predictor


@dataclass(frozen=True)
class AdjustedPredictor:
    """A `Predictor` that shifts the scores of `base` by a linear function of `compute_terms`."""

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


def compute_scores(
    base: Predictor, features: np.ndarray, sensitive_features: np.ndarray | None
) -> np.ndarray:
    if (scores := base.predict(features, sensitive_features).scores) is None:
        raise UserError(
            "max_gap adjusts scores, and this classifier has no `predict_proba`. Remove it."
        )
    return scores


def compute_terms(scores: np.ndarray, group_probabilities: np.ndarray) -> np.ndarray:
    """Return each stratum's estimated probability, followed by a constant 1, as [row, term]."""
    positives = group_probabilities * scores[:, None]
    return np.column_stack([positives, group_probabilities - positives, np.ones(len(scores))])


def shift_scores(scores: np.ndarray, shifts: np.ndarray, threshold: float) -> np.ndarray:
    """Return scores in (0, 1) that exceed `threshold` where `scores + shifts` does.

    The shift is applied to the logits, so unlike that sum the result needs no clipping.
    """
    unshifted, shifted = (
        logit(np.clip(probability, MIN_THRESHOLD, 1 - MIN_THRESHOLD))
        for probability in (threshold, threshold - shifts)
    )
    return expit(logit(scores.clip(2 * MIN_THRESHOLD, 1 - 2 * MIN_THRESHOLD)) - shifted + unshifted)
