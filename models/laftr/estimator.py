"""LAFTR as a scikit-learn classifier, regressor and transformer."""

from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fairveil.core.errors import UserError
from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairEstimator
from fairveil.models.classifier import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.adjustment import ADJUSTMENT_FRACTION
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.fairness.shifts import get_unshifted
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.losses import LossMeter
from fairveil.models.laftr.quantization import QuantizerReleases, fit_quantizer
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.linear.networks import build_input_adjustment, build_linear_encoder
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import Network
from fairveil.models.regressor import FairRegressor

_LINEAR_FAIRNESS_SCALE = 8  # the head's λ that closes a gap about as γ = 1 does
_MIN_SPARSE_RATIO = 5  # the features per column from which a sparse first layer is faster
_SEED_STRIDE = 2**32 // 100  # the difference between the seeds of the adequacy rule's attempts


@declare_parameters
class LAFTREstimator(LAFTRConfig, ClassNamePrefixFeaturesOutMixin, TransformerMixin, FairEstimator):
    """The fit and the representation of the `laftr` method, for every kind of target."""

    def fit_predictor(
        self, config: LAFTRConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Train the networks, or fit a linear model if rows × ε is too small for DP-SGD.

        The arguments and the result are those of `FairEstimator.fit_predictor`.
        """
        row_count, budgets = train.public_row_count, context.budgets
        config = config.account_for_noise(budgets.training.noise_factor)
        if config.uses_moments_alone(row_count):
            return _fit_linear_model(config, train, context)
        task = train.target.task
        defaults, config = config.get_defaults(row_count, task), config.resolve(row_count, task)
        attempt_count, metrics = config.adequacy_tries or 1, {}
        if config.has_bound:
            adjustment_sums = budgets.training.reserve(fraction=ADJUSTMENT_FRACTION)
        mechanisms = LAFTRMechanisms.from_budget(budgets.training, config, attempt_count)
        if config.adequacy_tries:
            adequacy_sums = budgets.validation.reserve(steps=attempt_count)
        # Sparsity is decided from the schema, which is public under privacy. Each column has one or
        # two nonzero features.
        is_sparse = 0 < _MIN_SPARSE_RATIO * len(context.schema.columns) <= train.features.shape[1]
        loss_rows = {
            "train": budgets.training.filter_exact_rows(train),
            "validation": budgets.validation.filter_exact_rows(context.validation),
        }
        for attempt in range(attempt_count):
            seed = context.seed + _SEED_STRIDE * attempt
            trainer = LAFTRTrainer(
                train,
                config,
                seed,
                mechanisms,
                context.device,
                context.schema.build_ramp_basis(),
                context.threshold,
                is_sparse=is_sparse,
            )
            meter = LossMeter(trainer, loss_rows if context.on_epoch else {})
            for _ in trainer.train_epochs():
                if context.on_epoch:
                    context.on_epoch(meter.compute_losses(), trainer.predict_decisions)
            network = trainer.export_network()
            if config.adequacy_tries:
                predictions = network.predict(context.validation.features)
                counts = BINARY_METRICS.release_counts(
                    predictions, context.validation, adequacy_sums
                )
                is_adequate = _is_adequate(counts, config.adequacy_gap)
                metrics = {"tries": attempt + 1.0, "adequate": float(is_adequate)}
                if is_adequate:
                    break
        adjustment = None
        if config.has_bound:
            adjustment = build_input_adjustment(
                network, MomentRegression.from_rows(context.schema, train, adjustment_sums)
            )
        return FitResult(network, adjustment, metrics, defaults)

    def transform(self, X: Any) -> np.ndarray:
        """Compute each row's latent representation, without reading its group.

        With fairness on, column 0 is the level of the model's score or amount, or the index of its
        predicted class. The next columns are 0 or 1. As many of them are kept as `max_leak_auc`
        allows, and the others are all zero.

        Args:
            X: The rows, with the columns that `fit` received.

        Returns:
            An array of shape [rows, `latent`]. Without fairness, it is the encoder's output.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns differ from those in `fit`, or a value cannot be read.
        """
        features = self._compute_features(X)
        return cast(Network, get_unshifted(self.predictor_.base)).compute_representation(features)

    def _fit(self, config: Self, train: EncodedDataset, context: FitContext) -> None:
        """Fit the model, and then its representation, which depends on the final decisions."""
        limit = config.get_max_leak_auc()
        if limit < 1 and train.group_count < 2:
            raise UserError(f"max_leak_auc={limit:g} requires sensitive_features.")
        releases = QuantizerReleases.reserve(context.budgets) if limit < 1 else None
        super()._fit(config, train, context)
        self.resolved_parameters_["max_leak_auc"] = limit
        self.config_ = self.config_.copy_with(max_leak_auc=limit)
        if limit < 1:
            # A failed fit must not leave a model that publishes the encoder's output.
            predictor = self.__dict__.pop("predictor_")
            self.predictor_, leak_auc = fit_quantizer(
                predictor,
                train,
                context.schema,
                releases,
                max_leak_auc=limit,
                width=config.latent,
            )
            self.fit_metrics_ |= {"leak_auc": leak_auc} if leak_auc else {}

    @property
    def _n_features_out(self) -> int:
        return self.config_.latent


@declare_parameters
class LAFTRClassifier(LAFTREstimator, FairClassifier):
    """An encoder and a classifier, trained against an adversary that predicts the group.

    This is LAFTR (Madras et al., 2018). It minimizes α·CE(label) + β·MSE(features) − γ·CE(group).
    With `epsilon`, it is trained by DP-SGD. A hyperparameter that is None gets a default from the
    row count, ε and the other hyperparameters, and `config_` holds the values that were used. It
    also takes the arguments of `FairClassifier`.

    Args:
        fairness: The criterion: "parity", "opportunity" or, for two labels, "odds".
        fairness_weight: γ. By default 4, or 0 if a bound is set. 0 trains no adversary.
        max_gap: The largest gap between the groups' rates, or one for each attribute.
        min_ratio: The smallest ratio of the lowest to the highest selection rate among the groups.
        confidence: The probability with which those bounds hold on new rows.
        epsilon: The ε of differential privacy for each row. None gives no guarantee.
        delta: The δ of that guarantee. By default 1e-5, or 0.5 / rows if that is smaller.
        classifier_weight: α, the weight of the label's loss.
        reconstruction_weight: β, the weight of the reconstruction loss. 0 trains no decoder.
        decision_weight: The strength of the adversary on decisions, divided by γ. 0 omits it.
        warmup: The fraction of the steps over which γ rises from 0.
        latent: The width of the representation that `transform` returns, and of the encoder's.
        max_leak_auc: A limit on the AUC with which an attacker predicts the group from `transform`.
            By default 0.58 at γ = 4, lower with more fairness, and 1 without fairness. With 1,
            `transform` returns the encoder's output, as in the papers.
        encoder: The encoder's hidden layers, as depth and width such as "2x32", or "none".
        classifier: The classifier's hidden layers, in the same form.
        adversary: The adversary's hidden layers, in the same form.
        decoder: The decoder's hidden layers, in the same form.
        epochs: The number of passes over the training rows.
        batch_size: The most rows in a batch, or "full". With `epsilon`, it bounds the mean size.
        optimizer: "nadam", "adam" or "sgd".
        learning_rate: The initial learning rate of the encoder, the classifier and the decoder.
        adversary_learning_rate: The initial learning rate of the adversary.
        momentum: The momentum of SGD, or β₁ of Adam and NAdam.
        decay_power: The learning rates fall as (1 − progress) to this power. 0 keeps them constant.
        weight_decay: The weight decay of the encoder, the classifier and the decoder.
        adversary_weight_decay: The weight decay of the adversary.
        batch_clip: Without `epsilon`, a bound on the norm of a batch's mean gradient. 0 sets none.
        adequacy_tries: The most fits to try until one is adequate on the validation rows: it has
            not collapsed, its accuracy is over 0.5, and its gaps are within `adequacy_gap`. It
            applies to two labels alone.
        adequacy_gap: The largest `dp_gap` and `eo_gap_sum` of an adequate fit.
        clip: With `epsilon`, a bound on the norm of a row's gradient for all but the adversary.
        adversary_clip: With `epsilon`, a bound on the norm of a row's gradient for the adversary.
        reversal_clip: With `epsilon`, a bound on the adversary's term in a row's gradient of the
            representation. 0 sets none.
        private_adversary: Whether `epsilon` also applies to the adversary. False is a variant from
            Eponeshnikov et al. (2023), which has no guarantee.
    """


@declare_parameters
class LAFTRRegressor(LAFTREstimator, FairRegressor):
    """An encoder and a regressor, trained against an adversary that predicts the group.

    The label's loss is the squared error, and `fairness_weight` makes the groups' distributions of
    predictions alike. It takes the arguments of `LAFTRClassifier` and of `FairRegressor`, except
    for `adequacy_tries`. `fairness` must be "parity".
    """


def _fit_linear_model(config: LAFTRConfig, train: EncodedDataset, context: FitContext) -> FitResult:
    sums = context.budgets.training.reserve()
    regression = MomentRegression.from_rows(context.schema, train, sums)
    weight = _LINEAR_FAIRNESS_SCALE * config.fairness_weight
    coefficients = regression.fit_label(config.fairness, weight)
    network = build_linear_encoder(coefficients, context.schema, config.latent)
    if context.on_epoch:
        rule = DecisionRule(context.threshold)

        def decide(features: np.ndarray) -> Any:
            decisions, scores = rule.convert(network.predict(features))
            return scores if train.target.task == "regression" else decisions

        context.on_epoch({}, decide)
    return FitResult(network, build_input_adjustment(network, regression))


def _is_adequate(counts: np.ndarray, max_gap: float) -> bool:
    """Return whether validation `counts` pass the adequacy rule of Eponeshnikov et al.

    Unlike in the paper, a collapsed model does not pass.
    """
    metrics = BINARY_METRICS.compute_metrics(counts)
    is_fair = max(metrics["dp_gap"], metrics["eo_gap_sum"]) <= max_gap
    return not BINARY_METRICS.is_collapsed(counts) and metrics["accuracy"] > 0.5 and is_fair
