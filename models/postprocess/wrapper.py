"""`FairPostprocessor`: make any scikit-learn scorer meet bounds on the gaps between groups."""

import warnings
from collections.abc import Mapping
from dataclasses import field
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.utils import Tags, _safe_indexing, check_consistent_length, get_tags
from sklearn.utils.validation import check_array, check_is_fitted, has_fit_parameter

from fairveil.core.errors import UserError, format_names, name_estimator_arguments
from fairveil.core.parsing.normalization import convert_to_pandas
from fairveil.core.parsing.values import normalize_label
from fairveil.core.settings import declare_parameters, get_values, list_keys
from fairveil.models.base import TableArguments, Weighting
from fairveil.models.boosting.cross_fitting import SCORE_FOLD_COUNT
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fit_arguments import (
    convert_sensitive_features,
    encode_labels,
    validate_indexes,
)
from fairveil.models.postprocess.config import PostprocessConfig
from fairveil.models.postprocess.estimator import ScoreClassifier

SCORE_NAME = "the wrapped model's score"
MAX_HELD_OUT_AUC, MAX_CHECKED_ROW_COUNT = 0.9995, 20_000
_FITTED_ATTRIBUTES = "classes_", "threshold_", "meets_bounds_", "privacy_ledger_", "schema_"


@declare_parameters
class FairPostprocessor(
    TableArguments, PostprocessConfig, MetaEstimatorMixin, ClassifierMixin, BaseEstimator
):
    """A binary classifier that shifts another one's scores until its decisions meet bounds.

    The shift follows an estimate of each row's group from its other columns, so `predict` reads no
    group. It also takes the arguments of `FairClassifier`, but `threshold="auto"` is always 0.5,
    where the wrapped model itself decides.

    Args:
        estimator: A classifier or pipeline with `predict_proba` or `decision_function`.
        prefit: Whether `estimator` is already fitted, as a `FrozenEstimator` always is. `fit` then
            needs rows that it was not trained on. Otherwise `fit` trains three clones, each on two
            thirds of the rows, and measures the bounds on the other third.
        fairness: The criterion that `max_gap` bounds: "parity", "opportunity" or "odds".
        max_gap: The largest gap between the groups' rates, or a mapping with one for each column of
            `sensitive_features`.
        min_ratio: The smallest ratio of two groups' selection rates, or such a mapping.
        confidence: The probability with which the bounds hold on new rows.
        sensitive_as_input: Whether the shift may read the group, which `predict` then needs.
        epsilon: The ε of differential privacy for the adjustment of a fitted `estimator`. It does
            not cover that estimator.
        delta: The δ of that guarantee.

    Attributes:
        estimators_: The fitted models whose mean score is adjusted: one, or one for each fold.
        meets_bounds_: Whether the bounds hold on new rows with probability `confidence`.
    """

    __metadata_request__fit: ClassVar[dict[str, bool | None]] = {
        "sensitive_features": True,
        "sample_weight": None,
    }

    estimator: Any = field(kw_only=False)
    prefit: bool = False
    sensitive_as_input: bool = False

    @name_estimator_arguments()
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        *,
        sensitive_features: ArrayLike | None = None,
        **weighting: Unpack[Weighting],
    ) -> Self:
        """Fit the adjustment, and first the wrapped model unless it is fitted.

        Args:
            X: A DataFrame or a 2-D array. The wrapped model gets it unchanged.
            y: One of two labels for each row.
            sensitive_features: Each row's group, as one column or several.
            **weighting: Only `sample_weight`: each row's relative weight, as in a survey.

        Returns:
            This estimator.

        Raises:
            ValueError: If a hyperparameter or the data is invalid, or the model gives no scores.
        """
        self.__dict__.pop("_adjuster", None)  # a failed fit must not leave the earlier model
        adjuster, table = self._create_adjuster(), _convert_to_table(X)
        validate_indexes({"X": X, "y": y, "sensitive_features": sensitive_features, **weighting})
        classes, self._positive_index, labels = encode_labels(y, adjuster.positive, None)
        check_consistent_length(table, labels)
        y = classes[np.where(labels, self._positive_index, 1 - self._positive_index)]
        policy = DisclosurePolicy(adjuster.get_privacy_goal())
        scores = self._fit_scores(X, y, policy, weighting.get("sample_weight"))

        groups = pd.DataFrame(index=table.index)
        if sensitive_features is not None:
            groups = convert_sensitive_features(sensitive_features)
            check_consistent_length(table, groups)
            if not adjuster.has_bound:
                warnings.warn("Without max_gap or min_ratio, nothing is adjusted.", stacklevel=3)
        self._group_names = list(map(str, groups.columns)) if self.sensitive_as_input else []
        self._input_names = _list_other_columns(table, groups, policy)
        adjuster.fit(
            self._build_inputs(table, scores, groups),
            y,
            sensitive_features=sensitive_features,
            **weighting,
        )
        if self._is_prefit and adjuster.meets_bounds_ and _is_memorized(labels, scores, policy):
            adjuster.meets_bounds_ = False
            warnings.warn(
                "The wrapped model ranks these rows almost perfectly, so it was probably trained "
                "on them, and the bounds may not hold on new rows. Fit on other rows, or pass the "
                "model with prefit=False.",
                stacklevel=3,
            )
        for name in _FITTED_ATTRIBUTES:
            setattr(self, name, getattr(adjuster, name))
        self._adjuster = adjuster
        return self

    def predict(self, X: Any, *, sensitive_features: ArrayLike | None = None) -> np.ndarray:
        """Predict each row's label.

        Args:
            X: The rows, with the columns that `fit` received. Only the wrapped model may need a
                sensitive one.
            sensitive_features: The groups, with `sensitive_as_input`, unless `X` has their columns.

        Returns:
            An array with one of `classes_` for each row.

        Raises:
            ValueError: If the estimator is not fitted, or a column is missing or invalid.
        """
        inputs = self._prepare_inputs(X, sensitive_features)
        return self._adjuster.predict(inputs)

    def predict_proba(self, X: Any, *, sensitive_features: ArrayLike | None = None) -> np.ndarray:
        """Compute the adjusted scores, which rank the rows and are no probabilities.

        Args:
            X: The rows, as for `predict`.
            sensitive_features: The groups, as for `predict`.

        Returns:
            An array of shape [rows, 2], whose columns are in the order of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted, or a column is missing or invalid.
        """
        inputs = self._prepare_inputs(X, sensitive_features)
        return self._adjuster.predict_proba(inputs)

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`. See `FairClassifier.score`."""
        validate_indexes({"X": X, "y": y, "sample_weight": sample_weight})
        return super().score(X, y, sample_weight)

    @property
    def n_features_in_(self) -> int:
        """The number of columns that the wrapped model was fitted to."""
        return self.estimators_[0].n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns that the wrapped model was fitted to."""
        return self.estimators_[0].feature_names_in_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_adjuster")

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy, which keeps the wrapped model fitted if `prefit` is set."""
        copy = super().__sklearn_clone__()
        return copy.set_params(estimator=self.estimator) if self.prefit is True else copy

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.non_deterministic = bool(self.get_privacy_goal().epsilon)
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags.allow_nan = get_tags(self.estimator).input_tags.allow_nan
        return tags

    @property
    def _is_prefit(self) -> bool:
        return self.prefit or isinstance(self.estimator, FrozenEstimator)

    def _create_adjuster(self) -> ScoreClassifier:
        if not any(hasattr(self.estimator, n) for n in ("predict_proba", "decision_function")):
            raise UserError(
                f"{type(self.estimator).__name__} gives no scores to adjust: it has neither "
                "predict_proba nor decision_function. Wrap a classifier that has one."
            )
        values = {key: getattr(self, key) for key in list_keys(ScoreClassifier)}
        if not self.epsilon:  # trees need no knots
            values["segments"] = self.segments or 1
        if self.threshold == "auto" and not self.selection_rate:
            values["threshold"] = DEFAULT_THRESHOLD
        return ScoreClassifier(**get_values(ScoreClassifier(**values).validate_config()))

    def _fit_scores(
        self, X: Any, y: np.ndarray, policy: DisclosurePolicy, weights: Any
    ) -> np.ndarray:
        """Set `estimators_`, and return each row's score from a model that has not seen the row."""
        classes = np.unique(y)
        if self._is_prefit:
            if hasattr(self.estimator, "__sklearn_tags__"):
                check_is_fitted(self.estimator, msg="prefit is True, but %(name)s is not fitted.")
            self.estimators_ = [self.estimator]
            if list(own := getattr(self.estimator, "classes_", classes)) != list(classes):
                raise UserError(
                    f"y has the labels {format_names(classes)}, and the wrapped model has "
                    f"{format_names(own)}. Give y in the model's labels."
                )
            return self._compute_scores(self.estimator, X)
        policy.validate_fitted_scorer()

        def fit_clone(rows: np.ndarray) -> Any:
            is_weighted = weights is not None and has_fit_parameter(self.estimator, "sample_weight")
            keywords = {"sample_weight": np.asarray(weights)[rows]} if is_weighted else {}
            return clone(self.estimator).fit(_select_rows(X, rows), y[rows], **keywords)

        if not (self.has_bound or self.selection_rate):
            self.estimators_ = [fit_clone(np.arange(len(y)))]
            return self._compute_scores(self.estimators_[0], X)
        self.estimators_, scores = [], np.empty(len(y))
        folds = StratifiedKFold(SCORE_FOLD_COUNT, shuffle=True, random_state=0)
        for others, fold in folds.split(y, y):
            self.estimators_.append(fit_clone(others))
            scores[fold] = self._compute_scores(self.estimators_[-1], _select_rows(X, fold))
        return scores

    def _compute_scores(self, estimator: Any, X: Any) -> np.ndarray:
        if hasattr(estimator, "predict_proba"):
            return np.array(estimator.predict_proba(X), float)[:, self._positive_index]
        margins = np.asarray(estimator.decision_function(X), float)
        return expit(margins if self._positive_index else -margins)

    def _build_inputs(
        self, table: pd.DataFrame, scores: np.ndarray, groups: pd.DataFrame
    ) -> pd.DataFrame:
        if missing := [name for name in self._input_names if name not in table]:
            raise UserError(f"X lacks {format_names(missing)}, which fit received.")
        columns: Mapping[str, Any] = {
            f"group {name}": pd.Categorical(groups.iloc[:, index])
            for index, name in enumerate(self._group_names)
        }
        return table[self._input_names].assign(**columns, **{SCORE_NAME: scores})

    def _prepare_inputs(self, X: Any, sensitive_features: ArrayLike | None) -> pd.DataFrame:
        check_is_fitted(self)
        scores = np.mean([self._compute_scores(model, X) for model in self.estimators_], axis=0)
        table = _convert_to_table(X)
        groups = table.filter(self._group_names)
        if self._group_names and sensitive_features is not None:
            groups = convert_sensitive_features(sensitive_features).rename(columns=str)
            if set(self._group_names) <= set(groups):
                groups = groups[self._group_names]
        if groups.shape[1] != len(self._group_names):
            raise UserError(
                f"sensitive_as_input is True, so predict needs {format_names(self._group_names)} "
                "in sensitive_features or in X."
            )
        return self._build_inputs(table, scores, groups)


def _convert_to_table(X: Any) -> pd.DataFrame:
    if isinstance(X := convert_to_pandas(X), pd.DataFrame):
        return X.rename(columns=str)
    array = check_array(X, dtype=None, ensure_all_finite=False)
    return pd.DataFrame(array).add_prefix("x").infer_objects()


def _select_rows(X: Any, rows: np.ndarray) -> Any:
    return _safe_indexing(X if hasattr(X, "shape") else np.asarray(X), rows)


def _list_other_columns(
    table: pd.DataFrame, groups: pd.DataFrame, policy: DisclosurePolicy
) -> list[str]:
    """List the columns of `table` that are not sensitive, by their names or by their values.

    Values are compared only if `policy` lets the rows be read.
    """
    names = set(map(normalize_label, groups.columns))
    sample = policy.filter_training_rows(table)[:MAX_CHECKED_ROW_COUNT]
    group_ids = [pd.factorize(values[: len(sample)])[0] for _, values in groups.items()]

    def is_sensitive(name: str) -> bool:
        ids, values = pd.factorize(sample[name].astype("str"))
        is_copy = 0 < len(values) <= MAX_GROUP_COUNT and any((ids == g).all() for g in group_ids)
        return is_copy or normalize_label(name) in names

    return [name for name in table if not (group_ids and is_sensitive(name))]


def _is_memorized(labels: np.ndarray, scores: np.ndarray, policy: DisclosurePolicy) -> bool:
    """Tell whether `scores` rank the rows too well to come from a model that has not seen them."""
    labels = policy.filter_training_rows(labels)
    return bool(len(labels)) and roc_auc_score(labels, scores) > MAX_HELD_OUT_AUC
