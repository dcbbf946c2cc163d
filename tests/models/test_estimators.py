"""The built-in methods as scikit-learn classifiers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from fairlearn.metrics import demographic_parity_difference, true_positive_rate_difference
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from fairveil import BoostingClassifier, EncryptedClassifier, LAFTRClassifier, LogisticClassifier
from fairveil.models.ckks.messages import Request
from fairveil.models.ckks.serialization import parse_ciphertext
from fairveil.models.ckks.worker import Worker
from fairveil.tasks.datasets.synthetic import generate_applicants

PLAINTEXT = EncryptedClassifier(encryption="none", random_state=0)


def make_table(row_count, seed=0):
    """Return inputs with categories, dates and missing values, and their labels and groups."""
    table = generate_applicants(row_count, seed).set_axis(np.arange(row_count)[::-1] // 2)
    inputs = table.drop(columns=["approved", "group"]).astype(
        {"sector": "category", "age": "Int64"}
    )
    inputs["owns_home"] = inputs["owns_home"] == "yes"
    inputs["hired"] = pd.Timestamp(2020, 1, 1) - pd.to_timedelta(
        (inputs.pop("years_employed") * 365).round(), "D"
    )
    inputs.loc[np.arange(row_count) % 9 == 0, ["age", "sector", "hired"]] = None
    return inputs, table["approved"], table["group"]


@pytest.mark.filterwarnings(
    "ignore:.*received no sensitive_features", "ignore:invalid value encountered in cast"
)
@parametrize_with_checks([LogisticClassifier(), BoostingClassifier(), LAFTRClassifier(), PLAINTEXT])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator", [LAFTRClassifier(random_state=0), EncryptedClassifier(epochs=8)], ids=repr
)
def test_fit_on_a_dataframe_returns_own_labels_and_pickles_no_row(estimator):
    (X, y, groups), (test_X, test_y, _) = make_table(500), make_table(2000, seed=1)
    labels = {"no": -7, "yes": 3}
    model = clone(estimator).fit(X, y.map(labels), sensitive_features=groups)
    predictions, probabilities = model.predict(test_X), model.predict_proba(test_X)
    assert predictions.dtype == np.int64
    assert (predictions == test_y.map(labels)).mean() > 0.76
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(axis=1)], predictions)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_proba(test_X), probabilities
    )
    assert len(pickle.dumps(model)) < 50_000
    assert model.privacy_ledger_ is None


def test_encrypted_classifier_sends_its_worker_only_ciphertexts(monkeypatch):
    tasks, execute_request = [], Worker.execute_request

    def record_request(worker, data):
        tasks.append((request := Request.from_bytes(data, "request")).task)
        parse_ciphertext(request.weights[0], 4, "weights")
        return execute_request(worker, data)

    monkeypatch.setattr(Worker, "execute_request", record_request)
    X, y, groups = make_table(200)
    EncryptedClassifier(epochs=2, segments=1).fit(X, y, sensitive_features=groups)
    assert tasks == ["gradient", "gradient"]


@pytest.mark.parametrize("estimator", [LAFTRClassifier(random_state=0), PLAINTEXT], ids=repr)
def test_epsilon_and_max_gap_hold_and_cover_the_schema(estimator):
    (X, y, groups), (test_X, test_y, test_groups) = make_table(20_000), make_table(20_000, seed=1)
    model = (
        clone(estimator).set_params(epsilon=3, max_gap=0.05).fit(X, y, sensitive_features=groups)
    )
    ledger, predictions = model.privacy_ledger_, model.predict(test_X)
    assert 2.9 < ledger.epsilon <= 3
    assert ledger.training[0].steps == 2 * X.shape[1]
    assert ledger.validation
    assert (
        demographic_parity_difference(
            test_y == "yes", predictions == "yes", sensitive_features=test_groups
        )
        < 0.075
    )
    assert (predictions == test_y).mean() > 0.75


def test_declared_columns_spend_no_budget():
    X, y, groups = make_table(2000)
    model = clone(PLAINTEXT).set_params(
        epsilon=3, bounds={"income": (0, 1e5)}, categories={"sector": ["care"]}
    )
    model.fit(X[["income", "sector"]], y, sensitive_features=groups)
    assert model.schema_.feature_names == [
        "income near 50000",
        "income near 100000",
        "sector = care",
    ]
    assert not any(event.selection_delta for event in model.privacy_ledger_.training)


@pytest.mark.parametrize("is_routed", [False, True])
def test_cross_validation_passes_the_groups_through_a_pipeline(is_routed):
    X, y, groups = make_table(3000)
    key = "sensitive_features" if is_routed else "encryptedclassifier__sensitive_features"
    gaps = []
    for weight in (0, 30):
        pipeline = make_pipeline(
            FunctionTransformer(), clone(PLAINTEXT).set_params(fairness_weight=weight)
        )
        with sklearn.config_context(enable_metadata_routing=is_routed):
            predictions = cross_val_predict(pipeline, X, y == "yes", cv=3, params={key: groups})
        gaps.append(
            demographic_parity_difference(y == "yes", predictions, sensitive_features=groups)
        )
    assert gaps[1] < 0.07 < 0.15 < gaps[0]


def test_grid_search_takes_numpy_values():
    X, y, groups = make_table(600)
    search = GridSearchCV(
        PLAINTEXT, {"epochs": np.array([1, 20]), "fairness_weight": np.array([0.0])}, cv=2
    )
    assert search.fit(X, y, sensitive_features=groups).best_score_ > 0.75


def test_opportunity_needs_the_positive_label_and_then_equalizes_it():
    X, y, groups = make_table(20_000)
    y = y.map({"yes": "approved", "no": "denied"})
    model = clone(PLAINTEXT).set_params(fairness="opportunity", max_gap=0.01)
    with pytest.raises(ValueError, match="Set `positive`"):
        model.fit(X, y, sensitive_features=groups)
    predictions = (
        model.set_params(positive="approved").fit(X, y, sensitive_features=groups).predict(X)
    )
    assert (
        true_positive_rate_difference(
            y == "approved", predictions == "approved", sensitive_features=groups
        )
        < 0.025
    )
    np.testing.assert_array_equal(model.predict_proba(X)[:, 0] > 0.5, predictions == "approved")


def test_missing_groups_warn_by_default_and_fail_if_fairness_was_requested():
    X, y, _ = make_table(200)
    model = clone(PLAINTEXT)
    with pytest.warns(UserWarning, match="no fairness term"):
        assert model.fit(X, y).config_.fairness_weight == 0
    with pytest.raises(ValueError, match="no sensitive_features"):
        model.set_params(max_gap=0.1).fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["a"] * 200, "2 to 32 groups"),
        ([None, "a"] * 100, "missing"),
        (["a", "b"] * 9, "inconsistent"),
    ],
)
def test_invalid_groups_are_rejected(groups, message):
    X, y, _ = make_table(200)
    with pytest.raises(ValueError, match=message):
        clone(PLAINTEXT).fit(X, y, sensitive_features=groups)
