"""How a model's raw score becomes a calibrated probability and a decision."""

from dataclasses import dataclass

import numpy as np

from fairveil.models.data import Predictions, Predictor

DEFAULT_THRESHOLD = 0.5
# They are denser near 0 and 1, where the scores of a rare label lie.
SCORE_EDGES = np.sin(np.linspace(0, np.pi / 2, 25)) ** 2


@dataclass(frozen=True)
class DecisionRule:
    raw_threshold: float = DEFAULT_THRESHOLD
    calibration: tuple[float, ...] = ()  # the probability at each of `SCORE_EDGES`; it rises

    @property
    def threshold(self) -> float:
        """On the calibrated score."""
        return round(float(self.calibrate(np.array(self.raw_threshold))), 12)

    def calibrate(self, scores: np.ndarray) -> np.ndarray:
        return np.interp(scores, SCORE_EDGES, self.calibration) if self.calibration else scores

    def convert(self, raw: Predictions) -> Predictions:
        """At the default, a model keeps its own decisions."""
        if raw.scores is None or self == DecisionRule():
            return raw
        return Predictions(raw.scores > self.raw_threshold, self.calibrate(raw.scores))


@dataclass(frozen=True)
class ThresholdedPredictor:
    base: Predictor
    rule: DecisionRule

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        return self.rule.convert(self.base.predict(features, sensitive_features))


def bin_scores(scores: np.ndarray) -> np.ndarray:
    """Each score's interval between `SCORE_EDGES`."""
    return np.searchsorted(SCORE_EDGES[1:-1], scores, "right")


def fit_cumulative(noised_counts: np.ndarray) -> np.ndarray:
    """From 0. Clipping each count at zero would fill the empty bins."""
    from scipy.optimize import isotonic_regression  # slow to import

    return isotonic_regression(np.append(0, noised_counts.cumsum())).x.clip(0)
