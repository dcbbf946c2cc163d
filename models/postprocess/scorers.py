"""Read the scores of any scikit-learn classifier or regressor, and detect overfitted ones."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit, softmax
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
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
MIN_RESIDUAL_CORRELATION = 0.1  # with predicted amounts: the same test of steepness
_REFERENCE_SETTINGS = {"max_iter": 60, "max_leaf_nodes": 8, "random_state": 0}


@dataclass(frozen=True)
class ScoreReader:
    """A converter of a model's probabilities or margins to scores for the label `positive_index`.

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


@dataclass(frozen=True)
class ClassScoreReader:
    """A converter of a model's probabilities or margins to a score for each of several classes."""

    class_count: int
    has_probabilities: bool
    scale: float = 1.0  # the divisor of the margins

    def fit(self, values: np.ndarray) -> Self:
        """Return the reader whose scale suits the margins `values`."""
        return replace(self, scale=float(max(1.0, values.std() / MARGIN_STD)))

    def read_values(self, estimator: Any, X: Any) -> np.ndarray:
        """Return the probabilities or the margins [row, class] that `estimator` gives `X`."""
        method = "predict_proba" if self.has_probabilities else "decision_function"
        values = np.array(getattr(estimator, method)(X), float)
        if values.shape[1:] != (self.class_count,):
            raise UserError(
                f"{type(estimator).__name__}.{method} must return a column for each of the "
                f"{self.class_count} classes, but returned the shape {values.shape}. If a class of "
                "y has only one row, merge it with another class."
            )
        return values

    def convert(self, values: np.ndarray) -> np.ndarray:
        return values if self.has_probabilities else softmax(values / self.scale, axis=1)


@dataclass(frozen=True)
class AmountReader:
    """A reader of a regressor's predicted amounts, which need no conversion."""

    def read_values(self, estimator: Any, X: Any) -> np.ndarray:
        amounts = np.array(estimator.predict(X), float)
        if amounts.shape[1:] not in ((), (1,)):
            raise UserError(
                f"{type(estimator).__name__}.predict must return one amount for each row, but "
                f"returned the shape {amounts.shape}."
            )
        return amounts.ravel()

    def convert(self, values: np.ndarray) -> np.ndarray:
        return values


Reader = ScoreReader | ClassScoreReader | AmountReader


def is_memorized(features: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> bool:
    """Return whether `scores` fit `labels` too well to be from a model that has not seen the rows.

    `features` are the rows' other columns. Float `labels` are amounts. Of several classes, the most
    common one is tested against the others. A mild overfit is not detected.
    """
    if labels.dtype.kind == "f":
        return _is_amount_memorized(features, labels, scores)
    if scores.ndim > 1:
        common = np.bincount(labels).argmax()
        labels, scores = (labels == common).astype(int), scores[:, common]
    if not features.size or np.bincount(labels, minlength=2).min() < MIN_LABEL_COUNT:
        return False
    logits = logit(scores.clip(1e-3, 1 - 1e-3))[:, None]
    is_exact = np.array_equal(scores > DEFAULT_THRESHOLD, labels)
    if (
        not is_exact
        and LogisticRegression().fit(logits, labels).coef_[0, 0] < MAX_CALIBRATION_SLOPE
    ):
        return False
    trees = HistGradientBoostingClassifier(**_REFERENCE_SETTINGS)
    reference = cross_val_predict(trees, features, labels, cv=3, method="decision_function")
    error, reference_error = (1 - roc_auc_score(labels, s) for s in (scores, reference))
    return bool(error < min(MIN_ERROR_RATIO * reference_error, reference_error - MAX_AUC_GAIN))


def _is_amount_memorized(features: np.ndarray, amounts: np.ndarray, scores: np.ndarray) -> bool:
    if not features.size or len(amounts) < 2 * MIN_LABEL_COUNT or not np.ptp(scores):
        return False
    residuals = amounts - scores
    is_exact = np.median(np.abs(residuals)) <= 1e-6 * amounts.std() or not np.ptp(residuals)
    if not is_exact and np.corrcoef(residuals, scores)[0, 1] < MIN_RESIDUAL_CORRELATION:
        return False
    trees = HistGradientBoostingRegressor(**_REFERENCE_SETTINGS)
    reference = cross_val_predict(trees, features, amounts, cv=3)
    return bool(np.mean(residuals**2) < MIN_ERROR_RATIO * np.mean((amounts - reference) ** 2))
