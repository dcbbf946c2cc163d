"""The scikit-learn interface of a method that predicts labels."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairEstimator
from fairveil.models.fit_arguments import encode_labels, validate_indexes
from fairveil.models.target import TargetHint, create_class_target


@declare_parameters
class FairClassifier(ClassifierMixin, FairEstimator):
    """The base class of fairveil's classifiers. A subclass implements `fit_predictor`.

    Every estimator takes the arguments below. Those from `bounds` on replace a study's `data`
    section and its `seed`. `threshold`, `selection_rate` and `positive` apply to two labels alone.
    A subclass that fits up to 16 classes adds "multiclass" to its class attribute `TASKS`.

    Args:
        device: "cpu", "cuda", or "auto", which uses a GPU if there is one and the method is faster
            on it.
        threshold: The score above which a decision is positive. "balanced" is the rate of the
            positive label. "auto" is "balanced" if either label has under 15% of the rows, and
            otherwise 0.5.
        selection_rate: The fraction of positive decisions to make, in place of a `threshold`.
        bounds: The declared range of each numeric column, as in `{"age": (18, 90)}`.
        segments: The number of linear segments that encode each numeric column. By default it
            depends on the data.
        categories: The declared values of each categorical column, as in
            `{"sector": ["care", "retail"]}`.
        positive: The positive label. `min_ratio`, `selection_rate`, a `threshold` and
            `fairness="opportunity"` need it, unless the labels are 0/1, -1/1, no/yes or booleans.
        validation_share: The fraction of the rows that is held out, if the fit needs any.
        decimal: The decimal mark of ambiguous text such as 1,234: "point" or "comma".
        percent: "fraction" reads the text 12% as 0.12, which is the default, and "number" as 12.
        day_first: Whether the day comes first in an ambiguous date such as 01/02/2024.
        check_rows: Whether to refuse a row of `X` that holds units, totals or means.
        copies: False declares that equal rows are different people. By default, a fit with
            `epsilon` refuses more equal rows than chance explains.
        random_state: The seed of the held-out rows and the initial weights. It never affects the
            privacy noise.

    Attributes:
        classes_: The labels, sorted.
        schema_: How each column is encoded.
        threshold_: The score above which `predict` returns the positive label.
        meets_bounds_: Whether `max_gap` and `min_ratio` hold on new rows with probability
            `confidence`, other than by giving nearly everyone one decision. None without a bound.
        config_: The hyperparameters, with every default resolved.
        privacy_ledger_: The releases that the fit made, and their ε. None without a guarantee.
    """

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's label.

        Args:
            X: The rows, with the columns that `fit` received.

        Returns:
            An array with one of `classes_` for each row.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns differ from those in `fit`, or a value cannot be read.
        """
        decisions = self._predict(X).decisions.astype(int)
        return self.classes_[decisions if self._positive_index else 1 - decisions]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute each row's score for each label.

        Without a fairness term or a bound, a score is the label's probability. With one, the scores
        only rank the rows. A model that gives only decisions has scores of 0 and 1.

        Args:
            X: The rows, with the columns that `fit` received.

        Returns:
            An array of shape [rows, classes], whose columns are in the order of `classes_`.

        Raises:
            NotFittedError: If the estimator is not fitted.
            ValueError: If the columns differ from those in `fit`, or a value cannot be read.
        """
        decisions, scores = self._predict(X)
        if scores is None:
            scores = self.schema_.target.compute_class_weights(decisions.astype(int))
        elif scores.ndim == 1:
            scores = np.column_stack([1 - scores, scores])
        return scores if self._positive_index else scores[:, ::-1].copy()

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`.

        Args:
            X: The rows, with the columns that `fit` received.
            y: Each row's true label.
            sample_weight: Each row's relative weight.

        Returns:
            The weighted fraction of the rows whose prediction equals their label.

        Raises:
            ValueError: If the pandas indexes of the arguments disagree, or `predict` refuses `X`.
        """
        validate_indexes({"X": X, "y": y, "sample_weight": sample_weight})
        return super().score(X, y, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = "multiclass" in self.TASKS
        return tags

    def _read_target(self, config: Self, y: Any) -> tuple[np.ndarray, TargetHint]:
        self.classes_, self._positive_index, labels = encode_labels(
            y, config.positive, config.find_one_sided_setting(), self.TASKS
        )
        return labels, create_class_target(tuple(map(str, self.classes_)))
