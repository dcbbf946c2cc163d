"""Bounds hold on new rows as often as `confidence` says."""

import warnings

import numpy as np
import pandas as pd
import pytest

from fairveil import EncryptedClassifier
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.bounds import resolve_bounds
from fairveil.models.fairness.confidence import BoundSystem, inflate_noise
from fairveil.models.goals import FairnessGoal
from tests.support.populations import INPUTS, generate_population, measure_gap


def create_system(group_count, confidence=0.9):
    attributes = list_attributes("group", list(map(str, range(group_count))))
    return BoundSystem(resolve_bounds(FairnessGoal(max_gap=0.1), attributes), confidence)


def fit_linear(table, inputs=INPUTS, sensitive="race", **settings):
    model = EncryptedClassifier(epochs=0, segments=1, random_state=0, **settings)
    return model.fit(table[inputs], table["repaid"], sensitive_features=table[sensitive])


@pytest.mark.parametrize(("group_count", "studentized_range"), [(2, 2.326), (8, 3.863)])
def test_equal_rates_support_the_tabulated_range_of_normal_errors(group_count, studentized_range):
    system = create_system(group_count)
    factor = system.compute_supported_factor(
        *system.estimate_rates(np.full((group_count, 2, 2), 250.0), 0)
    )
    assert 0.1 * factor == pytest.approx(studentized_range * 0.5 / 1000**0.5, rel=0.03)


def test_privacy_noise_and_its_selection_widen_the_margin():
    system, counts = create_system(2), np.full((2, 2, 2), 250.0)
    exact, noised, selected = (
        system.compute_supported_factor(*system.estimate_rates(counts, noise))
        for noise in (0, 20, inflate_noise(20, 7))
    )
    assert exact < 0.8 * noised < 0.7 * selected


@pytest.mark.parametrize(("confidence", "low", "high"), [(0.5, 9, 23), (0.9, 24, 30)])
def test_bound_holds_on_fresh_rows_at_its_confidence(confidence, low, high):
    fresh, held_count = generate_population(40_000, seed=99), 0
    for seed in range(30):
        model = fit_linear(generate_population(2000, seed), max_gap=0.1, confidence=confidence)
        assert model.meets_bounds_
        held_count += measure_gap(model.predict(fresh[INPUTS]), fresh["race"]) <= 0.1
    assert low <= held_count <= high


def test_shift_that_fits_noise_in_many_columns_is_not_taken_for_fairness():
    """Only the training rows' own noise tells the group, and it does not close a new gap."""
    noise_names = [f"noise {index}" for index in range(150)]

    def generate(row_count, seed):
        noise = np.random.default_rng([seed, 1]).random((row_count, len(noise_names)))
        return generate_population(row_count, seed).join(pd.DataFrame(noise, columns=noise_names))

    inputs, fresh, gaps = ["income", "debt", *noise_names], generate(20_000, 99), []
    for seed in range(6):
        with warnings.catch_warnings(action="ignore"):
            model = fit_linear(generate(2000, seed), inputs, "sex", max_gap=0.12)
            gaps += [measure_gap(model.predict(fresh[inputs]), fresh["sex"])] * model.meets_bounds_
    assert len(gaps) >= 3
    assert np.median(gaps) < 0.115


def test_too_few_rows_name_a_bound_that_they_do_support():
    table = generate_population(500)
    with pytest.warns(UserWarning, match="rows are too few .* is dp_gap ≤ 0.1") as caught:
        assert fit_linear(table, max_gap=0.03).meets_bounds_ is False
    supported = float(str(caught[0].message).rpartition("≤")[2].rstrip("."))
    assert fit_linear(table, max_gap=supported).meets_bounds_


def test_one_number_bounds_the_crossed_groups_and_a_mapping_each_attribute():
    table, fresh = generate_population(20_000), generate_population(60_000, seed=1)
    crossed, each = (
        fit_linear(table, sensitive=["sex", "race"], max_gap=bound).predict(fresh[INPUTS])
        for bound in (0.08, {"Sex": 0.03, "race": 0.15})
    )
    assert measure_gap(crossed, fresh["sex"] + fresh["race"]) < 0.085
    assert measure_gap(each, fresh["sex"]) < 0.035
    assert 0.11 < measure_gap(each, fresh["race"]) < 0.155


def test_bound_for_a_column_that_is_not_sensitive_is_refused():
    with pytest.raises(ValueError, match=r"bound for 'age', which is not .* 'sex', 'race'"):
        fit_linear(generate_population(300), sensitive=["sex", "race"], max_gap={"age": 0.1})
