"""The steps that the fits of all methods share, for every kind of target."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fairveil.core.errors import UserError, format_names, name_estimator_arguments
from fairveil.core.parsing.column_names import is_code_name
from fairveil.core.parsing.copies import detect_copies, validate_copies
from fairveil.core.parsing.normalization import (
    convert_to_pandas,
    list_categorical_columns,
    normalize_frame,
)
from fairveil.core.parsing.options import FORMAT_2_OPTIONS, ParserOptions
from fairveil.core.parsing.percentages import list_schema_settings
from fairveil.core.settings import (
    Fraction,
    Label,
    declare_parameters,
    get_values,
    validate_settings,
)
from fairveil.models.config import DEFAULT_VALIDATION_SHARE, MethodConfig, SegmentCount
from fairveil.models.data import EncodedDataset, Predictions, Predictor
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.models.fairness.bounds import validate_strata
from fairveil.models.fairness.postprocessor import Postprocessor
from fairveil.models.fairness.scorer import PlaintextScorer
from fairveil.models.fit_arguments import (
    encode_groups,
    validate_indexes,
    validate_weights,
)
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.nn.network import Network
from fairveil.models.preprocessing.fitting import fit_schema
from fairveil.models.preprocessing.schema import (
    CategoricalColumn,
    Schema,
    SchemaHints,
    declare_columns,
)
from fairveil.models.preprocessing.shift import detect_distribution_shift
from fairveil.models.privacy.budget import Budget
from fairveil.models.target import AmountTarget, TargetHint

MAX_RATE_ERROR = 0.15  # as a fraction of `selection_rate`
MAX_VALIDATED_ROW_COUNT = 2_000  # the most training rows on which a plug-in's scores are checked
_AMOUNT_SCORE_HINT = (
    "`Predictions.scores` must hold each predicted amount as a fraction of its range, as "
    "`train.labels` does, clipped to [0, 1]."
)


class Weighting(TypedDict, total=False):
    """The optional `sample_weight` argument of `fit`: relative weights, as in a survey.

    `fit` does not name it in its signature, because scikit-learn then takes a weight of 2 to mean a
    repeated row, whereas the encoding and the defaults here depend on the number of real rows.
    """

    sample_weight: ArrayLike | None


@declare_parameters
class TableArguments:
    """The arguments of an estimator that replace a study's `data` section and its `seed`."""

    bounds: Mapping[str, tuple[float, ...]] | None = None
    segments: SegmentCount | None = None
    categories: Mapping[str, tuple[Label, ...]] | None = None
    positive: Label | None = None
    validation_share: Fraction = DEFAULT_VALIDATION_SHARE
    decimal: Literal["point", "comma"] | None = None
    percent: Literal["fraction", "number"] | None = None
    day_first: bool | None = None
    check_rows: bool = True
    copies: Literal[False] | None = None
    random_state: Any = None


@declare_parameters
class FairEstimator(TableArguments, MethodConfig, BaseEstimator):
    """The steps that the fits of `FairClassifier` and `FairRegressor` share.

    A study calls `fit_encoded` on a method's subclass of this, whatever the target is.
    """

    # Requested by default, so that metadata routing needs no `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool | None]] = {
        "sensitive_features": True,
        "sample_weight": None,
    }

    @name_estimator_arguments()
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        *,
        sensitive_features: ArrayLike | None = None,
        **weighting: Unpack[Weighting],
    ) -> Self:
        """Fit the encoding of the columns, and then the model.

        Args:
            X: A pandas or polars DataFrame, or a 2-D array. It may hold numbers, text, categories,
                dates and missing values.
            y: Each row's label for a classifier, or its amount for a regressor.
            sensitive_features: Each row's group. Several columns are crossed.
            **weighting: Only `sample_weight`: each row's relative weight, as in a survey.

        Returns:
            This estimator.

        Raises:
            TypeError: If a keyword argument is unknown.
            ValueError: If a hyperparameter or the data is invalid, or training diverges.
        """
        weights = weighting.pop("sample_weight", None)
        if weighting:
            raise TypeError(f"fit() got an unexpected keyword argument {min(weighting)!r}")
        config = self._begin_fit(has_groups=sensitive_features is not None)
        policy, X = DisclosurePolicy(config.get_privacy_goal()), convert_to_pandas(X)
        table = self._read_table(X, reset=True)
        validate_indexes(
            {"X": X, "y": y, "sensitive_features": sensitive_features, "sample_weight": weights}
        )
        labels, hint = self._read_target(config, y)
        config.validate_task(hint.task)
        rows, attributes = _read_row_arguments(config, labels, sensitive_features, weights)
        check_consistent_length(table, rows.labels, rows.sensitive_features)
        if policy.protects_people and config.copies is None:
            _validate_distinct_people(table, rows)

        seed = int(check_random_state(self.random_state).randint(2**31))
        train_indices, validation_indices = _split_rows(config, len(table), seed)
        budgets = policy.open_budgets(len(train_indices), len(validation_indices), 0)
        training_table = table.iloc[train_indices]
        hints = replace(self._create_schema_hints(config, X, training_table), target=hint)
        self.schema_ = self._fit_schema(
            training_table, labels[train_indices], hints, budgets.training
        )
        rows = rows.with_target(self.schema_.target)
        train, validation = (
            rows[indices].with_features(self._encode(table.iloc[indices]))
            for indices in (train_indices, validation_indices)
        )
        validate_strata(train, config.get_fairness_goal(), attributes, "y")

        device = _select_device(config, len(train))
        context = FitContext(
            self.schema_, validation, budgets, attributes=attributes, seed=seed, device=device
        )
        self._fit(config, train, context)
        # The means and their error, where 1 marks them as unknown.
        self._means = np.array(self.schema_.center), 1.0
        if self.schema_.columns and len(readable := policy.filter_training_rows(train)):
            self._means = readable.features.mean(axis=0), 0.0
        for message in self._list_warnings(training_table, policy):
            warnings.warn(message, stacklevel=3)
        return self

    def fit_encoded(self, train: EncodedDataset, context: FitContext) -> Self:
        """Fit `predictor_` to rows that are already split and encoded, as a study's trial does.

        Args:
            train: The training rows.
            context: The validation rows, the schema and the budgets.

        Returns:
            This estimator.

        Raises:
            ValueError: If a hyperparameter is invalid, training diverges, or `context.budgets`
                does not match `epsilon`.
        """
        self._fit(self._begin_fit(has_groups=True), train, context)
        return self

    def fit_predictor(self, config: Any, train: EncodedDataset, context: FitContext) -> FitResult:
        """Train the model on encoded rows. A subclass must implement this method.

        The caller then fits the threshold, and meets `max_gap` or `min_ratio` if one is set.

        Args:
            config: A validated copy of this estimator's hyperparameters.
            train: The training rows. Under ε, read them only through `context.budgets.training`.
            context: The schema, the validation rows, the budgets, the seed and the device.

        Returns:
            The fitted predictor, and optionally its score adjustment and further metrics.

        Raises:
            NotImplementedError: If the subclass does not implement it.
        """
        raise NotImplementedError

    def validate_config(self) -> Self:
        """Validate the hyperparameters, and leave this estimator unchanged.

        Returns:
            An unfitted copy whose hyperparameters have their declared types. The defaults that do
            not depend on the data are filled in.

        Raises:
            ValueError: If a hyperparameter is invalid, or two contradict each other.
        """
        config = validate_settings(type(self), get_values(self)).apply_defaults()
        config.validate_combination()
        return config

    def embed_features(self, features: Any) -> np.ndarray:
        """Map encoded features to the inputs of `predictor_`.

        A method that trains layers in front of its predictor overrides this.

        Args:
            features: The `features` of an `EncodedDataset`.

        Returns:
            An array [row, input]. By default it is `features` itself.
        """
        return features

    def embed_dataset(self, dataset: EncodedDataset) -> EncodedDataset:
        """Apply `embed_features` to a data set.

        Args:
            dataset: The encoded rows.

        Returns:
            A copy of `dataset` whose `features` are the inputs of `predictor_`.
        """
        return replace(dataset, features=self.embed_features(dataset.features))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.get_method_tags().is_encrypted or bool(
            self.get_privacy_goal().epsilon
        )
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled estimator.

        One from release 0.2 keeps reading percentages and durations as that release did.
        """
        if "percent" not in state:
            state |= {"percent": FORMAT_2_OPTIONS.percent, "_duration": FORMAT_2_OPTIONS.duration}
        super().__setstate__(state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "predictor_")

    def _begin_fit(self, *, has_groups: bool) -> Self:
        self.__dict__.pop("predictor_", None)  # a failed fit must not leave the earlier model
        config, values = self.validate_config(), get_values(self)
        config.get_privacy_goal().validate_delta()
        if has_groups or not config.get_fairness_goal().is_fair:
            return config
        message = f"{type(self).__name__}.fit received no sensitive_features"
        if values.get("max_gap") or values.get("min_ratio") or values.get("fairness_weight"):
            raise UserError(f"{message}, which max_gap, min_ratio and fairness_weight need.")
        warnings.warn(f"{message}, so the model has no fairness term.", stacklevel=4)
        return config.copy_with(fairness_weight=0.0)

    def _fit(self, config: Self, train: EncodedDataset, context: FitContext) -> None:
        budgets = context.budgets
        config.validate_task(train.target.task)
        if bool(config.get_privacy_goal().epsilon) != bool(budgets):
            raise ValueError("context.budgets must add noise if and only if epsilon is set")
        group_names = list(map(str, range(train.group_count)))
        postprocessor = Postprocessor(
            config,
            train,
            context.validation,
            attributes=context.attributes or list_attributes("group", group_names),
            has_random_split=context.has_random_split,
            scorer=context.scorer or PlaintextScorer(context.validation, self.embed_dataset),
            budgets=budgets,
            recorder=context.recorder,
        )
        context = replace(context, threshold=postprocessor.threshold)
        result = self.fit_predictor(config, train, context)
        budgets.validate_exhausted(type(self).__name__)
        if not isinstance(result.predictor, Network):
            _validate_scores(result.predictor, self.embed_dataset(train[:MAX_VALIDATED_ROW_COUNT]))
        model = postprocessor.fit(
            result.predictor,
            adjustment=result.adjustment,
            base_rate=result.base_rate,
            embed=self.embed_dataset,
        )
        self.threshold_, self.candidate_ = model.predictor.rule.threshold, model.candidate
        self.meets_bounds_ = None
        if candidate := model.candidate:
            goal = config.get_fairness_goal()
            is_trivial = candidate.system.metrics.has_collapsed(candidate.counts.total, goal)
            self.meets_bounds_ = candidate.meets_bounds and not is_trivial
        self.privacy_ledger_ = budgets.get_ledger()
        self.resolved_parameters_, self.fit_metrics_ = result.resolved, result.metrics
        self.feature_means_ = result.feature_means
        self.config_ = config.copy_with(**result.resolved)
        self.predictor_ = model.predictor

    def _read_target(self, config: Self, y: Any) -> tuple[np.ndarray, TargetHint]:
        """Return each row's class index or amount, and the kind of target that `y` is."""
        raise NotImplementedError

    def _read_table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        table = X
        if not isinstance(X, pd.DataFrame):
            array = check_array(X, dtype=None, ensure_all_finite="allow-nan", estimator=self)
            table = pd.DataFrame(array).add_prefix("x").infer_objects()
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self._column_names, self._duration = list(map(str, table.columns)), None
        options = ParserOptions(
            decimal=self.decimal,
            day_first=self.day_first,
            percent=self.percent,
            duration=self._duration,
            check_rows=self.check_rows,
        )
        settings = list_schema_settings(self.bounds or {}, self.categories or {}) if reset else []
        return normalize_frame(
            table.set_axis(self._column_names, axis=1), "X", options, settings=settings
        )

    def _create_schema_hints(
        self, config: "FairEstimator", X: Any, table: pd.DataFrame
    ) -> SchemaHints:
        categorical = list_categorical_columns(X) if isinstance(X, pd.DataFrame) else []
        return SchemaHints(
            declare_columns(table.columns, config.bounds or {}, config.categories or {}, "X"),
            {*categorical, *filter(is_code_name, table.columns)},
            config.segments,
        )

    def _fit_schema(
        self, table: pd.DataFrame, labels: np.ndarray, hints: SchemaHints, budget: Budget
    ) -> Schema:
        if not (schema := fit_schema(table, labels, hints, budget)).columns:
            raise UserError("X: every column is constant, an identifier or free text.")
        return schema

    def _list_column_warnings(self, table: pd.DataFrame, policy: DisclosurePolicy) -> Iterator[str]:
        """Yield warnings on the columns of the training `table` that the model hardly reads."""
        schema, readable = self.schema_, policy.filter_training_rows(table)
        if schema.columns and (unused := [n for n in table if n not in schema.column_names]):
            reason = "constant, an identifier or free text"
            if not len(readable):
                reason = "hidden by the privacy noise; declare it in `bounds` or `categories`"
            yield f"X: the model does not read {format_names(unused)}, as each is {reason}."
        for column in schema.columns:
            if isinstance(column, CategoricalColumn):
                unknown_count = np.sum(column.find_indices(readable[column.name]) < 0)
                if (fraction := unknown_count / len(table)) > 0.5:
                    yield f"X: {fraction:.0%} of {column.name!r} is of no category in the model."

    def _list_warnings(self, table: pd.DataFrame, policy: DisclosurePolicy) -> Iterator[str]:
        """Yield warnings on the columns of the training `table`, and on unmet goals."""
        yield from self._list_column_warnings(table, policy)
        if policy.protects_people and not self.privacy_ledger_:
            yield "epsilon gives no guarantee, as part of the fit read the rows without noise."
        bound, candidate = self.config_.get_fairness_goal().format_bound(), self.candidate_
        if candidate and not candidate.meets_bounds:
            yield f"The model may not meet {bound}: {candidate.describe_shortfall()}."
        elif candidate and not (self.meets_bounds_ and candidate.exceeds_baseline):
            baseline = candidate.system.metrics.baseline_name
            yield f"The model that meets {bound} is hardly better than always giving {baseline}."
        rate = self.config_.selection_rate
        if rate and candidate and abs(candidate.positive_rate - rate) > MAX_RATE_ERROR * rate:
            yield (
                f"The model selects {candidate.positive_rate:.1%} of the rows, where "
                f"selection_rate is {rate:g}. Many scores may be equal."
            )

    def _encode(self, table: pd.DataFrame) -> Any:
        return self.schema_.encode(table, "X")

    @name_estimator_arguments()
    def _compute_features(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self._read_table(convert_to_pandas(X), reset=False)
        features = self._encode(table)
        for message in detect_distribution_shift(self.schema_, table, features, *self._means):
            warnings.warn(f"X: {message}", stacklevel=2)
        return self.embed_features(features)

    def _predict(self, X: Any) -> Predictions:
        features = self._compute_features(X)
        return self.predictor_.predict(features)


def _read_row_arguments(
    config: FairEstimator, labels: np.ndarray, sensitive_features: Any, weights: Any
) -> tuple[EncodedDataset, tuple[Attribute, ...]]:
    """Return the labels, groups and weights as rows without features, and the attributes."""
    attributes, groups = encode_groups(sensitive_features, len(labels))
    if weights is not None:
        if not config.get_method_tags().accepts_weights:
            raise UserError(f"{type(config).__name__} cannot use sample_weight.")
        DisclosurePolicy(config.get_privacy_goal()).validate_weights()
        weights = validate_weights(weights, labels)
    features, group_count = np.zeros((len(labels), 0)), len(attributes[0].values)
    return EncodedDataset(features, labels, groups, group_count, weights), attributes


def _split_rows(config: FairEstimator, row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training rows and of the validation rows.

    Rows are held out only for a bound, a `selection_rate`, or a method that reads validation rows.
    """
    goal, validation_count = config.get_fairness_goal(), 0
    if goal.has_bound or goal.selection_rate or config.reads_validation_rows():
        validation_count = max(1, round(config.validation_share * row_count))
    order = np.random.default_rng(seed).permutation(row_count)
    return order[validation_count:], order[:validation_count]


def _validate_distinct_people(table: pd.DataFrame, rows: EncodedDataset) -> None:
    other_columns = [rows.sensitive_features, rows.labels]
    record_ids = detect_copies(table, other_columns, counts_all_equal_rows=False)
    hint = "Keep one row of each person, or set copies=False if they are different people."
    validate_copies(record_ids, "X", hint)


def _validate_scores(predictor: Predictor, rows: EncodedDataset) -> None:
    """Raise `UserError` unless a plug-in's scores on `rows` have the form that the target needs."""
    scores = predictor.predict(rows.features, rows.sensitive_features).scores
    is_amount = isinstance(rows.target, AmountTarget)
    if scores is None:
        if is_amount:
            raise UserError(f"`Predictions.scores` is None. {_AMOUNT_SCORE_HINT}")
        return
    if scores.shape != (shape := (len(rows), *rows.target.score_shape)):
        raise UserError(f"`Predictions.scores` has the shape {scores.shape}. Expected {shape}.")
    if ((scores >= 0) & (scores <= 1)).all():
        return
    if is_amount:
        raise UserError(f"the regressor's scores are not all in [0, 1]. {_AMOUNT_SCORE_HINT}")
    raise UserError(
        "the classifier's scores are not all in [0, 1]. `predict_proba` and "
        "`Predictions.scores` must be probabilities: apply a sigmoid to logits."
    )


def _select_device(config: MethodConfig, row_count: int) -> str:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UserError("device is cuda, but there is no GPU that PyTorch can use.")
    return config.select_device(row_count, has_gpu=torch.cuda.is_available())
