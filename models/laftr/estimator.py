"""LAFTR as a scikit-learn classifier and transformer."""

from typing import Any, cast

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.metrics import compute_metrics, is_collapsed
from fairveil.models.fairness.scorer import release_confusion_matrices
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.linear.networks import build_input_adjustment, build_linear_encoder
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import Network

ADJUSTMENT_FRACTION = 0.1  # of the privacy budget, under `max_gap`
_LINEAR_FAIRNESS_SCALE = 8  # the head's λ that closes a gap about as γ = 1 does
_MIN_SPARSE_RATIO = 5  # features a column, from which a sparse first layer is the faster one
_SEED_STRIDE = 2**32 // 100  # between the attempts of the adequacy rule


@declare_parameters
class LAFTRClassifier(
    LAFTRConfig, ClassNamePrefixFeaturesOutMixin, TransformerMixin, FairClassifier
):
    """An encoder and a classifier, trained against an adversary that predicts the group.

    With `epsilon`, it is trained by DP-SGD. Its arguments are the `method` keys of `kind: laftr`,
    and those of `FairClassifier`.
    """

    def fit_predictor(
        self, config: LAFTRConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        row_count, budgets = train.public_row_count, context.budgets
        if config.uses_moments_alone(row_count):
            return _fit_linear_model(config, train, context)
        defaults, config = config.get_defaults(row_count), config.resolve(row_count)
        attempt_count, metrics = config.adequacy_tries or 1, {}
        if config.has_bound:
            adjustment_sums = budgets.training.reserve(fraction=ADJUSTMENT_FRACTION)
        mechanisms = LAFTRMechanisms.from_budget(budgets.training, config, attempt_count)
        if config.adequacy_tries:
            adequacy_sums = budgets.validation.reserve(steps=attempt_count)
        # By the schema, which is public under privacy: a column has one or two nonzero features.
        is_sparse = 0 < _MIN_SPARSE_RATIO * len(context.schema.columns) <= train.features.shape[1]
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
            for _ in trainer.train_epochs():
                if context.on_epoch:
                    context.on_epoch({}, trainer.predict_decisions)
            network = trainer.export_network()
            if config.adequacy_tries:
                decisions = network.predict(context.validation.features).decisions
                counts = release_confusion_matrices(decisions, context.validation, adequacy_sums)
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
        """The latent representation: [rows, `latent`]."""
        features = self._compute_features(X)
        return cast(Network, self.predictor_.base).compute_representation(features)

    @property
    def _n_features_out(self) -> int:
        return self.config_.latent


def _fit_linear_model(config: LAFTRConfig, train: EncodedDataset, context: FitContext) -> FitResult:
    sums = context.budgets.training.reserve()
    regression = MomentRegression.from_rows(context.schema, train, sums)
    weight = _LINEAR_FAIRNESS_SCALE * config.fairness_weight
    coefficients = regression.fit_label(config.fairness, weight)
    network = build_linear_encoder(coefficients, context.schema, config.latent)
    if context.on_epoch:
        rule = DecisionRule(context.threshold)
        context.on_epoch({}, lambda rows: rule.convert(network.predict(rows)).decisions)
    return FitResult(network, build_input_adjustment(network, regression))


def _is_adequate(counts: np.ndarray, max_gap: float) -> bool:
    """The adequacy rule of Eponeshnikov et al., which a collapsed model does not pass here."""
    metrics = compute_metrics(counts)
    is_fair = max(metrics["dp_gap"], metrics["eo_gap_sum"]) <= max_gap
    return not is_collapsed(counts) and metrics["accuracy"] > 0.5 and is_fair
