"""A model whose score is shifted along boosted trees' estimate of the group."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.special import expit, logit, softmax

from fairveil.core.errors import UserError
from fairveil.models.boosting.trees import TreeEnsemble
from fairveil.models.data import MIN_THRESHOLD, Predictions, Predictor

STEP_COUNT = 8  # the number of steps of integrated gradients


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
        terms = compute_terms(scores, self.group_model.compute_probabilities(features))
        shifted = shift_scores(scores, terms @ self.shift, self.threshold)
        return Predictions(shifted > 0.5, shifted)

    def attribute_scores(
        self, features: np.ndarray, baseline: np.ndarray, column_ids: np.ndarray
    ) -> np.ndarray:
        """Attribute the score plus its shift to the columns, as an array [row, column].

        `base` must be a `TreeEnsemble`. Each logit's attributions are weighted by its integrated
        gradient.
        """
        models = cast(TreeEnsemble, self.base), self.group_model
        label_parts, group_parts = (
            m.attribute_logits(features, baseline, column_ids) for m in models
        )
        label_origin, group_origin = (model.compute_logits(baseline[None]) for model in models)
        if_positive, if_negative = self.shift[:-1].reshape(2, -1)
        fractions = (np.arange(STEP_COUNT)[:, None, None] + 0.5) / STEP_COUNT
        scores = softmax(label_origin + fractions * label_parts.sum(axis=2), axis=2)[..., 1:]
        groups = softmax(group_origin + fractions * group_parts.sum(axis=2), axis=2)
        label_slopes = scores * (1 - scores) * (1 + groups @ (if_positive - if_negative)[:, None])
        shifts = scores * if_positive + (1 - scores) * if_negative
        group_slopes = groups * (shifts - np.sum(groups * shifts, axis=2, keepdims=True))
        through_groups = np.einsum("rg,rgc->rc", group_slopes.mean(axis=0), group_parts)
        return label_slopes.mean(axis=0) * label_parts[:, 1] + through_groups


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
