"""Give any scikit-learn classifier or regressor the interface that a study's trial calls."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from fairveil.core.errors import UserError
from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairEstimator
from fairveil.models.config import TARGET_DESCRIPTIONS, ConstraintConfig, MethodTags
from fairveil.models.data import EncodedDataset, Predictions, decide_by_scores
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.goals import ALL_TASKS, Task
from fairveil.models.target import AmountTarget

_GROUPS = "sensitive_features"
_MethodCaller = Callable[[Callable[..., Any]], np.ndarray]  # calls a method on the predicted rows


@dataclass(frozen=True)
class ExternalPredictor:
    """A fitted estimator of encoded features. `seed` fixes the decisions of a randomized one.

    If there are `other_estimators`, the score is the mean of all the estimators' scores. The
    fields have plain types, so that loading them needs no trust.
    """

    estimator: Any
    seed: int = 0
    other_estimators: tuple[Any, ...] = ()
    class_count: int = 2
    amount_range: tuple[float, float] | None = None  # a regressor's predictions are clipped to it

    @classmethod
    def average(cls, predictors: Sequence[Self]) -> Self:
        first, *others = predictors
        return replace(first, other_estimators=tuple(other.estimator for other in others))

    @property
    def needs_groups(self) -> bool:
        return _GROUPS in inspect.signature(self.estimator.predict).parameters

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        def call(method: Callable[..., Any]) -> np.ndarray:
            optional_arguments = {_GROUPS: sensitive_features, "random_state": self.seed}
            accepted = optional_arguments.keys() & inspect.signature(method).parameters
            return np.asarray(
                method(features.astype(float), **{key: optional_arguments[key] for key in accepted})
            )

        if not (row_count := len(features)):
            shape = (0,) if self.class_count == 2 else (0, self.class_count)
            return decide_by_scores(np.zeros(shape))
        if self.amount_range:
            amounts = self._predict_amounts(call, row_count)
            return decide_by_scores(AmountTarget(*self.amount_range).encode_labels(amounts))
        decisions, scores = self._predict_classes(call, row_count)
        if self.class_count == 2:
            return Predictions(decisions == 1, None if scores is None else scores[:, 1])
        return Predictions(decisions.astype(int), scores)

    def _predict_amounts(self, call: _MethodCaller, row_count: int) -> np.ndarray:
        estimators = self.estimator, *self.other_estimators
        amounts = np.mean([call(estimator.predict).ravel() for estimator in estimators], 0, float)
        if len(amounts) != row_count or not np.isfinite(amounts).all():
            name = type(self.estimator).__name__
            raise ValueError(f"{name}.predict must return one finite amount for each row")
        return amounts

    def _predict_classes(self, call: _MethodCaller, row_count: int) -> Predictions:
        """Return the class indices, and any probabilities as [row, class]."""
        name, class_count = type(self.estimator).__name__, self.class_count
        decisions = call(self.estimator.predict).ravel()
        if len(decisions) != row_count or not np.isin(decisions, range(class_count)).all():
            expected = "0 or 1" if class_count == 2 else f"a class from 0 to {class_count - 1}"
            raise ValueError(f"{name}.predict must return {expected} for each row")
        if not hasattr(self.estimator, "predict_proba"):
            return Predictions(decisions)

        def compute_probabilities(estimator: Any) -> np.ndarray:
            values, seen = call(estimator.predict_proba), getattr(estimator, "classes_", ())
            if class_count > 2 and values.shape == (row_count, len(seen)):
                values = values @ np.eye(class_count)[seen]  # a fold may lack a rare class
            if values.shape != (row_count, class_count) or not np.isfinite(values).all():
                count = "two" if class_count == 2 else class_count
                raise ValueError(
                    f"{name}.predict_proba must return {count} finite columns for each row"
                )
            return values

        estimators = self.estimator, *self.other_estimators
        return Predictions(decisions, np.mean(list(map(compute_probabilities, estimators)), axis=0))


@declare_parameters
class ExternalEstimator(ConstraintConfig, FairEstimator):
    """An adapter that fits a clone of the scikit-learn classifier or regressor `estimator`.

    The clone's unset `random_state` parameters get the trial's seed. It is fitted to class indices,
    or to amounts in their own unit, which are clipped to the target's range as for every method.
    """

    TASKS = ALL_TASKS

    estimator: Any = None

    def validate_task(self, task: Task) -> None:
        actual = get_estimator_type(self.estimator)
        expected = "regressor" if task == "regression" else "classifier"
        if actual in ("classifier", "regressor") and actual != expected:
            raise UserError(
                f"{type(self.estimator).__name__} is a {actual}, and the target has "
                f"{TARGET_DESCRIPTIONS[task]}. Name a {expected} in method.kind, or change "
                "data.task."
            )
        super().validate_task(task)
        if task != "regression":
            self.validate_scores()

    def validate_scores(self) -> None:
        """Raise `UserError` if a key needs a classifier's scores, and `estimator` gives none."""
        is_set = {
            "max_gap": self.max_gap,
            "min_ratio": self.min_ratio,
            "selection_rate": self.selection_rate,
            "threshold": self.threshold != "auto",
        }
        key = next(filter(is_set.get, is_set), None)
        if key and not hasattr(self.estimator, "predict_proba"):
            raise UserError(f"{key} needs scores, and it has no `predict_proba`")

    def get_method_tags(self) -> MethodTags:
        return replace(
            super().get_method_tags(),
            accepts_weights=has_fit_parameter(self.estimator, "sample_weight"),
        )

    def fit_predictor(self, config: Any, train: EncodedDataset, context: FitContext) -> FitResult:
        fit_scorer = partial(self._fit_clone, seed=context.seed)
        if not config.has_bound:
            return FitResult(fit_scorer(train))
        from fairveil.models.boosting.cross_fitting import fit_adjustable  # slow to import

        return fit_adjustable(fit_scorer, ExternalPredictor.average, train, context)

    def _fit_clone(self, train: EncodedDataset, seed: int) -> ExternalPredictor:
        estimator = clone(self.estimator, safe=False)
        if hasattr(estimator, "get_params"):
            unset = (key for key, value in estimator.get_params().items() if value is None)
            seeds = {key: seed for key in unset if key.split("__")[-1] == "random_state"}
            estimator.set_params(**seeds)
        groups = (
            {_GROUPS: train.sensitive_features.copy()} if _accepts_groups(estimator.fit) else {}
        )
        weights = {} if train.weights is None else {"sample_weight": train.unit_weights}
        target, y, amount_range = train.target, train.labels.copy(), None
        if isinstance(target, AmountTarget):
            assert train.amounts is not None
            amount_range = target.low, target.high
            y = train.amounts.clip(*amount_range)
        estimator.fit(train.features.astype(float), y, **groups, **weights)
        return ExternalPredictor(estimator, seed, (), target.class_count, amount_range)


def get_estimator_type(estimator: Any) -> str | None:
    """Return "classifier", "regressor" or another type, or None if `estimator` shows none."""
    with suppress(AttributeError):  # raised for an estimator without scikit-learn's tags
        if estimator_type := get_tags(estimator).estimator_type:
            return estimator_type
    if isinstance(estimator, ClassifierMixin) or hasattr(estimator, "predict_proba"):
        return "classifier"
    return "regressor" if isinstance(estimator, RegressorMixin) else None


def validate_estimator(estimator: Any) -> None:
    """Raise `ValueError` unless `estimator` has `fit`, `predict` and valid parameters."""
    for method in ("fit", "predict"):
        if not hasattr(type(estimator), method):
            raise UserError(f"it has no `{method}` method")
    clone(estimator, safe=False)  # fails if the constructor alters its arguments
    nested = estimator.get_params().values() if hasattr(estimator, "get_params") else ()
    for candidate in (estimator, *nested):
        if hasattr(candidate, "_parameter_constraints") and not isinstance(candidate, type):
            candidate._validate_params()  # scikit-learn otherwise defers this to `fit`


def _accepts_groups(fit: Callable[..., Any]) -> bool:
    """Return whether `fit` accepts the keyword argument `sensitive_features`.

    `**kwargs` counts, because fairlearn takes the groups that way. scikit-learn's own `**kwargs` do
    not count, because its meta-estimators reject the groups.
    """
    parameters = inspect.signature(fit).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return _GROUPS in parameters or (has_kwargs and not fit.__module__.startswith("sklearn."))
