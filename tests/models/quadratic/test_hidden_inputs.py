"""The hidden layer's inputs, and the rule that steps must improve on the linear fit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fairveil import EncryptedClassifier
from fairveil.models.ckks import worker
from fairveil.models.ckks.owning_key_holder import OwnedRows
from fairveil.models.preprocessing.schema import Schema, declare_numeric
from tests.support.ckks import create_key_holder, make_random_rows, make_random_weights

SCHEMA = Schema(columns=tuple(declare_numeric(f"x{index}", 0, 1) for index in range(30)))


def generate_table(row_count, column_count, product_weight, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    merit = x[:, :5].sum(axis=1) / 2 + product_weight * x[:, 0] * x[:, 1]
    groups = x[:, 2] + 2 * rng.normal(size=row_count) > 0
    return pd.DataFrame(x).add_prefix("x"), merit + rng.logistic(size=row_count) > 0, groups


def fit_and_score(row_count, column_count, product_weight, seed=0, **settings):
    X, y, groups = generate_table(row_count + 20_000, column_count, product_weight, seed)
    model = EncryptedClassifier(
        **{"encryption": "none", "segments": 1, "random_state": 0} | settings
    )
    model.fit(X[:row_count], y[:row_count], sensitive_features=groups[:row_count])
    return model, roc_auc_score(y[row_count:], model.predict_proba(X[row_count:])[:, 1])


@pytest.mark.parametrize("hidden_inputs", [None, "all"])
@pytest.mark.parametrize(("row_count", "column_count"), [(400, 40), (3000, 150)])
@pytest.mark.parametrize("seed", range(3))
def test_steps_on_a_linear_label_are_no_worse_than_the_linear_fit(
    row_count, column_count, hidden_inputs, seed
):
    _, linear = fit_and_score(row_count, column_count, 0, seed, epochs=0)
    _, actual = fit_and_score(row_count, column_count, 0, seed, hidden_inputs=hidden_inputs)
    assert actual > linear - 0.002


def test_a_product_of_two_columns_among_many_is_learned_and_kept():
    model, actual = fit_and_score(4000, 150, product_weight=1.5)
    assert actual > fit_and_score(4000, 150, 1.5, epochs=0)[1] + 0.05
    assert model.fit_metrics_["retained_step_fraction"] > 0.7
    assert model.config_.hidden_inputs == 19


def test_workers_hold_only_the_hidden_inputs_and_give_the_plaintext_model(monkeypatch):
    layouts, create = [], worker.Circuit
    monkeypatch.setattr(worker, "Circuit", lambda *a: layouts.append(a[1]) or create(*a))
    model, actual = fit_and_score(500, 100, 1.5, epochs=8, encryption="ckks")
    assert (layouts[0].width, layouts[0].replica_count) == (17, 4)
    assert model.fit_metrics_["encrypted_steps"] == 8
    assert actual == pytest.approx(fit_and_score(500, 100, 1.5, epochs=8)[1], abs=1e-4)


def test_a_private_fit_encrypts_nothing_and_says_so(monkeypatch):
    monkeypatch.delattr(worker, "Circuit")
    model, _ = fit_and_score(3000, 5, 0, epsilon=4, encryption="ckks")
    assert model.fit_metrics_ == {"encrypted_steps": 0}


def test_under_epsilon_the_encrypted_rows_do_not_depend_on_the_exact_moments():
    options = EncryptedClassifier(epsilon=1, epochs=2, hidden_inputs=4).get_encryption_options(
        900, 50
    )
    assert options.width == 51


def test_projected_rows_give_the_gradient_along_the_projection_and_refuse_other_weights(keys):
    rows = make_random_rows(300, 30)
    owned = OwnedRows.project(rows, SCHEMA, 9)
    inner = create_key_holder(keys, owned.projected)
    key_holder = owned.create_key_holder(keys[0], inner.layout, inner.workers)
    weights = make_random_weights(9)
    weights = weights._replace(w1=owned.projection @ weights.w1)
    actual, expected = (
        owned.projection.T @ aggregator.aggregate_batch(weights, 0).products
        for aggregator in (key_holder, rows)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    with pytest.raises(ValueError, match="read a feature"):
        key_holder.aggregate_batch(make_random_weights(31), 0)


def test_hidden_inputs_need_the_linear_start():
    with pytest.raises(ValueError, match="needs precondition"):
        fit_and_score(300, 5, 0, hidden_inputs=3, precondition=False)
