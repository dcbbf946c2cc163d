"""Layers that compute a model's final class, or its amount's level, from threshold units alone.

A bound's shifts are outside the `Network`, whose quantizer must still publish what the shifted
model predicts. These layers include the shifts, so that the network needs nothing else.
"""

from itertools import combinations

import numpy as np
from scipy.linalg import block_diag
from torch import nn

from fairveil.models.fairness.decision_rule import ThresholdedPredictor
from fairveil.models.fairness.shifts import ShiftedPredictor, select_knots
from fairveil.models.nn.network import Step, create_linear
from fairveil.models.target import Target


def build_level_layers(
    predictor: ThresholdedPredictor, target: Target, components: np.ndarray, means: np.ndarray
) -> tuple[nn.Sequential, np.ndarray]:
    """Build the layers that map a row's unshifted scores and its features to indicators.

    Args:
        predictor: A model of several classes or of an amount. Any shifts have `LinearTerms`.
        target: Its target.
        components: Linear functions of the features, as [component, feature].
        means: A threshold for each of them.

    Returns:
        The layers, and a matrix [1 + component, indicator]. Its first row gives the index of the
        predicted class, or the number of knots under the predicted amount. Each other row gives 1
        where its component exceeds its threshold, and otherwise 0.
    """
    knots, count = select_knots(predictor.rule), len(components)
    score_weights = np.eye(target.class_count) if target.score_shape else np.ones((len(knots), 1))
    shifts = np.zeros((len(score_weights), components.shape[1] + 1))
    if isinstance(predictor.base, ShiftedPredictor):
        shifts = predictor.base.coefficients
    weights, biases = np.hstack([score_weights, shifts[:, :-1]]), shifts[:, -1]
    if target.score_shape:
        # Class k is predicted if its score exceeds the k earlier ones, and no later one exceeds it.
        pairs = np.array([later - first for first, later in combinations(score_weights, 2)])
        weights, biases, levels = pairs @ weights, pairs @ biases, np.arange(target.class_count)
        winners = create_linear(
            block_diag(pairs.T, np.eye(count)), np.append(0.5 - levels, np.full(count, -0.5))
        )
        later_layers = [winners, Step()]
    else:
        biases, levels, later_layers = biases - knots, np.ones(len(knots), int), []
    padded = np.pad(components, ((0, 0), (score_weights.shape[1], 0)))
    first = create_linear(np.vstack([weights, padded]), np.append(biases, -means))
    layers = nn.Sequential(first, Step(), *later_layers).requires_grad_(False)
    return layers, block_diag(levels.astype(float), np.eye(count))
