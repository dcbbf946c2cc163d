"""The baseline: logistic regression, with no fairness and no privacy."""

from sklearn.linear_model import LogisticRegression

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.logistic.config import LogisticConfig
from fairveil.models.nn.network import create_linear_network


@declare_parameters
class LogisticClassifier(LogisticConfig, FairClassifier):
    """The baseline: scikit-learn's logistic regression, with no fairness and no privacy.

    It reads the same encoded features as the other methods. It has no hyperparameters of its own,
    and takes the arguments of `FairClassifier`.
    """

    def fit_predictor(
        self, config: LogisticConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Fit the regression, and convert it to a network with one linear layer.

        The arguments and the result are those of `FairClassifier.fit_predictor`.
        """
        regression = LogisticRegression(solver="newton-cholesky")
        regression.fit(train.features.astype(float), train.labels, train.unit_weights)
        return FitResult(create_linear_network(regression.coef_, regression.intercept_))
