"""Read scores in [0, 1] from any scikit-learn classifier, and check what they are worth."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from fairveil.core.errors import UserError
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD

MARGIN_STD = 3  # wider margins are scaled down to this, so that their scores do not saturate
# Scores are taken as memorized if the labels follow them more steeply than they claim, and if their
# ranking is also far better than that of trees which have not seen the rows.
MAX_CALIBRATION_SLOPE, MIN_ERROR_RATIO, MAX_AUC_GAIN, MIN_LABEL_COUNT = 1.3, 0.6, 0.03, 30


@dataclass(frozen=True)
class ScoreReader:
    """Converts a model's probabilities or margins to scores for the label `positive_index`.

    Attributes:
        boundary: The probability or the margin above which the model itself gives that label.
        scale: The divisor of a margin's distance from `boundary`.
    """

    positive_index: int
    has_probabilities: bool
    boundary: float
    scale: float = 1.0

    @classmethod
    def from_estimator(cls, estimator: Any, positive_index: int) -> Self:
        """Create the reader from the attributes of the fitted `estimator`, and from no row."""
        if not hasattr(estimator, "predict_proba"):
            return cls(positive_index, False, 0.0)
        inner = estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator
        threshold = getattr(inner, "best_threshold_", getattr(inner, "threshold", None))
        if not (isinstance(threshold, float) and 0 < threshold < 1):
            threshold = DEFAULT_THRESHOLD
        return cls(positive_index, True, threshold if positive_index else 1 - threshold)

    @property
    def threshold(self) -> float:
        """The score at the model's own boundary."""
        return self.boundary if self.has_probabilities else DEFAULT_THRESHOLD

    def fit(self, values: np.ndarray, decisions: np.ndarray) -> Self:
        """Return the reader whose boundary and scale suit a model's own `decisions` on `values`."""
        boundary, scale = self.boundary, max(1.0, values.std() / MARGIN_STD)
        low, high = values[~decisions].max(initial=-np.inf), values[decisions].min(initial=np.inf)
        if -np.inf < low < high < np.inf and not low <= boundary <= high:
            boundary = (low + high) / 2
        return replace(self, boundary=float(boundary), scale=float(scale))

    def read_values(self, estimator: Any, X: Any) -> np.ndarray:
        """Return the probabilities or the margins that `estimator` gives the rows of `X`."""
        if not self.has_probabilities:
            margins = np.asarray(estimator.decision_function(X), float).ravel()
            return margins if self.positive_index else -margins
        probabilities = np.array(estimator.predict_proba(X), float)
        if probabilities.shape[1:] != (2,):
            raise UserError(
                f"{type(estimator).__name__}.predict_proba must return a column for each of two "
                f"labels, but returned the shape {probabilities.shape}."
            )
        return probabilities[:, self.positive_index]

    def convert(self, values: np.ndarray) -> np.ndarray:
        return values if self.has_probabilities else expit((values - self.boundary) / self.scale)


def is_memorized(features: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> bool:
    """Tell whether `scores` fit `labels` too well to be from a model that has not seen the rows.

    `features` are the rows' other columns. A mild overfit is not detected.
    """
    if not features.size or np.bincount(labels, minlength=2).min() < MIN_LABEL_COUNT:
        return False
    logits = logit(scores.clip(1e-3, 1 - 1e-3))[:, None]
    is_exact = np.array_equal(scores > DEFAULT_THRESHOLD, labels)
    if (
        not is_exact
        and LogisticRegression().fit(logits, labels).coef_[0, 0] < MAX_CALIBRATION_SLOPE
    ):
        return False
    trees = HistGradientBoostingClassifier(max_iter=60, max_leaf_nodes=8, random_state=0)
    reference = cross_val_predict(trees, features, labels, cv=3, method="decision_function")
    error, reference_error = (1 - roc_auc_score(labels, s) for s in (scores, reference))
    return bool(error < min(MIN_ERROR_RATIO * reference_error, reference_error - MAX_AUC_GAIN))
