"""Gradient-boosted trees as a scikit-learn classifier and regressor."""

from dataclasses import replace
from functools import partial
from typing import cast

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairEstimator
from fairveil.models.boosting.config import BoostingConfig
from fairveil.models.boosting.cross_fitting import fit_adjustable
from fairveil.models.boosting.training import (
    fit_label_trees,
    get_default_leaf_count,
)
from fairveil.models.boosting.trees import TreeEnsemble
from fairveil.models.classifier import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.regressor import FairRegressor


@declare_parameters
class BoostingEstimator(BoostingConfig, FairEstimator):
    """The fit of the `boosting` method, for every kind of target."""

    def fit_predictor(
        self, config: BoostingConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Fit trees to the label, and further trees to the group if a bound is set.

        The arguments and the result are those of `FairEstimator.fit_predictor`.
        """
        resolved = {"max_leaf_nodes": config.max_leaf_nodes or get_default_leaf_count(len(train))}
        sized = config.copy_with(**resolved)
        fit_scorer = partial(
            fit_label_trees, schema=context.schema, config=sized, seed=context.seed
        )
        if config.has_bound:
            result = fit_adjustable(fit_scorer, TreeEnsemble.average, train, context)
        else:
            result = FitResult(fit_scorer(train))
        self.n_iter_ = len(cast(TreeEnsemble, result.predictor).trees)
        return replace(result, resolved=resolved)


@declare_parameters
class BoostingClassifier(BoostingEstimator, FairClassifier):
    """Gradient-boosted trees, by scikit-learn's `HistGradientBoostingClassifier`.

    This is the plaintext reference. It has no encryption and no differential privacy, and is fair
    only with `max_gap` or `min_ratio`. It also takes the arguments of `FairClassifier`.

    Args:
        learning_rate: The factor by which each tree's leaf values are multiplied.
        max_iter: The largest number of trees. Training stops early, by the loss on a tenth of the
            training rows.
        max_leaf_nodes: The most leaves in a tree. By default √rows / 10, limited to 4 to 63.
        fairness: The criterion that `max_gap` bounds: "parity", "opportunity" or "odds".
        max_gap: The largest gap between the groups' rates, or one for each attribute.
        min_ratio: The smallest ratio of the lowest to the highest selection rate among the groups.
        confidence: The probability with which those bounds hold on new rows.

    Attributes:
        n_iter_: The number of trees that were fitted.
    """


@declare_parameters
class BoostingRegressor(BoostingEstimator, FairRegressor):
    """Gradient-boosted trees for an amount, by scikit-learn's `HistGradientBoostingRegressor`.

    It takes the arguments of `BoostingClassifier` and of `FairRegressor`.
    """
