"""The head of Franco et al. as a scikit-learn classifier and regressor."""

from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from fairveil.core.errors import UserError, format_setting
from fairveil.core.settings import declare_parameters
from fairveil.core.system.progress import create_progress_bar
from fairveil.models.base import FairEstimator
from fairveil.models.ckks.layout import get_batch_sizes
from fairveil.models.ckks.parameters import SLOT_COUNT
from fairveil.models.classifier import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.encrypted.config import EncryptedConfig
from fairveil.models.encrypted.finishing import (
    TrainedHead,
    can_shrink,
    finish_class_head,
    shrink_head,
)
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.linear.inputs import (
    compute_feature_means,
    compute_norm_bound,
    transform_inputs,
)
from fairveil.models.linear.networks import build_input_adjustment
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.aggregator import (
    GradientAggregator,
    create_plaintext_aggregator,
)
from fairveil.models.quadratic.classes import compute_terms, decode_scores
from fairveil.models.quadratic.conversion import build_adjustment, build_network
from fairveil.models.quadratic.dp_aggregator import protect_aggregator
from fairveil.models.quadratic.labels import encode_outputs
from fairveil.models.quadratic.replay import ReplayAggregator
from fairveil.models.quadratic.training import count_hidden_inputs, fit_moments, train_network
from fairveil.models.quadratic.weights import QuadraticWeights
from fairveil.models.regressor import FairRegressor
from fairveil.models.target import BINARY_TARGET, BinaryTarget

HELD_OUT_FRACTION = 0.15
MAX_LOSS = 1  # the loss of predicting the wrong label for every row


@declare_parameters
class EncryptedEstimator(EncryptedConfig, FairEstimator):
    """The fit of the `encrypted` method, for every kind of target."""

    def fit_predictor(
        self, config: EncryptedConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Train the network. See `FairEstimator.fit_predictor`."""
        schema, budgets = context.schema, context.budgets
        step_rows, held_out = _hold_out_rows(config, train, context)
        aggregator = context.aggregator or _encrypt_rows(config, step_rows, schema)
        batch_sizes, has_cluster_noise = aggregator.batch_sizes, bool(aggregator.moment_noise_std)
        epoch_count = config.get_epoch_count(
            len(batch_sizes),
            None if train.public_row_count else sum(batch_sizes),
            has_cluster_noise=has_cluster_noise,
        )
        aggregator = aggregator.with_epoch_count(epoch_count)
        constant = 1 / compute_norm_bound(schema)
        aggregator = protect_aggregator(
            aggregator, constant, epoch_count, budgets.training, schema.target
        )
        aggregator = ReplayAggregator(aggregator, context.recorder)
        input_count = count_hidden_inputs(aggregator, config)
        resolved = {
            "epochs": epoch_count,
            "batch_size": config.batch_size or (max(batch_sizes) if batch_sizes[1:] else "full"),
            "hidden_inputs": input_count
            if epoch_count and input_count < schema.feature_count
            else "all",
        }
        config, metrics = config.copy_with(**resolved), {}
        weights = _train_weights(config, aggregator, train, context)
        if config.encryption == "ckks":
            metrics["encrypted_steps"] = float(epoch_count * len(batch_sizes))

        head = TrainedHead(weights, aggregator, schema, config, train, step_rows, held_out)
        weights, fraction = (
            finish_class_head(head) if schema.target.score_shape else shrink_head(head)
        )
        if fraction is not None:
            metrics["retained_step_fraction"] = fraction
        network, adjustment, base_rate, means = build_network(weights, schema), None, None, None
        if config.has_bound and isinstance(schema.target, BinaryTarget):
            adjustment = build_adjustment(weights, head.regression)
        elif config.has_bound:
            adjustment = build_input_adjustment(network, head.regression)
        if not train.public_row_count and (config.precondition or config.fairness_weight):
            sizes = aggregator.aggregate_moments()[:, -1, -1]
            base_rate = float(BINARY_TARGET.select_positive(sizes).sum() / sizes.sum())
        if config.precondition or config.fairness_weight or config.has_bound:
            means = compute_feature_means(aggregator.aggregate_moments(), schema)
        return FitResult(network, adjustment, metrics, resolved, base_rate, means)


@declare_parameters
class EncryptedClassifier(EncryptedEstimator, FairClassifier):
    """A quadratic network whose gradient steps run on CKKS ciphertexts, with a fairness term.

    `fit` starts from a linear fit to the rows' moments, which it computes in plaintext. For the
    steps it generates keys, encrypts the rows and trains in this process, without Ray. The keys are
    then discarded, and the model is plaintext. With no steps, nothing is encrypted.

    For several classes, the steps train the hidden layer on a code of two numbers for each class.
    The last layer is then fitted in plaintext, to the moments of that layer and of the features.

    It also takes the arguments of `FairClassifier`.

    Args:
        fairness: The criterion: "parity", "opportunity" or "odds".
        fairness_weight: The weight λ of the fairness term. It is 3, or 0 under a bound.
        penalty: The form of that term: "weighted", "literal", "preactivation" or "decisions".
        max_gap: The largest gap between groups that the decisions may have.
        min_ratio: The smallest ratio of two groups' selection rates that they may have.
        confidence: The probability with which those bounds hold on new rows.
        epsilon: The ε of differential privacy for each row. None adds no noise.
        delta: The δ of that guarantee. It is 1e-5, or less for a large table.
        encryption: "ckks", or "none" for the same steps in plaintext.
        workers: The number of threads. By default it is that of the cores.
        batch_size: The most rows in a step, or "full". By default it is about 4,096.
        epochs: The passes over the rows. By default they give about 24 steps, or none under ε.
        hidden_inputs: How many combinations of features the hidden layer reads, or "all". By
            default it grows with the square root of the number of rows.
        optimizer: "adam" with a linear decay, or "sgd" at a constant rate.
        learning_rate: The optimizer's rate.
        precondition: Whether to whiten the features and start from the linear fit.
        curvature_decay: The ridge on the products of inputs.

    Attributes:
        fit_metrics_: `encrypted_steps` is the number of steps that ran on ciphertexts, and
            `retained_step_fraction` is how much of their change to the linear fit the model keeps.
    """


@declare_parameters
class EncryptedRegressor(EncryptedEstimator, FairRegressor):
    """A quadratic network for an amount, whose gradient steps run on CKKS ciphertexts.

    Its fairness term compares the groups' means, and `max_gap` bounds the distance between their
    distributions. It takes the arguments of `EncryptedClassifier` and of `FairRegressor`.
    """


def _hold_out_rows(
    config: EncryptedConfig, train: EncodedDataset, context: FitContext
) -> tuple[EncodedDataset, EncodedDataset]:
    """Return the rows that the steps train on, and those that tell whether the steps helped.

    The latter are the validation rows. With none, they are a fraction of the shuffled `train`.
    """
    if len(context.validation) or context.aggregator or not can_shrink(config):
        return train, context.budgets.validation.filter_exact_rows(context.validation)
    count = int(HELD_OUT_FRACTION * len(context.budgets.training.filter_exact_rows(train)))
    if not count:
        return train, train[:0]
    # Each stratum's last row stays, so that the steps have every group's labels.
    is_held_out = (np.arange(len(train)) < count) & pd.Index(train.stratum_ids).duplicated("last")
    return train[~is_held_out], train[is_held_out]


def _encrypt_rows(
    config: EncryptedConfig, train: EncodedDataset, schema: Schema
) -> GradientAggregator:
    """Encrypt `train` in this process, unless the fit is in plaintext mode or takes no step."""
    config.validate_shape(*train.features.shape)
    row_count = train.public_row_count
    batch_sizes = get_batch_sizes(row_count, config.get_batch_count(row_count))
    rows = create_plaintext_aggregator(train, schema, batch_sizes)
    options = config.get_encryption_options(len(rows.x), rows.width - 1)
    if not (options and options.epoch_count):
        return rows
    from fairveil.models.encrypted.local import create_local_key_holder  # SEAL is slow to import

    return create_local_key_holder(rows, schema, options, config.device)


def _train_weights(
    config: EncryptedConfig,
    aggregator: GradientAggregator,
    train: EncodedDataset,
    context: FitContext,
) -> QuadraticWeights:
    """Run the epochs, report each to `context.on_epoch`, and raise `UserError` on divergence."""
    schema, step_count = context.schema, config.epochs * len(aggregator.batch_sizes)
    monitored = context.budgets.validation.filter_exact_rows(context.validation)
    if not (len(monitored) or context.on_epoch):  # training rows then detect divergence
        monitored = context.budgets.training.filter_exact_rows(train)[:SLOT_COUNT]
    x, target = transform_inputs(monitored.features, schema), schema.target
    expected = encode_outputs(target, monitored.labels)
    hint = f"Lower {format_setting('method.learning_rate')} from {config.learning_rate:g}."

    get_regression = cache(partial(fit_moments, aggregator, schema))

    def decide(features: np.ndarray) -> np.ndarray:
        if target.score_shape:
            coefficients = decode_scores(epoch.weights, get_regression(), config)
            return (compute_terms(epoch.weights, features, schema) @ coefficients).argmax(axis=1)
        inputs = x if features is monitored.features else transform_inputs(features, schema)
        margins = np.diff(epoch.weights.compute_outputs(inputs))[:, 0]
        if isinstance(target, BinaryTarget):
            return margins > 2 * context.threshold - 1
        return ((1 + margins) / 2).clip(0, 1)

    # A study shows its own progress, by the epochs.
    bar = nullcontext() if context.on_epoch else create_progress_bar("Training", step_count, "step")
    try:
        # Between the steps, idle BLAS threads would spin on the cores that the workers need.
        with bar as progress, threadpool_limits(1):
            on_step = progress.update if progress else lambda: None
            for epoch in train_network(aggregator, schema, config, context.seed, on_step):
                metrics = {"gradient_norm": epoch.gradient_norm, "fairness_term": epoch.penalty}
                if len(x):
                    errors = epoch.weights.compute_outputs(x) - expected
                    metrics["validation_loss"] = float(np.mean(errors**2))
                if context.on_epoch:
                    context.on_epoch(metrics, decide)
    except OverflowError as error:
        raise UserError(f"training diverged: {error}. {hint}") from None
    if (loss := metrics.get("validation_loss", 0)) > MAX_LOSS and not aggregator.moment_noise_std:
        raise UserError(f"training diverged, to a loss of {loss:.3g}. {hint}")
    return epoch.weights
