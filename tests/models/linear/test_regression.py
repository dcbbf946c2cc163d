"""Regression from moments, against scikit-learn's from the rows."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score

from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.linear.inputs import compute_norm_bound, transform_inputs
from fairveil.models.linear.moments import get_entry_noise_std, release_moments
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.row_sums import ExactSums
from fairveil.models.quadratic.conversion import (
    build_adjustment,
    build_network,
    convert_linear_model,
)
from fairveil.models.quadratic.weights import QuadraticWeights
from fairveil.tasks.trial import TrialOptions
from tests.support.trials import load_splits, run_method


@pytest.fixture(scope="module")
def splits():
    return load_splits("synthetic", segments=6)


def get_rows(splits):
    return transform_inputs(splits.train.features, splits.schema) * compute_norm_bound(
        splits.schema
    )


def test_exact_moments_give_least_squares_and_the_network_computes_it(splits):
    train, schema = splits.train, splits.schema
    coefficients = MomentRegression.from_rows(schema, train, ExactSums(0)).fit_label()
    expected = LinearRegression().fit(train.features, train.labels).predict(train.features)
    assert np.std(get_rows(splits) @ coefficients - expected) < 0.03
    network = build_network(convert_linear_model(coefficients, compute_norm_bound(schema)), schema)
    np.testing.assert_allclose(
        network.predict(train.features).scores,
        (get_rows(splits) @ coefficients).clip(0, 1),
        atol=1e-9,
    )


def test_released_moments_are_unbiased_and_have_the_stated_noise(splits):
    x, train = transform_inputs(splits.train.features, splits.schema), splits.train
    exact = train.compute_moments(x)
    mechanism = GaussianMechanism(GaussianDpEvent(2, 1, 200), row_count=1)
    samples = np.array([release_moments(exact, x[0, -1], len(x), mechanism) for _ in range(200)])
    np.testing.assert_allclose(samples.mean(axis=0)[:, -1], exact[:, -1], atol=0.6)
    errors = (samples.sum(axis=1) - exact.sum(axis=0))[:, :-1, :-1]
    assert errors[:, *np.triu_indices(len(errors[0]), 1)].std() == pytest.approx(
        get_entry_noise_std(2), rel=0.03
    )


def test_shift_moves_a_full_rank_head_by_nearly_that_linear_term(splits):
    rng, schema, x = np.random.default_rng(0), splits.schema, get_rows(splits)
    weights = QuadraticWeights(
        rng.normal(0, 0.2, (x.shape[1], 16)), rng.normal(0, 0.2, (16, 2)), np.zeros(2)
    )
    shift = rng.normal(0, 0.1, x.shape[1])
    shifted = build_adjustment(
        weights, MomentRegression.from_rows(schema, splits.train, ExactSums(0))
    ).apply_shift(shift, DecisionRule())
    before, after = (
        each.predict(splits.train.features).scores
        for each in (build_network(weights, schema), shifted)
    )
    is_inside = (after > 0) & (after < 1)
    assert shifted.encoder[0].out_features == 16
    assert np.std((after - before - x @ shift)[is_inside]) < 0.02 * np.std(x @ shift)


@pytest.mark.parametrize(
    "settings", [{"kind": "encrypted", "encryption": "none"}, {"kind": "laftr"}], ids=str
)
def test_small_private_table_gets_a_useful_model(settings):
    options = TrialOptions(metrics={"auc": roc_auc_score})
    splits = load_splits("synthetic", train_rows=400)
    output = run_method(splits, options=options, epsilon=1, fairness_weight=0, **settings).output
    assert output.metrics["auc"] > 0.75
    assert not output.is_collapsed
