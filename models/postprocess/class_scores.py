"""A predictor of several classes whose scores are among its features."""

from dataclasses import dataclass

import numpy as np

from fairveil.models.data import Predictions, decide_by_scores

_MIN_SCORE = 1e-12  # gives a row of zeros equal scores


@dataclass(frozen=True)
class ClassScorePredictor:
    """A `Predictor` that returns another model's scores. A network's softmax would change them."""

    feature_indices: np.ndarray  # [class]: the feature that holds each class's score

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        return decide_by_scores(normalize_scores(features[:, self.feature_indices].astype(float)))


def normalize_scores(scores: np.ndarray) -> np.ndarray:
    """Scale each row of `scores` [row, class] to a sum of 1."""
    positive = scores.clip(_MIN_SCORE)
    return positive / positive.sum(axis=1, keepdims=True)
