"""Gradient-boosted trees as a scikit-learn classifier."""

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairClassifier
from fairveil.models.boosting.config import BoostingConfig
from fairveil.models.boosting.training import (
    build_tree_adjustment,
    fit_trees,
    get_default_leaf_count,
)
from fairveil.models.data import EncodedDataset
from fairveil.models.fitting import FitContext, FitResult


@declare_parameters
class BoostingClassifier(BoostingConfig, FairClassifier):
    """The plaintext reference: no encryption and no privacy, and fair only under `max_gap`."""

    def fit_predictor(
        self, config: BoostingConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        trees = fit_trees(
            train.features,
            train.labels,
            2,
            context.schema,
            config,
            context.seed,
            train.unit_weights,
        )
        self.n_iter_, adjustment = len(trees.trees), None
        if config.has_bound:
            adjustment = build_tree_adjustment(
                trees, train, context.validation, context.schema, context.seed
            )
        return FitResult(
            trees,
            adjustment,
            resolved={
                "max_leaf_nodes": config.max_leaf_nodes or get_default_leaf_count(len(train))
            },
        )
