"""Integrated gradients of a fitted network's score (Sundararajan et al., 2017), in NumPy."""

import numpy as np

from fairveil.models.data import MIN_THRESHOLD
from fairveil.models.nn.array_network import NEGATIVE_SLOPE, ArrayNetwork, LayerName

BATCH_SIZE = 1024  # a product of rows and steps that fits in the CPU's cache

# A name, and the weight and bias of a linear layer.
_Layer = tuple[LayerName, tuple[np.ndarray, ...]]


def compute_integrated_gradients(
    network: ArrayNetwork, rows: np.ndarray, baseline: np.ndarray, step_count: int
) -> np.ndarray:
    """Return each feature's contribution to score(row) − score(baseline), as [row, feature].

    The score is not clipped to [0, 1], and the integral is by Gauss–Legendre quadrature. The first
    layer and the shift are linear, so each step starts from their outputs.
    """
    (_, first), *layers = _list_layers(network, "encoder", "classifier")
    inputs = [first, *(parameters for _, parameters in _list_layers(network, "shift"))]
    weight, bias = (np.concatenate(arrays).astype(float) for arrays in zip(*inputs, strict=True))
    nodes, node_weights = np.polynomial.legendre.leggauss(step_count)
    origin, fractions = weight @ baseline + bias, (nodes[:, None, None] + 1) / 2
    attributions, batch_size = np.empty(rows.shape), max(1, BATCH_SIZE // step_count)
    for start in range(0, len(rows), batch_size):
        change = rows[start : start + batch_size] - baseline
        path = (origin + fractions * (change @ weight.T)).reshape(-1, len(origin))
        gradients = _compute_score_gradients(layers, *np.split(path, [len(first[1])], axis=1))
        mean = (node_weights / 2 @ gradients.reshape(step_count, -1)).reshape(len(change), -1)
        np.multiply(change, mean @ weight, out=attributions[start : start + batch_size])
    return attributions


def _list_layers(network: ArrayNetwork, *parts: str) -> list[_Layer]:
    return [
        (name, network.get_parameters(part, index) if name == "linear" else ())
        for part in parts
        for index, name in enumerate(network.layer_names.get(part, []))
    ]


def _compute_score_gradients(layers: list[_Layer], x: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return each row's gradient of the score with respect to `x`, followed by that to `shift`.

    `x` is the input of `layers`. `shift` has one column or none.
    """
    factors = []  # a linear layer's weight, or an activation's derivative
    for name, parameters in layers:
        if name == "linear":
            factor, bias = parameters
            x = x @ factor.T + bias
        elif name == "square":
            factor, x = 2 * x, x * x
        else:
            factor = np.maximum(x > 0, NEGATIVE_SLOPE)
            x = x * factor
        factors.append((name, factor))
    unclipped = 0.5 - shift
    thresholds = unclipped.clip(MIN_THRESHOLD, 1 - MIN_THRESHOLD)
    if x.shape[1] == 1:
        logits = x - np.log(thresholds / (1 - thresholds)).sum(axis=1, keepdims=True)
        gradients = (1 - np.tanh(logits / 2) ** 2) / 4
    else:
        gradients = np.tile([-0.5, 0.5], (len(x), 1))
    shift_gradients = gradients.sum(axis=1, keepdims=True) * (
        (thresholds == unclipped) / (thresholds * (1 - thresholds))
    )
    for name, factor in reversed(factors):
        gradients = gradients @ factor if name == "linear" else gradients * factor
    return np.hstack([gradients, shift_gradients])
