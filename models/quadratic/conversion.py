"""Convert quadratic weights to and from a `Network`, a linear model and a quadratic form."""

import numpy as np
from torch import nn

from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.linear.inputs import build_input_transform, compute_norm_bound
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import Network, Square, create_linear
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights


def build_network(weights: QuadraticWeights, schema: Schema) -> Network:
    first = build_input_transform(schema) @ weights.w1
    encoder = nn.Sequential(create_linear(first[:-1].T, first[-1]), Square())
    return Network(encoder, nn.Sequential(create_linear(weights.w2.T, weights.bias)))


def extract_weights(network: Network, schema: Schema) -> QuadraticWeights:
    first, first_bias, second, bias = (parameter.numpy() for parameter in network.parameters())
    w1 = np.linalg.solve(build_input_transform(schema), np.vstack([first.T, first_bias]))
    return QuadraticWeights(w1, second.T, bias)


def list_unit_roles(function_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Divide the hidden units among one linear function f, or two.

    Returns:
        The sign [function, unit] with which a unit reads a function, and the weights [function, 2]
        and offsets [2] of the outputs: (1 − f, f) for one function, and themselves for two.
    """
    signs = np.resize([1.0, -1.0], HIDDEN_SIZE // function_count)
    roles = np.kron(np.eye(function_count), signs)
    if function_count == 1:
        return roles, np.array([[-1.0, 1.0]]), np.array([1.0, 0.0])
    return roles, np.eye(2), np.zeros(2)


def convert_linear_model(coefficients: np.ndarray, norm_bound: float) -> QuadraticWeights:
    """Return weights whose score is exactly f = coefficients·x, by (1 + f)² − (1 − f)² = 4·f.

    If `coefficients` has two columns, each gives one of the outputs.
    """
    columns = coefficients.reshape(len(coefficients), -1)
    roles, outputs, offsets = list_unit_roles(columns.shape[1])
    w1 = columns @ roles
    w1[-1] += 1
    w2 = roles.T @ outputs / (2 * HIDDEN_SIZE / len(roles))
    return QuadraticWeights(norm_bound * w1, w2, offsets)


def convert_linear_functions(coefficients: np.ndarray, norm_bound: float) -> QuadraticWeights:
    """Return weights with an output f and two hidden units for each column of `coefficients`."""
    w1, quarters = np.hstack([coefficients, -coefficients]), np.eye(coefficients.shape[1]) / 4
    w1[-1] += 1
    w2 = np.vstack([quarters, -quarters])
    return QuadraticWeights(norm_bound * w1, w2, np.zeros(len(quarters)))


def build_score_form(weights: QuadraticWeights, norm_bound: float) -> np.ndarray:
    """Return the matrix A for which the score is xᵀ·A·x, where the row x is scaled to end in 1."""
    first = weights.w1 / norm_bound
    form = first * (weights.w2[:, 1] - weights.w2[:, 0]) / 2 @ first.T
    form[-1, -1] += (1 + weights.bias[1] - weights.bias[0]) / 2
    return form


def factorize_score_form(form: np.ndarray, regression: MomentRegression) -> QuadraticWeights:
    """Return the network that is closest to the score xᵀ·`form`·x on the rows of `regression`.

    It keeps the `HIDDEN_SIZE` components that vary most, and the mean of the others.
    """
    root, inverse = regression.covariance_factors
    standardized = root.T @ form @ root
    constant, standardized[-1, -1] = standardized[-1, -1], 0
    values, axes = np.linalg.eigh(standardized)
    order = np.argsort(-np.abs(values))
    kept, dropped = np.resize(order[:HIDDEN_SIZE], HIDDEN_SIZE), order[HIDDEN_SIZE:]
    strengths = values[kept] / np.bincount(kept)[kept]  # few features repeat their components
    w1 = compute_norm_bound(regression.schema) * inverse.T @ axes[:, kept] * np.sqrt(abs(strengths))
    offset = constant + values[dropped].sum()
    w2 = np.outer(np.where(strengths < 0, -1, 1), [-1.0, 1.0])
    return QuadraticWeights(w1, w2, np.array([1 - offset, offset]))


def build_adjustment(weights: QuadraticWeights, regression: MomentRegression) -> ScoreAdjustment:
    """Return the adjustment that adds shift·x to the score, and reads only the moments.

    The shift raises the rank of the score's quadratic form by two. The network keeps its size, and
    so still runs under encryption.
    """
    form = build_score_form(weights, compute_norm_bound(regression.schema))

    def apply_shift(shift: np.ndarray, rule: DecisionRule) -> Network:
        linear = np.outer(shift, np.eye(len(shift))[-1]) / 2
        shifted = factorize_score_form(form + linear + linear.T, regression)
        return build_network(shifted, regression.schema)

    return regression.create_adjustment(apply_shift)
