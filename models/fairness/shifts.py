"""Apply a bound's shifts to the scores of several classes, or to a predicted amount.

Each shift is a linear function of terms that estimate a row's group. A class has a shift of its
own, which is added to its probability before the largest is taken (Xian and Zhao's LinearPost).

For an amount, "the prediction is over this knot" is a binary decision with a shift of its own. So
each row has its own thresholds for the knots, and its prediction is interpolated between them.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.data import Predictions, Predictor, decide_by_scores
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.target import get_knot_slice

_MIN_PROBABILITY = 1e-9


class GroupTerms(Protocol):
    """The terms that estimate a row's group from its features."""

    def compute_shifts(
        self, features: np.ndarray, scores: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        """Combine each row's terms.

        Args:
            features: The rows, as [row, feature].
            scores: Their unadjusted scores.
            coefficients: An array [shift, term], whose last term is the constant 1.

        Returns:
            An array [row, shift].
        """


@dataclass(frozen=True)
class LinearTerms:
    """The `GroupTerms` that are the features themselves."""

    def compute_shifts(
        self, features: np.ndarray, scores: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        return features @ coefficients[:, :-1].T + coefficients[:, -1]


@dataclass(frozen=True)
class ShiftedPredictor:
    """A `Predictor` of classes or of an amount, which shifts the scores of `base`."""

    base: Predictor
    terms: GroupTerms
    coefficients: np.ndarray  # [class or knot, term]
    knots: np.ndarray  # rising scores for an amount, and empty for classes

    @classmethod
    def from_rule(
        cls, base: Predictor, terms: GroupTerms, coefficients: np.ndarray, rule: DecisionRule
    ) -> Self:
        return cls(base, terms, coefficients, select_knots(rule))

    @property
    def needs_groups(self) -> bool:
        return getattr(self.base, "needs_groups", False)

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        scores = compute_scores(self.base, features, sensitive_features)
        return decide_by_scores(self.adjust_scores(features, scores))

    def adjust_scores(self, features: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the adjusted `scores` of `base` for the rows `features`."""
        shifts = self.terms.compute_shifts(features, scores, self.coefficients)
        return apply_shifts(scores, shifts, self.knots)


def get_unshifted(predictor: Predictor) -> Predictor:
    """Return the model that `predictor` shifts, or itself if it is no `ShiftedPredictor`."""
    return predictor.base if isinstance(predictor, ShiftedPredictor) else predictor


def compute_scores(
    base: Predictor, features: np.ndarray, sensitive_features: np.ndarray | None
) -> np.ndarray:
    """Return the scores of `base`, or raise `UserError` if it gives only decisions."""
    if (scores := base.predict(features, sensitive_features).scores) is None:
        raise UserError(
            "max_gap adjusts scores, and this classifier has no `predict_proba`. Remove it."
        )
    return scores


def select_knots(rule: DecisionRule) -> np.ndarray:
    """Return the `KNOT_COUNT` evenly spread edges of an amount's `rule`, or none for classes."""
    return np.array(rule.edges[get_knot_slice(len(rule.edges))], float)


def apply_shifts(scores: np.ndarray, shifts: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return `scores` adjusted by `shifts` [row, class or knot]. Zero shifts change nothing."""
    if len(knots):
        return _shift_amounts(scores, shifts, knots)
    # Each probability is divided by the one at which its class would tie with the chosen class.
    # Unlike the sums themselves, those ratios are positive, and keep an unlikely class unlikely.
    scores = scores + _MIN_PROBABILITY
    ratios = scores / ((scores + shifts).max(axis=1, keepdims=True) - shifts).clip(_MIN_PROBABILITY)
    return ratios / ratios.sum(axis=1, keepdims=True)


def _shift_amounts(scores: np.ndarray, shifts: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Map each row's thresholds to the `knots`, linearly between them and by an offset beyond."""
    thresholds = np.sort(knots - shifts, axis=1)
    upper = (thresholds < scores[:, None]).sum(axis=1).clip(1, len(knots) - 1)
    low, high = (thresholds[np.arange(len(scores)), index] for index in (upper - 1, upper))
    inside = scores.clip(low, high)
    fractions = (inside - low) / (high - low).clip(1e-300)
    interpolated = knots[upper - 1] + fractions * (knots[upper] - knots[upper - 1])
    return (interpolated + scores - inside).clip(0, 1)
