"""Keep only as much of the steps' change to the linear fit as chance does not explain.

Steps always lower the training error, also where they fit noise. Mallows' Cp says by how much: by
about the error's variance for each degree of freedom. The network is moved back toward the linear
fit in proportion to that part of its gain, as James and Stein's estimator does.
"""

from typing import NamedTuple

import numpy as np

from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.linear.inputs import compute_norm_bound
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.quadratic.aggregator import GradientAggregator
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.quadratic.conversion import (
    build_score_form,
    convert_linear_model,
    factorize_score_form,
)
from fairveil.models.quadratic.weights import QuadraticWeights
from fairveil.models.target import BINARY_TARGET

# The degrees of freedom that held-out rows showed: for each product of two inputs, or for each
# step if that is fewer. The ridge on the products lowers both.
FREEDOM_PER_PRODUCT, FREEDOM_PER_STEP, FREEDOM_DECAY = 0.45, 6.5, 4
# The best multiple of the change if none of its gain were chance. The ridge makes it exceed 1.
MAX_GAIN_FACTOR = 1.3


class ShrunkWeights(NamedTuple):
    weights: QuadraticWeights
    retained_fraction: float  # of the steps' change to the linear fit


def shrink_to_linear_fit(
    weights: QuadraticWeights,
    rows: GradientAggregator,
    regression: MomentRegression,
    config: QuadraticConfig,
    input_count: int,
) -> ShrunkWeights:
    """Blend the trained `weights` with the fair linear fit.

    Args:
        weights: The result of `config.epochs` epochs, with `input_count` hidden inputs.
        rows: The exact sums over the training rows, which are read once more.
        regression: The fit to the exact moments of those rows.
        config: The hyperparameters of the steps.
        input_count: The number of inputs that the hidden layer read.
    """
    norm_bound = compute_norm_bound(regression.schema)
    linear = regression.fit_label(config.fairness, config.fairness_weight)
    start = convert_linear_model(linear, norm_bound)
    forms = [build_score_form(network, norm_bound) for network in (start, weights)]
    total = regression.moments.sum(axis=0)
    positives = BINARY_TARGET.select_positive(regression.moments).sum(axis=0)[-1]
    linear_error = linear @ total @ linear - 2 * linear @ positives + positives[-1]
    gain = (linear_error - _sum_squared_errors(weights, rows, regression)) / regression.row_count
    linear_term, network_term = (_compute_fairness_term(form, regression, config) for form in forms)
    gain += linear_term - network_term
    step_count, base_rate = config.epochs * len(rows.batch_sizes), positives[-1] / total[-1, -1]
    freedom = min(FREEDOM_PER_PRODUCT * input_count**2 / 2, FREEDOM_PER_STEP * step_count)
    freedom /= 1 + FREEDOM_DECAY * config.curvature_decay * input_count**2 / regression.row_count
    freedom /= np.sqrt(max(4 * base_rate * (1 - base_rate), 0.01))  # a rare label overfits more
    chance_gain = (2 - 1 / MAX_GAIN_FACTOR) * freedom * linear_error / regression.row_count**2
    if gain <= chance_gain:
        return ShrunkWeights(start, 0.0)
    if (fraction := MAX_GAIN_FACTOR * (1 - chance_gain / gain)) >= 1:
        return ShrunkWeights(weights, 1.0)
    blend = (1 - fraction) * forms[0] + fraction * forms[1]
    return ShrunkWeights(factorize_score_form(blend, regression), float(fraction))


def _sum_squared_errors(
    weights: QuadraticWeights, rows: GradientAggregator, regression: MomentRegression
) -> float:
    """Return Σ δ², as the mean of the two outputs, from Σ δ·output − Σ δ·label."""
    batches = [rows.aggregate_batch(weights, index) for index in range(len(rows.batch_sizes))]
    products, errors = (sum(sums[part] for sums in batches) for part in range(2))
    with_outputs = (
        np.einsum("kjh,jh,hk->", products, weights.w1, weights.w2) + weights.bias @ errors
    )
    by_label = BINARY_TARGET.unstack_strata(regression.moments).sum(axis=0)
    w1 = weights.w1 / compute_norm_bound(regression.schema)
    outputs = np.einsum("kih,ih,hk->", by_label @ w1, w1, weights.w2)
    return float(with_outputs - outputs - (weights.bias - 1) @ by_label[:, -1, -1]) / 2


def _compute_fairness_term(
    form: np.ndarray, regression: MomentRegression, config: QuadraticConfig
) -> float:
    """Return the fairness term of `MomentRegression.fit_label` for the score xᵀ·`form`·x."""
    if not config.fairness_weight:
        return 0.0
    moments = regression.moments[: BINARY_TARGET.count_strata(regression.group_count)]
    comparisons = build_comparisons(config.fairness, regression.group_count)
    means = comparisons @ np.tensordot(moments, form) / (comparisons @ moments[:, -1, -1])
    return config.fairness_weight / 4 * float(means.var(axis=-1, ddof=1).sum())
