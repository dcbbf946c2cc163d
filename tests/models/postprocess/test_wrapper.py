"""`FairPostprocessor` around scikit-learn's models."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from fairveil import FairPostprocessor
from tests.support.populations import INPUTS, generate_population, measure_gap

BOUNDS = {"sex": 0.05, "race": 0.1}
TRAIN, ADJUST, FRESH = (generate_population(n, seed) for seed, n in enumerate([2000, 8000, 40_000]))


def create_pipeline(classifier):
    encoder = make_column_transformer(
        (OneHotEncoder(), ["district"]), ("passthrough", ["income", "debt", "hobby"])
    )
    return make_pipeline(encoder, classifier)


def fit_pipeline(classifier=None):
    classifier = LogisticRegression() if classifier is None else classifier
    return create_pipeline(classifier).fit(TRAIN[INPUTS], TRAIN["repaid"])


def adjust(estimator, inputs=INPUTS, table=ADJUST, **settings):
    model = FairPostprocessor(estimator, **{"max_gap": BOUNDS, "random_state": 0} | settings)
    return model.fit(table[inputs], table["repaid"], sensitive_features=table[["sex", "race"]])


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@parametrize_with_checks([FairPostprocessor(LogisticRegression())])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "create_arguments",
    [
        lambda: {"estimator": fit_pipeline(), "prefit": True},
        lambda: {"estimator": FrozenEstimator(fit_pipeline(LinearSVC()))},
        lambda: {"estimator": create_pipeline(RandomForestClassifier(20, random_state=0))},
        lambda: {"estimator": fit_pipeline(), "prefit": True, "epsilon": 8},
    ],
    ids=["prefit", "frozen margins", "unfitted forest", "private"],
)
def test_each_bound_holds_on_fresh_rows_without_the_groups(create_arguments):
    model = adjust(**create_arguments())
    decisions = pickle.loads(pickle.dumps(model)).predict(FRESH[INPUTS])
    assert model.meets_bounds_
    assert measure_gap(model.estimators_[0].predict(FRESH[INPUTS]), FRESH["sex"]) > 0.15
    for name, bound in BOUNDS.items():
        assert measure_gap(decisions, FRESH[name]) < bound + 0.012
    assert (decisions == FRESH["repaid"]).mean() > 0.77
    assert (model.privacy_ledger_ is not None) == bool(model.epsilon)


def test_loose_bound_keeps_the_wrapped_models_decisions_also_for_a_rare_positive_label():
    pipeline = fit_pipeline(LogisticRegression(class_weight={"no": 1, "yes": 0.05}))
    for positive in ("yes", "no"):
        model = adjust(pipeline, prefit=True, max_gap=0.9, positive=positive)
        np.testing.assert_array_equal(model.predict(FRESH[INPUTS]), pipeline.predict(FRESH[INPUTS]))


def test_sensitive_columns_in_x_are_not_read_under_any_name():
    table = ADJUST.assign(title=ADJUST["sex"].map({"F": "Ms", "M": "Mr"}))
    model = adjust(fit_pipeline(), [*INPUTS, "sex", "race", "title"], table, prefit=True)
    assert model.schema_.column_names[:-1] == INPUTS
    assert len(model.predict(FRESH[INPUTS])) == len(FRESH)


def test_sensitive_as_input_needs_the_groups_and_is_no_less_accurate():
    inputs, pipeline = FRESH[INPUTS], fit_pipeline()
    blind, aware = (adjust(pipeline, prefit=True, sensitive_as_input=b) for b in (False, True))
    decisions = aware.predict(inputs, sensitive_features=FRESH[["race", "sex"]])
    np.testing.assert_array_equal(decisions, aware.predict(FRESH[[*INPUTS, "sex", "race"]]))
    assert (decisions == FRESH["repaid"]).mean() > (blind.predict(inputs) == FRESH["repaid"]).mean()
    with pytest.raises(ValueError, match="predict needs 'sex', 'race'"):
        aware.predict(inputs)


def test_clone_keeps_a_prefit_model_fitted():
    model = clone(FairPostprocessor(fit_pipeline(), prefit=True, max_gap=0.1))
    assert model.fit(
        ADJUST[INPUTS], ADJUST["repaid"], sensitive_features=ADJUST["sex"]
    ).meets_bounds_


def test_model_that_memorized_the_rows_gets_no_claim():
    pipeline = fit_pipeline(RandomForestClassifier(30, random_state=0))
    with pytest.warns(UserWarning, match="probably trained on them"):
        model = adjust(pipeline, table=TRAIN, prefit=True, max_gap=0.6)
    assert model.meets_bounds_ is False


@pytest.mark.parametrize(
    ("create_arguments", "expected"),
    [
        (lambda: {"estimator": LinearRegression()}, "neither predict_proba nor decision_function"),
        (lambda: {"estimator": LogisticRegression(), "prefit": True}, "prefit is True, but"),
        (lambda: {"estimator": fit_pipeline(), "epsilon": 1}, "set prefit=True"),
        (
            lambda: {
                "estimator": fit_pipeline(),
                "prefit": True,
                "table": ADJUST.replace("no", "N"),
            },
            "the wrapped model has 'no', 'yes'",
        ),
    ],
)
def test_invalid_model_is_refused(create_arguments, expected):
    with pytest.raises(ValueError, match=expected):
        adjust(**create_arguments())
