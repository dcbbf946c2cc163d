"""The scikit-learn interface that every method has, and the steps that all their fits share."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fairveil.models.config import (
    DEFAULT_VALIDATION_SHARE,
    Fraction,
    Label,
    MethodConfig,
    SegmentCount,
    declare_parameters,
    get_values,
    validate_settings,
)
from fairveil.models.data import EncodedDataset, Predictions, Predictor
from fairveil.models.errors import UserError
from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.fairness.criteria import validate_strata
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD, ThresholdedPredictor
from fairveil.models.fairness.one_round_search import BatchScorer, search_in_one_round
from fairveil.models.fairness.operating_point import (
    QUANTILE_FRACTION,
    QUANTILE_STEP_COUNT,
    ReferenceRows,
    create_rule,
    derive_threshold,
    meet_selection_rate,
)
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.fairness.search import PRIVATE_CANDIDATE_COUNT, search_candidates
from fairveil.models.parser_options import ParserOptions
from fairveil.models.preprocessing.derivation import derive_schema, is_code_name
from fairveil.models.preprocessing.normalization import list_categorical_columns, normalize_frame
from fairveil.models.preprocessing.percentages import list_schema_settings
from fairveil.models.preprocessing.private_schema import estimate_schema
from fairveil.models.preprocessing.schema import Schema, declare_columns
from fairveil.models.preprocessing.shift import detect_distribution_shift
from fairveil.models.preprocessing.targets import encode_groups, encode_labels
from fairveil.models.privacy.fit_budgets import PrivacyBudgets
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import GradientAggregator


class EpochListener(Protocol):
    def __call__(
        self, metrics: dict[str, float], decide: Callable[[Any], np.ndarray] | None = None, /
    ) -> None:
        """`metrics` are recorded as they are, so under ε they must be within the budget.

        `decide` maps features to the current model's decisions, for the validation metrics.
        """


@dataclass(frozen=True)
class FitContext:
    """What a fit is given besides its training rows."""

    schema: Schema
    validation: EncodedDataset
    seed: int = 0  # of the initial weights, and never of privacy noise
    budgets: PrivacyBudgets | None = None  # under `epsilon`; reserve before the first epoch ends
    device: str = "cpu"
    on_epoch: EpochListener | None = None
    aggregator: GradientAggregator | None = None  # over training rows that are already encrypted
    recorder: StepRecorder = field(default_factory=StepRecorder)
    threshold: float = DEFAULT_THRESHOLD  # on the label's probability, where fairness must hold
    owner_scorer: BatchScorer | None = None  # where only their owners can read the held-out rows


@dataclass(frozen=True)
class FitResult:
    """What `fit_predictor` returns."""

    predictor: Predictor
    adjustment: ScoreAdjustment | None = None  # required under `max_gap`
    metrics: dict[str, float] = field(default_factory=dict)
    resolved: dict[str, Any] = field(default_factory=dict)  # the values that replaced `AUTO`
    base_rate: float | None = None  # of the positive label, in training rows that are encrypted


@declare_parameters
class FairClassifier(MethodConfig, ClassifierMixin, BaseEstimator):
    """A binary classifier of tables. A subclass implements `fit_predictor`.

    The arguments below replace a study's `data` section.

    Args:
        bounds: Declares numeric columns, as `{"age": (18, 90)}`.
        segments: The linear pieces of each numeric column. By default they follow the data.
        categories: Declares categorical columns, as `{"sector": ["care", "retail"]}`.
        positive: The positive label. `fairness="opportunity"` needs it, unless the labels are
            0/1, -1/1, no/yes or booleans.
        validation_share: The fraction of the rows that is held out, if the fit needs any.
        decimal, day_first: Settle numbers and dates in text, such as 1,234 and 01/02/2024.
        percent: Whether the text 12% is 0.12, which is the default, or 12.
        random_state: Fixes the held-out rows and the initial weights, and never privacy noise.

    Attributes:
        classes_: The two labels, sorted.
        schema_: How each column is encoded.
        threshold_: The probability of the positive label over which `predict` gives it.
        config_: The hyperparameters, with every default resolved.
        privacy_ledger_: The releases that the fit made, and their ε. None without a guarantee.
    """

    # Requested by default, so that metadata routing needs no `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sensitive_features": True}

    bounds: Mapping[str, tuple[float, ...]] | None = None
    segments: SegmentCount | None = None
    categories: Mapping[str, tuple[Label, ...]] | None = None
    positive: Label | None = None
    validation_share: Fraction = DEFAULT_VALIDATION_SHARE
    decimal: Literal["point", "comma"] | None = None
    percent: Literal["fraction", "number"] | None = None
    day_first: bool | None = None
    random_state: Any = None

    def fit(self, X: Any, y: ArrayLike, *, sensitive_features: ArrayLike | None = None) -> Self:
        """Fit the encoding of the columns, and then the model.

        Args:
            X: A DataFrame or a 2-D array of numbers, text, categories, dates and missing values.
            y: One of two labels for each row.
            sensitive_features: Each row's group. Several columns are crossed.

        Raises:
            ValueError: If a hyperparameter or the data is invalid, or training diverges.
        """
        config = self._begin_fit(has_groups=sensitive_features is not None)
        tags, table = config.get_method_tags(), self._read_table(X, reset=True)
        if tags.delta and not tags.epsilon:
            raise UserError("delta guarantees nothing by itself. Set epsilon too.")
        self.classes_, self._positive_index, labels = encode_labels(y, config.positive, tags)
        group_names, groups = encode_groups(sensitive_features, len(table))
        check_consistent_length(table, labels, groups)

        seed = int(check_random_state(self.random_state).randint(2**31))
        is_held_out = tags.has_bound or tags.selection_rate or config.reads_validation_rows()
        validation_count = max(1, round(config.validation_share * len(table))) if is_held_out else 0
        validation_indices, train_indices = np.split(
            np.random.default_rng(seed).permutation(len(table)), [validation_count]
        )
        budgets = PrivacyBudgets.from_tags(tags, len(train_indices), validation_count)
        categorical = list_categorical_columns(X) if isinstance(X, pd.DataFrame) else []
        self.schema_ = self._fit_schema(
            config, table.iloc[train_indices], labels[train_indices], categorical, budgets
        )
        train, validation = (
            EncodedDataset(self._encode(table.iloc[i]), labels[i], groups[i], len(group_names))
            for i in (train_indices, validation_indices)
        )
        validate_strata(train, tags, group_names, "y")
        device = _select_device(config, len(train))
        self._fit(config, train, FitContext(self.schema_, validation, seed, budgets, device))
        self._means = np.array(self.schema_.center), 1.0  # the true ones are outside the budget
        if self.schema_.columns and not budgets:
            self._means = train.features.mean(axis=0), 0.0
        if budgets and not self.privacy_ledger_:
            warnings.warn(
                "Part of the fit read the rows without noise, so epsilon guarantees nothing.",
                stacklevel=2,
            )
        if self.candidate_ and not self.candidate_.is_acceptable:
            warnings.warn(
                f"No useful model meets {tags.format_bound()} on the validation rows. The fitted "
                f"one has a gap of {self.candidate_.gap:.3f}.",
                stacklevel=2,
            )
        return self

    def fit_encoded(self, train: EncodedDataset, context: FitContext) -> Self:
        """Fit `predictor_` to rows that are already split and encoded, as a study's trial does."""
        self._fit(self._begin_fit(has_groups=True), train, context)
        return self

    def fit_predictor(self, config: Any, train: EncodedDataset, context: FitContext) -> FitResult:
        """Train the model. `config` is a validated copy of this estimator's hyperparameters."""
        raise NotImplementedError

    def validate_config(self) -> Self:
        """A copy of the hyperparameters, converted to their declared types."""
        config = validate_settings(type(self), get_values(self)).apply_defaults()
        config.validate_combination()
        return config

    def embed_features(self, features: Any) -> np.ndarray:
        """Map `EncodedDataset.features` to the input of `predictor_`."""
        return features

    def embed_dataset(self, dataset: EncodedDataset) -> EncodedDataset:
        return replace(dataset, features=self.embed_features(dataset.features))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's predicted label, one of `classes_`."""
        is_positive = self._predict(X).decisions
        return self.classes_[np.where(is_positive, self._positive_index, 1 - self._positive_index)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's score for each of `classes_`: [rows, 2]."""
        decisions, scores = self._predict(X)
        scores = decisions.astype(float) if scores is None else scores
        return np.column_stack(
            [1 - scores, scores] if self._positive_index else [scores, 1 - scores]
        )

    def __sklearn_tags__(self) -> Tags:
        tags, method_tags = super().__sklearn_tags__(), self.get_method_tags()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = method_tags.is_encrypted or method_tags.epsilon is not None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "predictor_")

    def _begin_fit(self, *, has_groups: bool) -> Self:
        self.__dict__.pop("predictor_", None)  # a failed fit must not leave the earlier model
        config, values = self.validate_config(), get_values(self)
        if has_groups or not config.get_method_tags().is_fair:
            return config
        message = f"{type(self).__name__}.fit received no sensitive_features"
        if values.get("max_gap") or values.get("min_ratio") or values.get("fairness_weight"):
            raise UserError(f"{message}, which max_gap, min_ratio and fairness_weight need.")
        warnings.warn(f"{message}, so the model has no fairness term.", stacklevel=3)
        return config.copy_with(fairness_weight=0.0)

    def _fit(self, config: Self, train: EncodedDataset, context: FitContext) -> None:
        tags, budgets = config.get_method_tags(), context.budgets
        if bool(tags.epsilon) != bool(budgets):
            raise ValueError("context.budgets must be set if and only if epsilon is")
        validation_budget = budgets.validation if budgets else None
        reference = ReferenceRows(context.validation, validation_budget)
        if len(train):
            reference = ReferenceRows(
                train, budgets.training if budgets else None, context.recorder
            )
        threshold = (
            DEFAULT_THRESHOLD if config.selection_rate else reference.choose_threshold(config)
        )
        calibrate = reference.reserve_calibration() if config.needs_calibration() else None
        quantile_mechanism = search_mechanism = None
        if validation_budget and config.selection_rate:
            quantile_mechanism = validation_budget.reserve(
                fraction=QUANTILE_FRACTION if tags.has_bound else 0.9, steps=QUANTILE_STEP_COUNT
            )
        if validation_budget and tags.has_bound:
            fraction = 0.5 if config.reads_validation_rows() else 1
            step_count = 1 if context.owner_scorer else PRIVATE_CANDIDATE_COUNT
            search_mechanism = validation_budget.reserve(fraction=fraction, steps=step_count)

        result = self.fit_predictor(config, train, replace(context, threshold=threshold))
        if budgets and not budgets.training.is_exhausted:
            raise UserError(
                f"{type(self).__name__} left part of its training budget unreserved, so its ledger "
                "may not cover the fit. Its last `reserve` must have fraction=1."
            )
        if result.base_rate is not None and not len(reference.dataset):
            threshold = derive_threshold(config, result.base_rate)
        predictor, self.candidate_, density = result.predictor, None, 1.0

        def compute_scores(dataset: EncodedDataset) -> Any:
            return predictor.predict(
                self.embed_features(dataset.features), dataset.sensitive_features
            ).scores

        rule = create_rule(
            threshold, calibrate(compute_scores(reference.dataset)) if calibrate else ()
        )
        if config.selection_rate:
            scores, weights = compute_scores(context.validation), context.validation.weights
            rule, density = meet_selection_rate(
                rule, scores, weights, config.selection_rate, quantile_mechanism
            )
        if tags.has_bound:
            if result.adjustment is None:
                raise UserError(
                    f"{type(self).__name__} does not support {tags.format_bound()}. Remove it."
                )
            if context.owner_scorer:
                self.candidate_ = search_in_one_round(
                    result.adjustment, context.owner_scorer, search_mechanism, tags, rule
                )
            else:
                scorer = HoldoutScorer(self.embed_dataset(context.validation), search_mechanism)
                self.candidate_ = search_candidates(result.adjustment, scorer, tags, rule, density)
            predictor = self.candidate_.predictor
        self.threshold_ = rule.threshold
        self.privacy_ledger_ = budgets.get_ledger() if budgets else None
        self.resolved_parameters_, self.fit_metrics_ = result.resolved, result.metrics
        self.config_ = config.copy_with(**result.resolved)
        self.predictor_ = ThresholdedPredictor(predictor, rule)

    def _read_table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        table = X
        if not isinstance(X, pd.DataFrame):
            array = check_array(X, dtype=None, ensure_all_finite="allow-nan", estimator=self)
            table = pd.DataFrame(array).add_prefix("x").infer_objects()
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self._column_names = list(map(str, table.columns))
        options = ParserOptions(
            decimal=self.decimal, day_first=self.day_first, percent=self.percent
        )
        settings = list_schema_settings(self.bounds or {}, self.categories or {}) if reset else []
        return normalize_frame(
            table.set_axis(self._column_names, axis=1), "X", options, settings=settings
        )

    def _fit_schema(
        self,
        config: Self,
        table: pd.DataFrame,
        labels: np.ndarray,
        categorical: list[str],
        budgets: PrivacyBudgets | None,
    ) -> Schema:
        declared = declare_columns(table.columns, config.bounds or {}, config.categories or {}, "X")
        nominal = {*categorical, *filter(is_code_name, table.columns)}
        if budgets:
            return estimate_schema(table, declared, budgets.training, nominal, config.segments)
        schema = derive_schema(table, labels, declared, nominal, config.segments)
        if not schema.columns:
            raise UserError("X: every column is constant, an identifier or free text.")
        return schema

    def _encode(self, table: pd.DataFrame) -> Any:
        return self.schema_.encode(table, "X")

    def _compute_features(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self._read_table(X, reset=False)
        features = self._encode(table)
        for message in detect_distribution_shift(self.schema_, table, features, *self._means):
            warnings.warn(f"X: {message}", stacklevel=2)
        return self.embed_features(features)

    def _predict(self, X: Any) -> Predictions:
        features = self._compute_features(X)
        return self.predictor_.predict(features)


def _select_device(config: MethodConfig, row_count: int) -> str:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UserError("device is cuda, but there is no GPU that PyTorch can use.")
    return config.select_device(row_count, has_gpu=torch.cuda.is_available())
