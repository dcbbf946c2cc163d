"""Numeric codes that are not amounts, and pools for columns with many categories."""

import numpy as np
import pandas as pd
import pytest

from fairveil import LogisticClassifier
from fairveil.models.preprocessing.derivation import derive_schema
from fairveil.models.preprocessing.private_schema import estimate_schema
from fairveil.models.preprocessing.schema import CategoricalColumn, SchemaHints
from fairveil.models.privacy.budget import PrivacyBudget

ROW_COUNT = 8_000


def fit_column(values, is_private):
    table = pd.DataFrame({"answer": np.random.default_rng(0).choice(values, ROW_COUNT)})
    if is_private:
        budget = PrivacyBudget(epsilon=1, delta=1e-5, row_count=ROW_COUNT)
        return estimate_schema(table, None, SchemaHints(), budget).columns[0]
    return derive_schema(table, np.arange(ROW_COUNT) % 2).columns[0]


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize(
    ("amounts", "codes"),
    [
        (range(1, 6), [-8, -7, -1]),
        (range(18), [-1]),
        (range(18, 60, 3), [-99]),
        (range(0, 5000, 400), [999_999]),
        (range(12), [-9, 9999]),
        (range(-2, 3), []),
        (range(-5, 15), []),
        (range(90, 101), []),
        (np.arange(-1, 5, 0.5), []),
    ],
)
def test_codes_get_indicators_and_stay_out_of_the_bounds(amounts, codes, is_private):
    column = fit_column([*amounts, *codes], is_private)
    assert list(column.codes) == codes
    assert not any(column.low <= code <= column.high for code in codes)


def test_under_epsilon_a_rare_code_is_not_published():
    table = pd.DataFrame({"answer": np.append(np.arange(ROW_COUNT) % 20, [-7] * 3)})
    budget = PrivacyBudget(epsilon=8, delta=1e-5, row_count=len(table))
    assert estimate_schema(table, None, SchemaHints(), budget).columns[0].codes == ()


def test_long_numbers_are_distinct_categories_and_rounded_ones_of_format_2_still_match():
    values = pd.Series([str(10**17 + number) for number in range(3)] * 50, name="branch")
    (column,) = derive_schema(values.to_frame(), np.arange(150) % 2, nominal=["branch"]).columns
    assert list(column.find_indices(values[:3])) == [0, 1, 2]
    stored = CategoricalColumn(name="branch", categories=("7", "1e+17"))
    assert list(stored.find_indices(values[:3])) == [1, 1, 1]


def generate_jobs(row_count, signal):
    rng = np.random.default_rng(0)
    jobs = rng.integers(500, size=row_count)
    is_positive = np.where(
        rng.random(row_count) < signal, jobs % 2, rng.integers(2, size=row_count)
    )
    table = pd.DataFrame({"job": [f"job {job}" for job in jobs], "age": rng.random(row_count)})
    return table, is_positive


@pytest.mark.parametrize("row_count", [8_000, 40_000])
def test_a_decisive_column_of_500_values_is_used(row_count):
    (table, labels), half = generate_jobs(2 * row_count, signal=0.9), slice(row_count)
    model = LogisticClassifier().fit(table[half], labels[half])
    assert model.score(table[row_count:], labels[row_count:]) > 0.94


def test_a_useless_column_of_500_values_is_not_pooled_and_is_named():
    with pytest.warns(UserWarning, match="of 'job' is of no category"):
        model = LogisticClassifier().fit(*generate_jobs(8_000, signal=0))
    assert model.schema_.columns[0].pools == ()
