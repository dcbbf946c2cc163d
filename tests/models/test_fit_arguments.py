"""What an estimator's `fit` accepts beside a clean table, and what it refuses."""

import numpy as np
import pandas as pd
import polars
import pytest
from sklearn.linear_model import LogisticRegression

from fairveil import BoostingClassifier, EncryptedClassifier, LAFTRClassifier, LogisticClassifier
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.trials import load_splits, run_method

TABLE = generate_applicants(2000)
X, GROUPS = TABLE.drop(columns=["approved", "group"]), TABLE["group"]
Y = TABLE["approved"].map({"yes": "approved", "no": "denied"})


@pytest.mark.parametrize(
    "setting", [{"min_ratio": 0.8}, {"selection_rate": 0.1}, {"threshold": 0.8}]
)
def test_a_one_sided_setting_needs_the_positive_label(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} depends .* `positive`"):
        BoostingClassifier(**setting).fit(X, Y, sensitive_features=GROUPS)


def test_selection_rate_applies_to_the_named_label():
    model = LogisticClassifier(selection_rate=0.1, positive="approved").fit(X, Y)
    assert np.mean(model.predict(X) == "approved") == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("name", ["y", "sensitive_features", "sample_weight"])
def test_a_permuted_index_is_refused(name):
    arguments = {"y": Y, "sensitive_features": GROUPS, "sample_weight": X["age"]}
    arguments[name] = arguments[name].sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=rf"index of {name} \(.*index of X \('0', '1'"):
        LogisticClassifier().fit(X, **arguments)


def test_an_index_that_was_reset_is_matched_by_position():
    rows = slice(None, None, 2)
    expected = LogisticClassifier().fit(X[rows], Y[rows]).predict(X)
    actual = LogisticClassifier().fit(X[rows], Y[rows].reset_index(drop=True)).predict(X)
    assert list(actual) == list(expected)


@pytest.mark.parametrize("marker", ["", "?", " ", "N/A", None])
def test_a_missing_marker_is_no_group_and_no_label(marker):
    is_marked = X.index % 9 == 4
    with pytest.raises(ValueError, match=r"missing value.* position 4"):
        LAFTRClassifier().fit(X, Y, sensitive_features=GROUPS.mask(is_marked, marker))
    with pytest.raises(ValueError, match="missing value"):
        LogisticClassifier().fit(X, Y.mask(Y == "denied", marker))


def test_spellings_of_one_group_are_one_group():
    groups = GROUPS.mask(X.index % 2 == 0, GROUPS.str.lower() + " ")
    predictions = [
        BoostingClassifier(max_gap=0.1, random_state=0)
        .fit(X, Y, sensitive_features=values)
        .predict(X)
        for values in (GROUPS, groups)
    ]
    assert list(predictions[0]) == list(predictions[1])


def test_sample_weight_gives_the_weighted_fit():
    weights = np.where(Y == "approved", 1.0, 4.0)
    model = LogisticClassifier().fit(X, Y, sample_weight=weights)
    features = model.schema_.encode(X, "X").astype(float)
    expected = LogisticRegression(solver="newton-cholesky").fit(
        features, Y, weights / weights.mean()
    )
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(features), atol=1e-3)


@pytest.mark.parametrize("model", [LAFTRClassifier(epsilon=1), EncryptedClassifier()])
def test_sample_weight_is_refused_where_it_would_be_ignored(model):
    with pytest.raises(ValueError, match=r"cannot use sample_weight|sample_weight cannot be used"):
        model.fit(X, Y, sensitive_features=GROUPS, sample_weight=np.ones(len(X)))


def test_a_column_that_sets_no_feature_is_named():
    notes = pd.Series([f"note {index}" for index in X.index])
    with pytest.warns(UserWarning, match="does not read 'notes'"):
        LogisticClassifier().fit(X.assign(notes=notes), Y)


class LogitClassifier(LogisticRegression):
    def predict_proba(self, X):
        return np.outer(self.decision_function(X), [-1, 1])


@pytest.mark.parametrize("settings", [{}, {"max_gap": 0.1}])
def test_a_plugin_that_returns_logits_fails_with_the_cause(settings):
    with pytest.raises(ValueError, match="apply a sigmoid to logits"):
        run_method(load_splits("synthetic"), f"{__name__}:LogitClassifier", **settings)


def test_polars_frame_gives_the_model_of_the_pandas_frame():
    frame = polars.from_pandas(X)
    model = LogisticClassifier().fit(frame, polars.Series(Y))
    expected = LogisticClassifier().fit(X, Y)
    assert model.schema_ == expected.schema_
    np.testing.assert_allclose(model.predict_proba(frame), expected.predict_proba(X))


def test_under_epsilon_copies_are_refused_until_they_are_declared_different_people():
    rows = np.r_[0:2000, [0] * 350]
    inputs, labels = X.iloc[rows].assign(seq=range(len(rows))), Y.iloc[rows]
    model, groups = LAFTRClassifier(epsilon=1, epochs=1), GROUPS.iloc[rows]
    with pytest.raises(ValueError, match=r"exact copies.* copies=False"):
        model.fit(inputs, labels, sensitive_features=groups)
    assert model.set_params(copies=False).fit(inputs, labels, sensitive_features=groups).schema_
    assert LogisticClassifier().fit(inputs, labels).schema_


def test_score_refuses_a_permuted_index():
    with pytest.raises(ValueError, match="index of y"):
        LogisticClassifier().fit(X, Y).score(X, Y.sample(frac=1, random_state=0))


def test_rare_values_are_not_called_misspelled():
    rng = np.random.default_rng(0)
    inputs = X.assign(job=[f"job{number}" for number in rng.integers(100, size=len(X))])
    model = LogisticClassifier().fit(inputs[:300], Y[:300])
    with pytest.warns(UserWarning, match="'job' is of no category.* too rare"):
        model.predict(inputs.assign(job=[f"job{n}" for n in rng.integers(1000, size=len(X))]))
