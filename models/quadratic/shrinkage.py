"""Keep only as much of the steps' change to the linear fit as held-out rows support.

Steps always lower the training error, also where they fit noise. So the final score is the linear
fit's plus a fraction of that change, and the fraction minimizes the objective on other rows.
"""

from collections.abc import Sequence

import numpy as np

from fairveil.models.data import EncodedDataset
from fairveil.models.linear.inputs import compute_norm_bound, transform_inputs
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.quadratic.conversion import (
    build_score_form,
    convert_linear_model,
    factorize_score_form,
)
from fairveil.models.quadratic.weights import QuadraticWeights

FRACTIONS = np.linspace(0, 1, 101)
AMPLE_ROW_COUNT = 3_000  # with fewer held-out rows, a gain is more often chance


def select_step_fraction(
    weights: QuadraticWeights,
    regression: MomentRegression,
    config: QuadraticConfig,
    held_out: EncodedDataset,
) -> float:
    """Return the fraction of the change from the fit of `regression` to `weights` that is best."""
    norm_bound, start = compute_norm_bound(regression.schema), _fit_linear(regression, config)
    x = transform_inputs(held_out.features, regression.schema)
    networks = start, weights
    return minimize_step_objective(
        held_out.labels[:, None],
        [np.diff(network.compute_outputs(x)) / 2 + 0.5 for network in networks],
        [
            np.tensordot(regression.moments, build_score_form(network, norm_bound))[:, None]
            for network in networks
        ],
        regression,
        config,
    )


def minimize_step_objective(
    labels: np.ndarray,
    scores: Sequence[np.ndarray],
    stratum_sums: Sequence[np.ndarray],
    regression: MomentRegression,
    config: QuadraticConfig,
) -> float:
    """Return the fraction of the change in scores that minimizes squared error plus fairness term.

    Both are quadratic in the scores, so the fraction does not depend on the labels' spread.

    Args:
        labels: The held-out rows' labels, as [row, score].
        scores: Their scores before the steps and after them, in the same shape.
        stratum_sums: The sums [stratum, score] of the training rows' scores, before and after.
        regression: The moments of those training rows.
        config: The criterion and the weight of the fairness term.
    """
    before, after = scores
    products = ((labels - before) * (after - before)).sum(axis=1)
    discount = np.clip(np.sqrt(AMPLE_ROW_COUNT / len(products)), 1, 2)  # in standard errors
    gain = products.mean() - discount * products.std() / np.sqrt(len(products))
    objectives = FRACTIONS**2 * ((after - before) ** 2).sum(axis=1).mean() - 2 * FRACTIONS * gain
    if config.fairness_weight:  # the term of `MomentRegression.fit_label`, on the training rows
        first, last = (
            regression.compute_group_means(sums, config.fairness) for sums in stratum_sums
        )
        for start, end in zip(first, last, strict=True):
            means = start + np.multiply.outer(FRACTIONS, end - start)
            objectives += config.fairness_weight / 4 * means.var(axis=1, ddof=1).sum(axis=1)
    return float(FRACTIONS[objectives.argmin()])


def add_step_fraction(
    weights: QuadraticWeights,
    fraction: float,
    regression: MomentRegression,
    final_regression: MomentRegression,
    config: QuadraticConfig,
) -> QuadraticWeights:
    """Add `fraction` of the change from `regression`'s fit to `weights` to the final linear fit."""
    final = _fit_linear(final_regression, config)
    if not fraction:
        return final
    if fraction == 1 and final_regression is regression:
        return weights
    networks = final, weights, _fit_linear(regression, config)
    base, after, before = (
        build_score_form(network, compute_norm_bound(regression.schema)) for network in networks
    )
    return factorize_score_form(base + fraction * (after - before), final_regression)


def _fit_linear(regression: MomentRegression, config: QuadraticConfig) -> QuadraticWeights:
    coefficients = regression.fit_label(config.fairness, config.fairness_weight)
    return convert_linear_model(coefficients, compute_norm_bound(regression.schema))
