"""The scikit-learn interface of a method that predicts an amount."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairEstimator
from fairveil.models.fit_arguments import read_amounts, validate_indexes
from fairveil.models.target import TargetHint, declare_amount


@declare_parameters
class FairRegressor(RegressorMixin, FairEstimator):
    """The base class of fairveil's regressors. A subclass implements `fit_predictor`.

    Training sees each amount as a fraction of a range, and every prediction is within that range.
    `max_gap` bounds the Kolmogorov-Smirnov distance between any two groups' predictions. It takes
    the arguments of `FairClassifier`, except for `threshold`, `selection_rate`, `min_ratio`
    and `positive`, which it refuses.

    Args:
        target_bounds: The declared range of `y`, as (lowest, highest). By default it holds all but
            the far outliers of the training rows. With `epsilon` it is estimated within ε.

    Attributes:
        schema_: How each column is encoded. `schema_.target` has the range of `y`.
        meets_bounds_: Whether `max_gap` holds on new rows with probability `confidence`, other than
            by giving nearly everyone one amount. None without a bound.
        config_: The hyperparameters, with every default resolved.
        privacy_ledger_: The releases that the fit made, and their ε. None without a guarantee.
    """

    TASKS = frozenset({"regression"})

    target_bounds: tuple[float, float] | None = None

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's amount.

        Args:
            X: The rows, with the columns that `fit` received.

        Returns:
            An array with an amount for each row.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns differ from those in `fit`, or a value cannot be read.
        """
        predictions = self._predict(X)
        return self.schema_.target.decode_predictions(*predictions)

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the R² of `predict`.

        Args:
            X: The rows, with the columns that `fit` received.
            y: Each row's true amount.
            sample_weight: Each row's relative weight.

        Returns:
            The fraction of the weighted variance of `y` that the predictions explain.

        Raises:
            ValueError: If the pandas indexes of the arguments disagree, or `predict` refuses `X`.
        """
        validate_indexes({"X": X, "y": y, "sample_weight": sample_weight})
        return super().score(X, y, sample_weight)

    def _read_target(self, config: Self, y: Any) -> tuple[np.ndarray, TargetHint]:
        amounts = read_amounts(y, config.positive)
        return amounts, declare_amount("y", config.target_bounds, "target_bounds")
