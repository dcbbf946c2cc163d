"""`FairPostprocessor`: make any scikit-learn model meet bounds on the gaps between groups."""

import warnings
from collections.abc import Mapping
from dataclasses import field
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.utils import (
    ClassifierTags,
    RegressorTags,
    Tags,
    _safe_indexing,
    check_consistent_length,
    get_tags,
)
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_is_fitted

from fairveil.core.errors import UserError, format_names, name_estimator_arguments
from fairveil.core.parsing.normalization import convert_to_pandas
from fairveil.core.parsing.values import normalize_label
from fairveil.core.settings import declare_parameters, get_values, list_keys
from fairveil.models.base import TableArguments, Weighting
from fairveil.models.boosting.cross_fitting import SCORE_FOLD_COUNT
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.external import get_estimator_type
from fairveil.models.fit_arguments import (
    convert_sensitive_features,
    encode_labels,
    read_amounts,
    validate_indexes,
)
from fairveil.models.postprocess.config import PostprocessConfig
from fairveil.models.postprocess.estimator import SCORE_NAME, ScoreClassifier, ScoreRegressor
from fairveil.models.postprocess.scorers import (
    AmountReader,
    ClassScoreReader,
    Reader,
    ScoreReader,
    is_memorized,
)
from fairveil.models.target import create_class_target

MAX_CHECKED_ROW_COUNT = 10_000
_CLASSIFIER_ATTRIBUTES = "classes_", "threshold_"
_FITTED_ATTRIBUTES = "meets_bounds_", "privacy_ledger_", "schema_"


@declare_parameters
class FairPostprocessor(TableArguments, PostprocessConfig, MetaEstimatorMixin, BaseEstimator):
    """An estimator that shifts another one's scores until its predictions meet bounds.

    The shift follows an estimate of each row's group from its other columns, so `predict` reads no
    group. It is a classifier of up to 16 classes or a regressor, as the wrapped model is. It also
    takes the arguments of `FairClassifier` or `FairRegressor`, but `threshold="auto"` is where the
    wrapped model itself decides. Without a bound, it returns that model's own predictions.

    Args:
        estimator: A classifier with `predict_proba` or `decision_function`, or a regressor. Either
            may be a pipeline.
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
        target_bounds: For a regressor, the declared range of `y`, which adjusted amounts stay in.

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
    target_bounds: tuple[float, float] | None = None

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
            y: Each row's label, or its amount for a regressor.
            sensitive_features: Each row's group, as one column or several.
            **weighting: Only `sample_weight`: each row's relative weight, as in a survey.

        Returns:
            This estimator.

        Raises:
            ValueError: If a hyperparameter or the data is invalid, or the model gives no scores.
        """
        for name in ("_adjuster", *_CLASSIFIER_ATTRIBUTES):  # of an earlier fit
            self.__dict__.pop(name, None)
        adjuster, table = self._create_adjuster(), _convert_to_table(X)
        validate_indexes({"X": X, "y": y, "sensitive_features": sensitive_features, **weighting})
        if sensitive_features is None and adjuster.has_bound:
            raise UserError("fit received no sensitive_features, which max_gap and min_ratio need.")
        y, labels, positive_index = _read_target(adjuster, y)
        check_consistent_length(table, labels)
        policy = DisclosurePolicy(adjuster.get_privacy_goal())
        values = self._fit_estimators(X, y, positive_index, policy, weighting.get("sample_weight"))
        sample = policy.filter_training_rows(np.arange(len(y)))[:MAX_CHECKED_ROW_COUNT]
        self._fit_reader(adjuster, X, y, values, sample, positive_index)
        scores = self._reader.convert(values)
        if len(sample):  # trees then estimate the group, and they need no knots
            adjuster.set_params(segments=self.segments or 1)

        groups = pd.DataFrame(index=table.index)
        if sensitive_features is not None:
            groups = convert_sensitive_features(sensitive_features)
            check_consistent_length(table, groups)
            if not adjuster.has_bound:
                warnings.warn("Without max_gap or min_ratio, nothing is adjusted.", stacklevel=3)
        self._group_names = list(map(str, groups.columns)) if self.sensitive_as_input else []
        self._input_names = _list_other_columns(table, groups, policy)
        adjuster.fit(
            inputs := self._build_inputs(table, scores, groups),
            y,
            sensitive_features=sensitive_features,
            **weighting,
        )
        if (
            self._is_prefit
            and adjuster.meets_bounds_
            and len(sample)
            and is_memorized(
                adjuster.encode_other_columns(inputs.iloc[sample]), labels[sample], scores[sample]
            )
        ):
            adjuster.meets_bounds_ = False
            warnings.warn(
                "The wrapped model fits these rows' labels so well that it was probably trained on "
                "them, and the bounds may not hold on new rows. Fit on other rows, or pass the "
                "model with prefit=False.",
                stacklevel=3,
            )
        for name in _FITTED_ATTRIBUTES + (() if self._is_regressor else _CLASSIFIER_ATTRIBUTES):
            setattr(self, name, getattr(adjuster, name))
        self._adjuster = adjuster
        return self

    def predict(self, X: Any, *, sensitive_features: ArrayLike | None = None) -> np.ndarray:
        """Predict each row's label or amount.

        Args:
            X: The rows, with the columns that `fit` received. Only the wrapped model may need a
                sensitive one.
            sensitive_features: The groups, with `sensitive_as_input`, unless `X` has their columns.

        Returns:
            An array with one of `classes_` for each row, or with its amount.

        Raises:
            ValueError: If the estimator is not fitted, or a column is missing or invalid.
        """
        inputs = self._prepare_inputs(X, sensitive_features)
        if self._is_unadjusted and hasattr(model := self.estimators_[0], "predict"):
            return np.ravel(model.predict(X))
        return self._adjuster.predict(inputs)

    @available_if(lambda self: not self._is_regressor)
    def predict_proba(self, X: Any, *, sensitive_features: ArrayLike | None = None) -> np.ndarray:
        """Compute the adjusted scores, which rank the rows and are no probabilities.

        Args:
            X: The rows, as for `predict`.
            sensitive_features: The groups, as for `predict`.

        Returns:
            An array of shape [rows, classes], whose columns are in the order of `classes_`.

        Raises:
            ValueError: If the estimator is not fitted, or a column is missing or invalid.
        """
        inputs = self._prepare_inputs(X, sensitive_features)
        if self._is_unadjusted:
            return self._compute_scores(X)
        assert isinstance(self._adjuster, ScoreClassifier)
        return self._adjuster.predict_proba(inputs)

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`, or a regressor's R². See `FairClassifier.score`."""
        validate_indexes({"X": X, "y": y, "sample_weight": sample_weight})
        compute_metric = r2_score if self._is_regressor else accuracy_score
        return compute_metric(y, self.predict(X), sample_weight=sample_weight)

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
        tags.target_tags.required = True
        if self._is_regressor:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        else:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        tags.non_deterministic = bool(self.get_privacy_goal().epsilon)
        if hasattr(self.estimator, "__sklearn_tags__"):
            wrapped = get_tags(self.estimator)
            tags.input_tags.allow_nan = wrapped.input_tags.allow_nan
            if tags.classifier_tags and wrapped.classifier_tags:
                tags.classifier_tags.multi_class = wrapped.classifier_tags.multi_class
        return tags

    @property
    def _is_prefit(self) -> bool:
        return self.prefit or isinstance(self.estimator, FrozenEstimator)

    @property
    def _is_regressor(self) -> bool:
        return get_estimator_type(self.estimator) == "regressor"

    @property
    def _is_unadjusted(self) -> bool:
        """Whether the fit changed nothing. Two labels may still have a threshold of their own."""
        return not (self._adjuster.has_bound or isinstance(self._reader, ScoreReader))

    def _create_adjuster(self) -> ScoreClassifier | ScoreRegressor:
        adjuster_class = ScoreRegressor if self._is_regressor else ScoreClassifier
        if self.target_bounds is not None and not self._is_regressor:
            raise UserError(
                "target_bounds is the range of an amount, and estimator is no regressor."
            )
        if not self._is_regressor and not any(
            hasattr(self.estimator, n) for n in ("predict_proba", "decision_function")
        ):
            raise UserError(
                f"{type(self.estimator).__name__} gives no scores to adjust: it has neither "
                "predict_proba nor decision_function. Wrap a classifier that has one, or a "
                "regressor that inherits scikit-learn's RegressorMixin."
            )
        values = {key: getattr(self, key) for key in list_keys(adjuster_class)}
        return adjuster_class(**get_values(adjuster_class(**values).validate_config()))

    def _fit_estimators(
        self, X: Any, y: np.ndarray, positive_index: int, policy: DisclosurePolicy, weights: Any
    ) -> np.ndarray:
        """Set `estimators_`, and return each row's output from a model that has not seen it."""
        folds: list[tuple[Any, Any]] = [(None, None)]
        classes = None if self._is_regressor else np.unique(y)
        if self._is_prefit:
            self.estimators_ = [self._validate_fitted_estimator(classes)]
        else:
            policy.validate_fitted_scorer()
            if self.has_bound or self.selection_rate:
                splitter_class = KFold if classes is None else StratifiedKFold
                splitter = splitter_class(SCORE_FOLD_COUNT, shuffle=True, random_state=0)
                folds = list(splitter.split(y, y))
            self.estimators_ = [self._fit_clone(X, y, weights, rows) for rows, _ in folds]
        self._reader: Reader = AmountReader()
        values, first = np.empty(len(y)), self.estimators_[0]
        if classes is not None and len(classes) == 2:
            self._reader = ScoreReader.from_estimator(first, positive_index)
        elif classes is not None:
            self._reader = ClassScoreReader(len(classes), hasattr(first, "predict_proba"))
            values = np.empty((len(y), len(classes)))
        for model, (_, rows) in zip(self.estimators_, folds, strict=True):
            values[... if rows is None else rows] = self._reader.read_values(
                model, _select_rows(X, rows)
            )
        return values

    def _fit_reader(
        self,
        adjuster: ScoreClassifier | ScoreRegressor,
        X: Any,
        y: np.ndarray,
        values: np.ndarray,
        sample: np.ndarray,
        positive_index: int,
    ) -> None:
        """Fit `_reader` to the wrapped model's outputs `values`, on the row indices `sample`.

        For two labels, `threshold="auto"` also sets `adjuster` to that model's own threshold.
        """
        if isinstance(reader := self._reader, ScoreReader):
            positive = np.unique(y).tolist()[positive_index]
            self._reader = self._fit_boundary(reader, X, values, sample, positive)
            if self.threshold == "auto" and not self.selection_rate:
                adjuster.set_params(threshold=self._reader.threshold)
                if not adjuster.copy_with(threshold="auto").find_one_sided_setting():
                    adjuster.set_params(positive=positive)  # no setting depends on which it is
        elif isinstance(reader, ClassScoreReader) and len(sample):
            self._reader = reader.fit(values[sample])

    def _fit_boundary(
        self, reader: ScoreReader, X: Any, values: np.ndarray, sample: np.ndarray, positive: Any
    ) -> ScoreReader:
        """Return `reader` with the boundary at which the model decides on the rows `sample`."""
        if not (len(sample) and hasattr(model := self.estimators_[0], "predict")):
            return reader
        rows = _select_rows(X, sample)
        own = values[sample] if self._is_prefit else reader.read_values(model, rows)
        return reader.fit(own, np.ravel(model.predict(rows)) == positive)

    def _validate_fitted_estimator(self, classes: np.ndarray | None) -> Any:
        if hasattr(self.estimator, "__sklearn_tags__"):
            check_is_fitted(self.estimator, msg="prefit is True, but %(name)s is not fitted.")
        own: Any = getattr(self.estimator, "classes_", classes)
        if classes is not None and list(own) != list(classes):
            raise UserError(
                f"y has the labels {format_names(classes)}, and the wrapped model has "
                f"{format_names(own)}. Give y in the model's labels."
            )
        return self.estimator

    def _fit_clone(self, X: Any, y: np.ndarray, weights: Any, rows: np.ndarray | None) -> Any:
        """Fit a clone of the wrapped model to `rows`, or to all rows if that is None."""
        keywords, model = {}, clone(self.estimator)
        if weights is not None:
            is_routed = not isinstance(model, Pipeline) or get_config()["enable_metadata_routing"]
            prefix = "" if is_routed else f"{model.steps[-1][0]}__"
            keywords[f"{prefix}sample_weight"] = _select_rows(weights, rows)
        return model.fit(_select_rows(X, rows), _select_rows(y, rows), **keywords)

    def _build_inputs(
        self, table: pd.DataFrame, scores: np.ndarray, groups: pd.DataFrame
    ) -> pd.DataFrame:
        if missing := [name for name in self._input_names if name not in table]:
            raise UserError(f"X lacks {format_names(missing)}, which fit received.")
        columns: Mapping[str, Any] = {
            f"group {name}": pd.Categorical(groups.iloc[:, index])
            for index, name in enumerate(self._group_names)
        }
        score_columns = {SCORE_NAME: scores}
        if scores.ndim > 1:
            score_columns = {f"{SCORE_NAME} {i}": values for i, values in enumerate(scores.T)}
        return table[self._input_names].assign(**columns, **score_columns)

    def _compute_scores(self, X: Any) -> np.ndarray:
        values = [self._reader.read_values(model, X) for model in self.estimators_]
        return self._reader.convert(np.mean(values, axis=0))

    def _prepare_inputs(self, X: Any, sensitive_features: ArrayLike | None) -> pd.DataFrame:
        check_is_fitted(self)
        validate_indexes({"X": X, "sensitive_features": sensitive_features})
        scores, table = self._compute_scores(X), _convert_to_table(X)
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


def _read_target(
    adjuster: ScoreClassifier | ScoreRegressor, y: Any
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return `y` as an array, its class indices or amounts, and the positive label's index."""
    if isinstance(adjuster, ScoreRegressor):
        adjuster.validate_task("regression")
        amounts = read_amounts(y, adjuster.positive)
        return amounts, amounts, 1
    classes, positive_index, labels = encode_labels(y, adjuster.positive, None, adjuster.TASKS)
    adjuster.validate_task(create_class_target(tuple(map(str, classes))).task)
    return classes[labels if positive_index else 1 - labels], labels, positive_index


def _convert_to_table(X: Any) -> pd.DataFrame:
    if isinstance(X := convert_to_pandas(X), pd.DataFrame):
        return X.rename(columns=str)
    array = check_array(X, dtype=None, ensure_all_finite=False)
    return pd.DataFrame(array).add_prefix("x").infer_objects()


def _select_rows(X: Any, rows: np.ndarray | None) -> Any:
    if rows is None:
        return X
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
