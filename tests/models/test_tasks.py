"""Boosting and the baseline on several classes and on an amount, with and without a bound."""

from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from fairveil import (
    BoostingClassifier,
    BoostingRegressor,
    EncryptedRegressor,
    LinearRegressor,
    LogisticClassifier,
)
from fairveil.core.errors import UserError
from fairveil.models.data import Predictions
from fairveil.models.fairness.shifts import apply_shifts
from fairveil.models.fitting import FitResult
from fairveil.models.preprocessing.fitting import fit_schema
from fairveil.models.preprocessing.schema import SchemaHints
from fairveil.models.privacy.budget import ExactBudget, PrivacyBudget
from fairveil.models.regressor import FairRegressor
from fairveil.models.target import AmountHint
from tests.support.outcomes import GRADES, generate_outcomes


def load_rows(task, row_count, seed=0):
    table = generate_outcomes(task, row_count, seed)
    return table.drop(columns=["group", "outcome"]), table.outcome, table.group


@parametrize_with_checks([BoostingRegressor(), LinearRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("task", "estimator", "reference"),
    [
        ("multiclass", BoostingClassifier(), HistGradientBoostingClassifier(max_iter=30)),
        ("multiclass", LogisticClassifier(), HistGradientBoostingClassifier(max_iter=30)),
        ("regression", BoostingRegressor(), HistGradientBoostingRegressor(max_iter=50)),
        ("regression", LinearRegressor(), HistGradientBoostingRegressor(max_iter=50)),
    ],
)
def test_model_is_about_as_good_as_scikit_learns_trees(task, estimator, reference):
    (X, y, _), (new_X, new_y, _) = load_rows(task, 3_000), load_rows(task, 5_000, seed=1)
    numbers, new_numbers = (table.select_dtypes("number") for table in (X, new_X))
    expected = reference.fit(numbers, y).score(new_numbers, new_y)
    assert estimator.set_params(random_state=0).fit(X, y).score(new_X, new_y) > expected - 0.04


def test_bound_on_an_amount_holds_on_new_rows_and_keeps_a_fine_scale():
    X, y, groups = load_rows("regression", 8_000)
    new_X, new_y, new_groups = load_rows("regression", 30_000, seed=1)

    def measure(**bound):
        model = BoostingRegressor(random_state=0, **bound).fit(X, y, sensitive_features=groups)
        predicted = model.predict(new_X)
        gap = ks_2samp(*(predicted[new_groups == group] for group in "AB")).statistic
        return model, predicted, gap

    model, predicted, gap = measure(max_gap=0.08)
    assert (model.meets_bounds_, gap <= 0.08, measure()[2] > 0.15) == (True, True, True)
    assert model.score(new_X, new_y) > 0.5
    assert len(np.unique(predicted)) > 10_000


@pytest.mark.parametrize(("fairness", "max_gap"), [("parity", 0.05), ("opportunity", 0.1)])
def test_bound_on_classes_holds_on_new_rows(fairness, max_gap):
    X, y, groups = load_rows("multiclass", 9_000)
    new_X, new_y, new_groups = load_rows("multiclass", 40_000, seed=1)
    model = BoostingClassifier(max_gap=max_gap, fairness=fairness, max_iter=40, random_state=0)
    predicted = model.fit(X, y, sensitive_features=groups).predict(new_X)
    for grade in GRADES:
        is_compared = (new_y == grade) | (fairness == "parity")
        rates = [np.mean(predicted[is_compared & (new_groups == g)] == grade) for g in "AB"]
        assert np.ptp(rates) <= max_gap
    assert model.meets_bounds_
    assert model.candidate_.unadjusted.supported_factor > 1
    assert np.mean(predicted == new_y) > 0.48
    probabilities = model.predict_proba(new_X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(axis=1)], predicted)


def test_bounds_on_two_attributes_of_an_amount_both_hold():
    X, y, groups = load_rows("regression", 12_000)
    new_X, _, new_groups = load_rows("regression", 30_000, seed=1)

    def list_attributes(table, sex):
        return {"group": sex, "band": np.digitize(table.age, [37, 54])}

    model = BoostingRegressor(max_gap={"group": 0.08, "band": 0.1}, random_state=0)
    predicted = model.fit(X, y, sensitive_features=list_attributes(X, groups)).predict(new_X)
    for name, values in list_attributes(new_X, new_groups).items():
        pairs = combinations([predicted[values == value] for value in np.unique(values)], 2)
        assert max(ks_2samp(*pair).statistic for pair in pairs) <= model.max_gap[name]


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 1000), st.floats(0, 0.3))
def test_shifted_amounts_keep_their_order_and_a_common_shift_is_an_offset(seed, size):
    rng, scores = np.random.default_rng(seed), np.linspace(0, 1, 200)
    knots = np.sort(rng.uniform(0.1, 0.9, 16))
    shifted = apply_shifts(scores, np.tile(rng.normal(0, size, 16), (200, 1)), knots)
    assert (np.diff(shifted) >= -1e-12).all()
    offset = apply_shifts(scores, np.full((200, 16), size), knots)
    np.testing.assert_allclose(offset, (scores + size).clip(0, 1), atol=1e-9)


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 1000), st.floats(0, 1))
def test_shifted_classes_follow_the_largest_sum_and_an_unlikely_one_stays_unlikely(seed, size):
    rng = np.random.default_rng(seed)
    scores, shifts = rng.dirichlet([1, 1, 1, 0.02], 300), rng.normal(0, size, (300, 4))
    shifted, sums = apply_shifts(scores, shifts, np.zeros(0)), scores + shifts
    np.testing.assert_array_equal(shifted.argmax(axis=1), sums.argmax(axis=1))
    is_unlikely = (scores[:, 3] < 1e-4) & (sums[:, 3] < sums.max(axis=1) - 0.1)
    assert shifted[is_unlikely, 3].max() < 1e-3
    np.testing.assert_allclose(apply_shifts(scores, 0 * shifts, np.zeros(0)), scores, atol=1e-8)


def test_far_outliers_do_not_spoil_the_model():
    (X, y, _), (new_X, new_y, _) = load_rows("regression", 3_000), load_rows("regression", 3_000, 1)
    y = y.mask(y.index % 500 == 0, 1e12)
    for estimator in (BoostingRegressor(random_state=0), LinearRegressor()):
        assert estimator.fit(X, y).score(new_X, new_y) > 0.55


def test_range_within_epsilon_is_near_the_exact_one_and_ignores_an_outlier():
    X, y, _ = load_rows("regression", 20_000)
    amounts, hints = np.append(y[1:], 1e12), SchemaHints(target=AmountHint("y"))
    exact = fit_schema(X[[]], amounts, hints, ExactBudget(len(y))).target
    budget = PrivacyBudget(epsilon=1, delta=1e-5, row_count=len(y))
    noised = fit_schema(X, amounts, hints, budget).target
    assert (noised.low, noised.high) == pytest.approx(np.quantile(y, [0.01, 0.99]), rel=0.35)
    means = [target.restore_amounts(target.label_mean) for target in (exact, noised)]
    assert means == pytest.approx([y.mean()] * 2, rel=0.04)
    assert budget.events[0].steps == 2 * (len(X.columns) + 1)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("nonzero_fraction", [0.005, 0.012, 0.03])
def test_range_of_mostly_zero_amounts_keeps_their_mean_and_omits_an_outlier(nonzero_fraction, sign):
    X, rng = load_rows("regression", 6_000)[0], np.random.default_rng(0)
    y = sign * rng.lognormal(6, 1, len(X)) * (rng.random(len(X)) < nonzero_fraction)
    hints = SchemaHints(target=AmountHint("y"))
    target = fit_schema(X[[]], np.append(y[1:], sign * 1e12), hints, ExactBudget(len(y))).target
    assert y.clip(target.low, target.high).mean() == pytest.approx(y.mean(), rel=0.05)
    assert target.high - target.low <= 2 * np.abs(y).max()


def test_range_within_epsilon_starts_at_an_unsigned_zero():
    X, y, _ = load_rows("regression", 20_000)
    amounts, hints = np.where(y > y.median(), y, 0), SchemaHints(target=AmountHint("y"))
    budget = PrivacyBudget(epsilon=50, delta=1e-5, row_count=len(y))
    assert f"{fit_schema(X[[]], amounts, hints, budget).target.low:g}" == "0"


def test_a_private_fit_whose_margin_alone_misses_the_bound_blames_the_row_count():
    X, y, groups = load_rows("regression", 6_000)
    model = EncryptedRegressor(encryption="none", epsilon=8, max_gap=0.3, random_state=0)
    candidate = model.fit(X, y, sensitive_features=groups).candidate_
    close = replace(candidate, measured_factor=0.6, supported_factor=1.1, separate_factors=(1.1,))
    assert "the rows are too few" in close.describe_shortfall()
    assert "no useful model" in replace(close, measured_factor=1.05).describe_shortfall()


def test_declared_range_bounds_every_prediction():
    X, y, _ = load_rows("regression", 1_000)
    predicted = LinearRegressor(target_bounds=(6_000, 9_000)).fit(X, y).predict(X)
    assert (predicted.min(), predicted.max()) == (6_000, 9_000)


@pytest.mark.parametrize(
    ("estimator", "change", "message"),
    [
        (BoostingRegressor(threshold=0.3), None, "threshold is about a positive decision"),
        (BoostingRegressor(min_ratio=0.8), None, "min_ratio is about .* Use max_gap"),
        (BoostingRegressor(max_gap=0.1, fairness="opportunity"), None, "Set it to 'parity'"),
        (BoostingRegressor(positive=1), None, "a regressor has none"),
        (BoostingRegressor(target_bounds=(2, 1)), None, r"must be \[lowest, highest\]"),
        (BoostingRegressor(target_bounds=(-2, -1)), None, "all outside its .* target_bounds"),
        (BoostingRegressor(), np.inf, "first 'inf' at position 7"),
        (BoostingRegressor(), "unknown", "first 'unknown' at position 7"),
        (BoostingClassifier(selection_rate=0.1), None, "selection_rate is about a positive"),
        (BoostingClassifier(max_gap=0.1, fairness="odds"), None, "'parity' or 'opportunity'"),
        (BoostingClassifier(positive="A"), None, "applies to two labels"),
        (BoostingClassifier(), "a ", "both 'A' and 'a '"),
    ],
)
def test_bad_input_names_its_cause(estimator, change, message):
    task = "regression" if isinstance(estimator, BoostingRegressor) else "multiclass"
    X, y, groups = load_rows(task, 200)
    y = y if change is None else y.astype(object).mask(y.index == 7, change)
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y, sensitive_features=groups)


def test_too_many_classes_or_strata_are_refused():
    X, _, groups = load_rows("multiclass", 600)
    with pytest.raises(ValueError, match="17 classes, and the limit is 16"):
        LogisticClassifier().fit(X, X.index % 17, sensitive_features=groups)
    with pytest.raises(ValueError, match="16 classes × 9 groups is over the limit of 128"):
        LogisticClassifier().fit(X, X.index % 16, sensitive_features=X.index % 9)


@pytest.mark.parametrize(
    "create_predictions", [Predictions, lambda amounts: Predictions(amounts, amounts)]
)
def test_plugin_regressor_whose_scores_are_not_fractions_is_refused(create_predictions):
    def predict(features, sensitive_features=None):
        return create_predictions(np.full(len(features), 52_000.0))

    class ConstantRegressor(FairRegressor):
        def fit_predictor(self, config, train, context):
            return FitResult(SimpleNamespace(predict=predict))

    X, y, _ = load_rows("regression", 200)
    with pytest.raises(UserError, match="each predicted amount as a fraction of its range"):
        ConstantRegressor().fit(X, y)
