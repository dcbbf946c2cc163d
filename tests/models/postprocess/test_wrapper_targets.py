"""`FairPostprocessor` around a classifier of several classes, and around a regressor."""

import pickle

import numpy as np
import pytest
from sklearn.base import is_classifier, is_regressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeRegressor

from fairveil import FairPostprocessor
from tests.support.populations import generate_earnings, measure_prediction_gap

INPUTS = ["income", "debt", "hobby"]
TRAIN, ADJUST, FRESH = (generate_earnings(n, seed) for seed, n in enumerate([1500, 6000, 10_000]))


def get_target_name(model):
    return "wage" if is_regressor(model) else "grade"


def fit_model(model):
    return model.fit(TRAIN[INPUTS], TRAIN[get_target_name(model)])


def adjust(estimator, table=ADJUST, **settings):
    model = FairPostprocessor(estimator, **{"max_gap": 0.08, "random_state": 0} | settings)
    return model.fit(table[INPUTS], table[get_target_name(model)], sensitive_features=table["sex"])


@pytest.mark.filterwarnings("ignore:The model may not meet")
@pytest.mark.parametrize(
    "create_arguments",
    [
        lambda: {"estimator": LogisticRegression()},
        lambda: {"estimator": FrozenEstimator(fit_model(LinearSVC()))},
        lambda: {"estimator": fit_model(LogisticRegression()), "prefit": True, "epsilon": 8},
        lambda: {"estimator": make_pipeline(LinearRegression())},
        lambda: {"estimator": FrozenEstimator(fit_model(LinearRegression()))},
        lambda: {"estimator": fit_model(LinearRegression()), "prefit": True, "epsilon": 8},
    ],
    ids=["classes", "margins", "private classes", "amount", "frozen amount", "private amount"],
)
def test_the_bound_holds_on_fresh_rows_without_the_groups(create_arguments):
    model, inputs = adjust(**create_arguments()), FRESH[INPUTS]
    predictions, wrapped = pickle.loads(pickle.dumps(model)).predict(inputs), model.estimators_[0]
    assert model.meets_bounds_ or model.epsilon
    assert measure_prediction_gap(wrapped.predict(inputs), FRESH["sex"]) > 0.17
    assert measure_prediction_gap(predictions, FRESH["sex"]) < (0.12 if model.epsilon else 0.09)
    truth = FRESH[get_target_name(model)]
    assert model.score(inputs, truth) > wrapped.score(inputs, truth) - 0.08
    assert (model.privacy_ledger_ is not None) == bool(model.epsilon)
    if is_classifier(model):
        likeliest = model.classes_[model.predict_proba(inputs).argmax(axis=1)]
        np.testing.assert_array_equal(likeliest, predictions)


@pytest.mark.parametrize("prefit", [False, True])
@pytest.mark.parametrize("create_model", [LogisticRegression, LinearRegression])
def test_without_a_bound_the_predictions_are_the_wrapped_models(create_model, prefit):
    wrapped, inputs = fit_model(create_model()), 3 * FRESH[INPUTS][:500]  # beyond the range of y
    model = FairPostprocessor(wrapped, prefit=prefit)
    np.testing.assert_array_equal(fit_model(model).predict(inputs), wrapped.predict(inputs))
    assert is_regressor(model) == is_regressor(wrapped) != is_classifier(model)
    assert hasattr(model, "predict_proba") == hasattr(model, "classes_") == is_classifier(wrapped)
    if is_classifier(wrapped):
        np.testing.assert_array_equal(model.predict_proba(inputs), wrapped.predict_proba(inputs))


@pytest.mark.parametrize("create_model", [LogisticRegression, LinearRegression])
def test_a_loose_bound_keeps_the_wrapped_models_predictions(create_model):
    wrapped, inputs = fit_model(create_model()), ADJUST[INPUTS][:500]
    model = adjust(wrapped, ADJUST[:1000], prefit=True, max_gap=0.9)
    actual, expected, target = model.predict(inputs), wrapped.predict(inputs), model.schema_.target
    if is_regressor(wrapped):
        np.testing.assert_allclose(actual, expected.clip(target.low, target.high), rtol=1e-6)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(20, random_state=0),
        RandomForestRegressor(20, random_state=0),
        DecisionTreeRegressor(random_state=0),
    ],
    ids=repr,
)
def test_model_that_memorized_the_rows_gets_no_claim(model):
    with pytest.warns(UserWarning, match="probably trained on them"):
        assert adjust(fit_model(model), TRAIN, prefit=True, max_gap=0.6).meets_bounds_ is False
    assert adjust(model, ADJUST[:1500], prefit=True, max_gap=0.6).meets_bounds_


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        (LogisticRegression(), {"threshold": 0.3}, "threshold is about a positive decision"),
        (LinearRegression(), {"min_ratio": 0.8}, "min_ratio is about a positive decision"),
        (LinearRegression(), {"epsilon": 1}, "set prefit=True"),
        (LogisticRegression(), {"target_bounds": (0, 1)}, "estimator is no regressor"),
    ],
)
def test_invalid_setting_is_refused(model, settings, expected):
    with pytest.raises(ValueError, match=expected):
        adjust(model, **settings)
