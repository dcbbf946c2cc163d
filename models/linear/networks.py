"""Express linear terms from a `MomentRegression` as layers of a `Network`."""

import copy
from typing import cast

import numpy as np
from scipy.special import logit
from torch import nn

from fairveil.models.data import MIN_THRESHOLD, Predictor
from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.shifts import LinearTerms, ShiftedPredictor
from fairveil.models.linear.inputs import build_input_transform, compute_norm_bound
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import Network, create_linear
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.target import AmountTarget, MulticlassTarget


def build_linear_encoder(coefficients: np.ndarray, schema: Schema, latent_size: int) -> Network:
    """Return a network of `latent_size` units for the `coefficients` of `fit_label`.

    For labels or classes, it is the logistic model that is tangent to the linear one where all are
    equally probable. A binary logit, or an amount's fraction, is latent unit 0. Classes get the
    principal components of their logits, all of which fit in one unit fewer than the classes.
    """
    weights, target = convert_to_features(coefficients, schema), schema.target
    if isinstance(target, MulticlassTarget):
        logits = target.class_count * weights - weights.sum(axis=1, keepdims=True)
        axes = np.linalg.svd(logits[:-1].T @ logits[:-1])[0]
        head = axes @ np.eye(target.class_count, latent_size)
        encoder = create_linear((logits[:-1] @ head).T, np.zeros(latent_size))
        classifier = create_linear(head, logits[-1])
    elif isinstance(target, AmountTarget):
        first = np.eye(latent_size)[0]
        encoder = create_linear(np.outer(first, weights[:-1]), first * weights[-1])
        classifier = create_linear(np.outer([-1.0, 1.0], first), np.array([1.0, 0.0]))
    else:
        first = np.eye(latent_size)[0]
        encoder = create_linear(np.outer(first, 4 * weights[:-1]), first * (4 * weights[-1] - 2))
        classifier = create_linear(first[None], np.zeros(1))
    return Network(nn.Sequential(encoder), nn.Sequential(classifier))


def build_input_adjustment(network: Network, regression: MomentRegression) -> ScoreAdjustment:
    """Return the adjustment that shifts the score of `network` by a linear term of its inputs.

    The term reads the input features, since an adversary may have made the latent hide the group.
    """

    def apply_shift(shift: np.ndarray, rule: DecisionRule) -> Predictor:
        weights, threshold = convert_to_features(shift.T, regression.schema), rule.raw_threshold
        if shift.ndim > 1:
            return ShiftedPredictor.from_rule(network, LinearTerms(), weights.T, rule)
        weights[-1] += 0.5 - threshold
        classifier = copy.deepcopy(network.classifier)
        cast(nn.Linear, classifier[-1]).bias.add_(
            logit(np.clip(threshold, MIN_THRESHOLD, 1 - MIN_THRESHOLD))
        )
        return Network(
            network.encoder,
            classifier,
            nn.Sequential(create_linear(weights[None, :-1], weights[-1:])),
        )

    return regression.create_adjustment(apply_shift)


def convert_to_features(coefficients: np.ndarray, schema: Schema) -> np.ndarray:
    """Convert a `MomentRegression`'s `coefficients` to weights on the features and a constant 1."""
    return compute_norm_bound(schema) * build_input_transform(schema) @ coefficients
