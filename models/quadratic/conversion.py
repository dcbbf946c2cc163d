"""Convert quadratic weights to and from a `Network`, a linear model and a quadratic form."""

import numpy as np
from torch import nn

from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.linear.inputs import build_input_transform, compute_norm_bound
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import Network, Square, create_linear
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights

_VARIANCE_FLOOR = 1e-3


def build_network(weights: QuadraticWeights, schema: Schema) -> Network:
    first = build_input_transform(schema) @ weights.w1
    encoder = nn.Sequential(create_linear(first[:-1].T, first[-1]), Square())
    return Network(encoder, nn.Sequential(create_linear(weights.w2.T, weights.bias)))


def extract_weights(network: Network, schema: Schema) -> QuadraticWeights:
    first, first_bias, second, bias = (parameter.numpy() for parameter in network.parameters())
    w1 = np.linalg.solve(build_input_transform(schema), np.vstack([first.T, first_bias]))
    return QuadraticWeights(w1, second.T, bias)


def convert_linear_model(coefficients: np.ndarray, norm_bound: float) -> QuadraticWeights:
    """The weights whose score is exactly f = coefficients·x, by (1 + f)² − (1 − f)² = 4·f."""
    signs = np.resize([1.0, -1.0], HIDDEN_SIZE)
    w1 = np.outer(coefficients, signs)
    w1[-1] += 1
    return QuadraticWeights(
        norm_bound * w1, np.outer(signs, [-1, 1]) / (2 * HIDDEN_SIZE), np.array([1.0, 0])
    )


def build_adjustment(weights: QuadraticWeights, regression: MomentRegression) -> ScoreAdjustment:
    """Add shift·x to the score. It reads only the moments.

    The margin is a quadratic form, whose rank the shift raises by two. The network keeps the
    `HIDDEN_SIZE` components that vary most over the rows, and so still runs under encryption.
    """
    norm_bound, mean = compute_norm_bound(regression.schema), regression.mean
    first = weights.w1 / norm_bound
    form = first * (weights.w2[:, 1] - weights.w2[:, 0]) @ first.T
    root = np.eye(len(form))  # x = root·u, for uncorrelated u of unit variance that end in 1
    root[:-1, :-1] = np.linalg.cholesky(regression.covariance + _VARIANCE_FLOOR * np.eye(len(mean)))
    root[:-1, -1] = mean
    inverse = np.linalg.inv(root)

    def apply_shift(shift: np.ndarray, threshold: float) -> Network:
        linear = np.outer(shift, np.eye(len(shift))[-1])
        values, axes = np.linalg.eigh(root.T @ (form + linear + linear.T) @ root)
        order = np.argsort(-np.abs(values))
        kept, dropped = np.resize(order[:HIDDEN_SIZE], HIDDEN_SIZE), order[HIDDEN_SIZE:]
        strengths = values[kept] / np.bincount(kept)[kept]  # few features repeat their components
        w1 = norm_bound * inverse.T @ axes[:, kept] * np.sqrt(np.abs(strengths))
        w2 = np.outer(np.where(strengths < 0, -1, 1), [-0.5, 0.5])
        bias = weights.bias + values[dropped].sum() * np.array([-0.5, 0.5])
        return build_network(QuadraticWeights(w1, w2, bias), regression.schema)

    return ScoreAdjustment(regression.moments, regression.precision, apply_shift)
