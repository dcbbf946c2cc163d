"""`FairPostprocessor` around scikit-learn's models."""

import pickle
import re

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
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
@parametrize_with_checks(
    [FairPostprocessor(LogisticRegression()), FairPostprocessor(LinearRegression())]
)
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
    assert model.meets_bounds_ or model.epsilon  # seven noised candidates sometimes fall short
    assert measure_gap(model.estimators_[0].predict(FRESH[INPUTS]), FRESH["sex"]) > 0.15
    for name, bound in BOUNDS.items():
        assert measure_gap(decisions, FRESH[name]) < bound + 0.02
    assert (decisions == FRESH["repaid"]).mean() > 0.75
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
    with pytest.raises(ValueError, match="index of sensitive_features"):
        aware.predict(inputs, sensitive_features=FRESH[["sex", "race"]][::-1])


def test_clone_keeps_a_prefit_model_fitted():
    model = clone(FairPostprocessor(fit_pipeline(), prefit=True, max_gap=0.1))
    assert model.fit(
        ADJUST[INPUTS], ADJUST["repaid"], sensitive_features=ADJUST["sex"]
    ).meets_bounds_


@pytest.mark.parametrize("min_samples_leaf", [1, 3])
def test_model_that_memorized_the_rows_gets_no_claim(min_samples_leaf):
    forest = RandomForestClassifier(30, min_samples_leaf=min_samples_leaf, random_state=0)
    with pytest.warns(UserWarning, match="probably trained on them"):
        model = adjust(pipeline := fit_pipeline(forest), table=TRAIN, prefit=True, max_gap=0.6)
    assert model.meets_bounds_ is False
    assert adjust(pipeline, prefit=True, max_gap=0.6).meets_bounds_


class Scorecard:
    """A model that gives points from about 300 to 850, and approves from 600."""

    classes_ = np.array(["no", "yes"])

    def decision_function(self, X):
        return 580 + 90 * X["income"] - 50 * X["debt"]

    def predict(self, X):
        return self.classes_[(self.decision_function(X) >= 600).astype(int)]


@pytest.mark.parametrize(
    "create_model",
    [
        Scorecard,
        lambda: fit_pipeline(FixedThresholdClassifier(LogisticRegression(), threshold=0.7)),
    ],
)
def test_wrapped_models_own_threshold_is_kept_and_can_be_replaced_by_a_rate(create_model):
    model, inputs = create_model(), FRESH[INPUTS]
    loose = adjust(model, prefit=True, max_gap=0.9)
    assert (loose.predict(inputs) == model.predict(inputs)).mean() > 0.999
    selective = adjust(model, prefit=True, selection_rate=0.2)
    assert (selective.predict(inputs) == "yes").mean() == pytest.approx(0.2, abs=0.02)


def test_tied_scores_are_selected_whole_and_the_missed_rate_is_reported():
    stump = fit_pipeline(DecisionTreeClassifier(max_depth=1))
    with pytest.warns(UserWarning, match="where selection_rate is 0.1"):
        model = adjust(stump, prefit=True, max_gap=0.9, selection_rate=0.1)
    np.testing.assert_array_equal(model.predict(FRESH[INPUTS]), stump.predict(FRESH[INPUTS]))


def test_weights_reach_an_unfitted_pipeline():
    model, labels = FairPostprocessor(create_pipeline(LogisticRegression())), TRAIN["repaid"]
    model.fit(TRAIN[INPUTS], labels, sample_weight=np.where(labels == "yes", 20, 1))
    assert (model.predict(FRESH[INPUTS]) == "yes").mean() > 0.8


def test_heavy_weights_do_not_make_a_small_group_large():
    table = ADJUST[(ADJUST["sex"] == "M") | (ADJUST.index < 120)]
    model = FairPostprocessor(fit_pipeline(), prefit=True, max_gap=0.06)
    weights = np.where(table["sex"] == "F", 30, 1)
    with pytest.warns(UserWarning, match="rows are too few"):
        model.fit(
            table[INPUTS], table["repaid"], sensitive_features=table["sex"], sample_weight=weights
        )


def test_only_the_bound_that_the_rows_cannot_support_is_loosened():
    with pytest.warns(UserWarning, match="rows are too few") as caught:
        adjust(fit_pipeline(), prefit=True, max_gap={"sex": 0.05, "race": 0.01})
    sex, race = map(float, re.findall(r"≤ (0\.\d+)", str(caught[0].message)))
    assert sex < 0.07
    assert 0.03 < race < 0.07


@pytest.mark.parametrize(
    ("create_arguments", "expected"),
    [
        (
            lambda: {"estimator": OutputCodeClassifier(LinearSVC())},
            "neither predict_proba nor decision_function",
        ),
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
