"""The baseline: a linear model, with no fairness and no privacy."""

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairEstimator
from fairveil.models.classifier import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.logistic.config import LogisticConfig
from fairveil.models.nn.network import create_linear_network, create_linear_scorer
from fairveil.models.regressor import FairRegressor
from fairveil.models.target import AmountTarget


@declare_parameters
class LinearEstimator(LogisticConfig, FairEstimator):
    """The fit of the `logistic` baseline: logistic regression, or ridge for an amount."""

    def fit_predictor(
        self, config: LogisticConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Fit the regression, and convert it to a network with one linear layer.

        The arguments and the result are those of `FairEstimator.fit_predictor`.
        """
        arguments = train.features.astype(float), train.labels, train.unit_weights
        if isinstance(train.target, AmountTarget):
            ridge = Ridge().fit(*arguments)
            return FitResult(create_linear_scorer(np.append(ridge.coef_, ridge.intercept_)))
        regression = LogisticRegression(solver="newton-cholesky").fit(*arguments)
        return FitResult(create_linear_network(regression.coef_, regression.intercept_))


@declare_parameters
class LogisticClassifier(LinearEstimator, FairClassifier):
    """The baseline: scikit-learn's logistic regression, with no fairness and no privacy.

    It reads the same encoded features as the other methods. It has no hyperparameters of its own,
    and takes the arguments of `FairClassifier`.
    """


@declare_parameters
class LinearRegressor(LinearEstimator, FairRegressor):
    """The baseline for an amount: ridge regression, with no fairness and no privacy.

    It has no hyperparameters of its own, and takes the arguments of `FairRegressor`.
    """
