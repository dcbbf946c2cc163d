"""The head of Franco et al. as a scikit-learn classifier."""

import numpy as np

from fairveil.core.errors import UserError, format_setting
from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairClassifier
from fairveil.models.ckks.layout import get_batch_sizes
from fairveil.models.ckks.parameters import SLOT_COUNT
from fairveil.models.data import EncodedDataset
from fairveil.models.encrypted.config import EncryptedConfig, is_wide_table
from fairveil.models.encrypted.local import create_local_key_holder
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.linear.inputs import compute_norm_bound, transform_inputs
from fairveil.models.quadratic.aggregator import GradientAggregator, create_plaintext_aggregator
from fairveil.models.quadratic.conversion import build_adjustment, build_network
from fairveil.models.quadratic.dp_aggregator import protect_aggregator
from fairveil.models.quadratic.replay import ReplayAggregator
from fairveil.models.quadratic.training import fit_moments, train_network
from fairveil.models.target import BINARY_TARGET

MAX_LOSS = 1  # the loss of predicting the wrong label for every row


@declare_parameters
class EncryptedClassifier(EncryptedConfig, FairClassifier):
    """A quadratic network, trained on CKKS ciphertexts with a fairness term.

    `fit` generates keys, encrypts the rows and trains in this process, without Ray. There,
    `workers` is the number of threads. The keys are then discarded, and the model is plaintext.
    Its arguments are the `method` keys of `kind: encrypted`, and those of `FairClassifier`.
    """

    def fit_predictor(
        self, config: EncryptedConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        schema, norm_bound = context.schema, compute_norm_bound(context.schema)
        aggregator = context.aggregator or _create_aggregator(config, train, context)
        batch_sizes = aggregator.batch_sizes
        epoch_count = config.get_epoch_count(
            len(batch_sizes),
            is_wide=is_wide_table(sum(batch_sizes), schema.feature_count),
            has_cluster_noise=bool(aggregator.moment_noise_std),
        )
        aggregator = aggregator.with_epoch_count(epoch_count)
        resolved = {
            "epochs": epoch_count,
            "batch_size": config.batch_size or (max(batch_sizes) if batch_sizes[1:] else "full"),
        }
        aggregator = protect_aggregator(
            aggregator, 1 / norm_bound, epoch_count, context.budgets.training
        )
        aggregator = ReplayAggregator(aggregator, context.recorder)
        monitored = context.budgets.validation.filter_exact_rows(context.validation)
        if not (len(monitored) or context.on_epoch):  # training rows then detect divergence
            monitored = context.budgets.training.filter_exact_rows(train)[:SLOT_COUNT]
        x, targets = transform_inputs(monitored.features, schema), np.eye(2)[monitored.labels]
        hint = f"Lower {format_setting('method.learning_rate')} from {config.learning_rate:g}."

        def decide(features: np.ndarray) -> np.ndarray:
            inputs = x if features is monitored.features else transform_inputs(features, schema)
            return np.diff(epoch.weights.compute_outputs(inputs))[:, 0] > 2 * context.threshold - 1

        try:
            for epoch in train_network(
                aggregator, schema, config.copy_with(**resolved), context.seed
            ):
                metrics = {"gradient_norm": epoch.gradient_norm, "fairness_term": epoch.penalty}
                if len(x):
                    metrics["validation_loss"] = float(
                        np.mean((epoch.weights.compute_outputs(x) - targets) ** 2)
                    )
                if context.on_epoch:
                    context.on_epoch(metrics, decide)
        except OverflowError as error:
            raise UserError(f"training diverged: {error}. {hint}") from None
        if (
            loss := metrics.get("validation_loss", 0)
        ) > MAX_LOSS and not aggregator.moment_noise_std:
            raise UserError(f"training diverged, to a loss of {loss:.3g}. {hint}")
        adjustment = (
            build_adjustment(epoch.weights, fit_moments(aggregator, schema))
            if config.has_bound
            else None
        )
        base_rate = None
        if not len(train) and (config.precondition or config.fairness_weight):
            sizes = aggregator.aggregate_moments()[:, -1, -1]
            base_rate = float(BINARY_TARGET.select_positive(sizes).sum() / sizes.sum())
        network = build_network(epoch.weights, schema)
        return FitResult(network, adjustment, resolved=resolved, base_rate=base_rate)


def _create_aggregator(
    config: EncryptedConfig, train: EncodedDataset, context: FitContext
) -> GradientAggregator:
    config.validate_shape(*train.features.shape)
    row_count = train.public_row_count
    batch_sizes = get_batch_sizes(row_count, config.get_batch_count(row_count))
    rows = create_plaintext_aggregator(train, context.schema, batch_sizes)
    if config.encryption == "none":
        return rows
    return create_local_key_holder(rows, config.workers, config.device)
