"""How a model's raw score becomes a calibrated probability and a decision."""

from dataclasses import dataclass

import numpy as np

from fairveil.models.data import Predictions, Predictor

DEFAULT_THRESHOLD = 0.5
# The edges of the score histograms. They are denser near 0 and 1, where a rare label's scores lie.
SCORE_EDGES = np.sin(np.linspace(0, np.pi / 2, 25)) ** 2
SCORE_BIN_COUNT = len(SCORE_EDGES) - 1


@dataclass(frozen=True)
class DecisionRule:
    """A threshold on a model's raw score, and an optional calibration of that score.

    The rule of an amount has `edges` alone, and that of several classes is the default one.
    """

    raw_threshold: float = DEFAULT_THRESHOLD
    calibration: tuple[float, ...] = ()  # the increasing probabilities at `SCORE_EDGES`
    edges: tuple[float, ...] = ()  # between the bins in which predicted amounts are counted

    @property
    def threshold(self) -> float:
        """The threshold on the calibrated score that is equivalent to `raw_threshold`."""
        return round(float(self.calibrate(np.array(self.raw_threshold))), 12)

    def calibrate(self, scores: np.ndarray) -> np.ndarray:
        return np.interp(scores, SCORE_EDGES, self.calibration) if self.calibration else scores

    def convert(self, raw: Predictions) -> Predictions:
        """Threshold and calibrate the scores of `raw`, or assign each to its bin.

        `raw` is returned unchanged, with the model's own decisions, if this is the default rule or
        there are no scores.
        """
        if raw.scores is None or self == DecisionRule():
            return raw
        if self.edges:
            return Predictions(np.searchsorted(self.edges, raw.scores), raw.scores)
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
    """Return the index of each score's bin between `SCORE_EDGES`."""
    return np.searchsorted(SCORE_EDGES[1:-1], scores, "right")


def fit_cumulative(noised_counts: np.ndarray) -> np.ndarray:
    """Return the non-decreasing cumulative counts of a noised histogram, starting from 0.

    They are fitted by isotonic regression. Clipping each count at zero instead would leave positive
    noise in the empty bins.
    """
    from scipy.optimize import isotonic_regression  # slow to import

    return isotonic_regression(np.append(0, noised_counts.cumsum())).x.clip(0)
