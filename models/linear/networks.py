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


def build_linear_encoder(coefficients: np.ndarray, schema: Schema, latent_size: int) -> Network:
    """The logistic model that is tangent to this one at 0.5. Its logit is latent unit 0."""
    weights, first = 4 * convert_to_features(coefficients, schema), np.eye(latent_size)[:1]
    encoder = create_linear(first.T * weights[:-1], first[0] * (weights[-1] - 2))
    return Network(nn.Sequential(encoder), nn.Sequential(create_linear(first, np.zeros(1))))


def build_input_adjustment(network: Network, regression: MomentRegression) -> ScoreAdjustment:
    """Give a network a linear term of its input features, which no adversary has made fair."""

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
    return compute_norm_bound(schema) * build_input_transform(schema) @ coefficients
