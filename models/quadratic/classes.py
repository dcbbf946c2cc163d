"""Turn a hidden layer that was trained on the classes' codes into a network with class logits.

A class's score is a least squares fit of its indicator to the hidden units and the features. Its
coefficients are an array [term, class], whose terms are those units, the features and a 1.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from fairveil.models.data import EncodedDataset
from fairveil.models.linear.inputs import compute_norm_bound, transform_inputs
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.quadratic.conversion import convert_linear_functions
from fairveil.models.quadratic.labels import build_class_codes
from fairveil.models.quadratic.shrinkage import minimize_step_objective
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights

HIDDEN_PRIOR_VARIANCE = 1e-3  # of a hidden unit's effect on a class's probability


@dataclass(frozen=True)
class _HiddenRegression(MomentRegression):
    """A `MomentRegression` whose rows are those of `compute_terms`."""

    def compute_prior(self) -> np.ndarray:
        return block_diag(HIDDEN_PRIOR_VARIANCE * np.eye(HIDDEN_SIZE), super().compute_prior())


def compute_terms(weights: QuadraticWeights, features: np.ndarray, schema: Schema) -> np.ndarray:
    """Return each row's hidden units, its features and a 1, as [row, term]."""
    x = transform_inputs(features, schema)
    return np.hstack([(x @ weights.w1) ** 2, compute_norm_bound(schema) * x])


def fit_linear_scores(regression: MomentRegression, config: QuadraticConfig) -> np.ndarray:
    """Return the coefficients of the linear fit, in which the hidden units have no weight."""
    linear = regression.fit_label(config.fairness, config.fairness_weight)
    return np.pad(linear, [(HIDDEN_SIZE, 0), (0, 0)])


def decode_scores(
    weights: QuadraticWeights, regression: MomentRegression, config: QuadraticConfig
) -> np.ndarray:
    """Return the coefficients closest to the linear fit whose mean code is `weights`' output.

    It reads no row, so it serves under ε.
    """
    codes, linear = (
        build_class_codes(regression.schema.target),
        fit_linear_scores(regression, config),
    )
    outputs = np.vstack([weights.w2, np.zeros((len(regression.mean), 2)), weights.bias])
    return linear + (outputs - linear @ codes) @ np.linalg.pinv(codes - codes.mean(axis=0))


def fit_score_change(
    weights: QuadraticWeights,
    regression: MomentRegression,
    config: QuadraticConfig,
    step_rows: EncodedDataset,
    held_out: EncodedDataset,
) -> tuple[np.ndarray, float]:
    """Fit the last layer to the moments of `step_rows`' terms, which are read without noise.

    Returns:
        The change to the coefficients of `regression`'s linear fit, and the fraction of that change
        which `held_out` supports.
    """
    schema = regression.schema
    joint = _HiddenRegression.from_terms(
        schema, step_rows, compute_terms(weights, step_rows.features, schema)
    )
    joint = replace(joint, prior_scale=regression.prior_scale)
    before = fit_linear_scores(regression, config)
    after = joint.fit_label(config.fairness, config.fairness_weight)
    if not len(held_out):
        return after - before, 1.0
    terms = compute_terms(weights, held_out.features, schema)
    fraction = minimize_step_objective(
        schema.target.compute_class_weights(held_out.labels),
        [terms @ coefficients for coefficients in (before, after)],
        [joint.moments[:, -1] @ coefficients for coefficients in (before, after)],
        regression,
        config,
    )
    return after - before, fraction


def build_class_weights(
    weights: QuadraticWeights, coefficients: np.ndarray, logit_map: np.ndarray, schema: Schema
) -> QuadraticWeights:
    """Return the network whose logits are (scores, 1)·`logit_map`.

    It has the hidden units that `coefficients` use, and two more for each class's linear term.
    """
    hidden, linear = np.split(coefficients, [HIDDEN_SIZE])
    is_used = hidden.any(axis=1)
    pairs = convert_linear_functions(linear, compute_norm_bound(schema))
    return QuadraticWeights(
        np.hstack([weights.w1[:, is_used], pairs.w1]),
        np.vstack([hidden[is_used], pairs.w2]) @ logit_map[:-1],
        logit_map[-1],
    )
