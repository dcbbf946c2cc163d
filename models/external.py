"""Give any scikit-learn classifier the interface that a study's trial calls."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from fairveil.core.errors import UserError
from fairveil.core.settings import declare_parameters
from fairveil.models.classifier import FairClassifier
from fairveil.models.config import ConstraintConfig, MethodTags
from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fitting import FitContext, FitResult

_GROUPS = "sensitive_features"


@dataclass(frozen=True)
class ExternalPredictor:
    """A fitted classifier of encoded features. `seed` fixes the decisions of a randomized one.

    If there are `other_estimators`, the score is the mean of all the estimators' scores.
    """

    estimator: Any
    seed: int = 0
    other_estimators: tuple[Any, ...] = ()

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

        name, row_count = type(self.estimator).__name__, len(features)
        if not row_count:
            return Predictions(np.zeros(0, bool), np.zeros(0))
        decisions = call(self.estimator.predict).ravel()
        if len(decisions) != row_count or not np.isin(decisions, (0, 1)).all():
            raise ValueError(f"{name}.predict must return 0 or 1 for each row")
        if not hasattr(self.estimator, "predict_proba"):
            return Predictions(decisions == 1)
        estimators = self.estimator, *self.other_estimators
        probabilities = np.mean([call(estimator.predict_proba) for estimator in estimators], axis=0)
        if probabilities.shape != (row_count, 2) or not np.isfinite(probabilities).all():
            raise ValueError(f"{name}.predict_proba must return two finite columns for each row")
        return Predictions(decisions == 1, probabilities[:, 1])


@declare_parameters
class ExternalClassifier(ConstraintConfig, FairClassifier):
    """An adapter that fits a clone of the scikit-learn classifier `estimator`.

    The clone's unset `random_state` parameters get the trial's seed.
    """

    estimator: Any = None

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
        estimator.fit(train.features.astype(float), train.labels.copy(), **groups, **weights)
        return ExternalPredictor(estimator, seed)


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
