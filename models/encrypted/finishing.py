"""Compute the final weights from those of the last gradient step. This runs in plaintext."""

from dataclasses import dataclass
from functools import cached_property

from fairveil.models.data import EncodedDataset
from fairveil.models.linear.inputs import compute_norm_bound, transform_inputs
from fairveil.models.linear.logits import derive_logit_map, fit_logit_map
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.aggregator import GradientAggregator, create_plaintext_aggregator
from fairveil.models.quadratic.classes import (
    build_class_weights,
    compute_terms,
    decode_scores,
    fit_linear_scores,
    fit_score_change,
)
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.quadratic.shrinkage import add_step_fraction, select_step_fraction
from fairveil.models.quadratic.training import fit_moments
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights

MAX_CALIBRATION_ROW_COUNT = 20_000


@dataclass(frozen=True)
class TrainedHead:
    """The `weights` that the steps gave on `step_rows`, which are all or part of `train`.

    `aggregator` sums over `step_rows`. If it adds noise, no row may be read here.
    """

    weights: QuadraticWeights
    aggregator: GradientAggregator
    schema: Schema
    config: QuadraticConfig
    train: EncodedDataset
    step_rows: EncodedDataset
    held_out: EncodedDataset

    @property
    def is_noised(self) -> bool:
        return bool(self.aggregator.moment_noise_std)

    @cached_property
    def regression(self) -> MomentRegression:
        """The regression on `step_rows`."""
        return fit_moments(self.aggregator, self.schema)

    @cached_property
    def final_regression(self) -> MomentRegression:
        """The regression on all of `train`."""
        if len(self.step_rows) == len(self.train):
            return self.regression
        if self.schema.target.score_shape:
            x = transform_inputs(self.train.features, self.schema) * compute_norm_bound(self.schema)
            return MomentRegression.from_terms(self.schema, self.train, x).fit_prior_scale()
        rows = create_plaintext_aggregator(self.train, self.schema, [len(self.train)])
        return fit_moments(rows, self.schema)


def can_shrink(config: QuadraticConfig) -> bool:
    """Return whether the gradient steps start from a linear fit with the same fairness term."""
    has_same_term = config.penalty == "weighted" or not config.fairness_weight
    return config.epochs != 0 and config.precondition and has_same_term


def shrink_head(head: TrainedHead) -> tuple[QuadraticWeights, float | None]:
    """Return the weights for a label or an amount, and the step fraction if one was selected."""
    weights, config = head.weights, head.config
    if not (can_shrink(config) and len(head.held_out)) or head.is_noised:
        return weights, None
    fraction = select_step_fraction(weights, head.regression, config, head.held_out)
    final = add_step_fraction(weights, fraction, head.regression, head.final_regression, config)
    return final, fraction


def finish_class_head(head: TrainedHead) -> tuple[QuadraticWeights, float | None]:
    """Return weights with a logit for each class, and the step fraction if one was selected."""
    weights, config, regression, fraction = head.weights, head.config, head.final_regression, None
    coefficients = fit_linear_scores(regression, config)
    if head.is_noised:
        logit_map = derive_logit_map(regression, coefficients[HIDDEN_SIZE:-1])
        if config.epochs:
            coefficients = decode_scores(weights, regression, config)
        return build_class_weights(weights, coefficients, logit_map, head.schema), None
    if config.epochs:
        change, fraction = fit_score_change(
            weights, head.regression, config, head.step_rows, head.held_out
        )
        coefficients += fraction * change
    rows = head.train.sample_rows(MAX_CALIBRATION_ROW_COUNT)
    scores = compute_terms(weights, rows.features, head.schema) @ coefficients
    logit_map = fit_logit_map(scores, rows.target.compute_class_weights(rows.labels))
    return build_class_weights(weights, coefficients, logit_map, head.schema), fraction
