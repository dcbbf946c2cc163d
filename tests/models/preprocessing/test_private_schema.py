import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.models.preprocessing.private_schema import estimate_schema
from fairveil.models.preprocessing.schema import (
    NumericColumn,
    Schema,
    SchemaHints,
    declare_categorical,
    declare_numeric,
)
from fairveil.models.privacy.budget import PrivacyBudget

ROW_COUNT = 20_000


def estimate_columns(columns, epsilon=3, declared=()):
    table = pd.DataFrame(columns).astype("str")
    budget = PrivacyBudget(epsilon=epsilon, delta=1e-5, row_count=len(table))
    schema = estimate_schema(table, None, SchemaHints(declared), budget)
    return {column.name: column for column in schema.columns}, budget


def test_bounds_fit_numbers_of_any_scale():
    rng = np.random.default_rng(0)
    values = {
        "age": rng.integers(18, 80, ROW_COUNT),
        "year": rng.integers(1980, 2025, ROW_COUNT),
        "income": rng.lognormal(10, 0.7, ROW_COUNT),
        "change": rng.normal(-0.001, 0.002, ROW_COUNT),
        "gain": rng.lognormal(8, 0.5, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.1),
        "sign": rng.choice([-1, 1], ROW_COUNT),
    }
    actual, budget = estimate_columns(values)
    for name, numbers in values.items():
        low, high = actual[name].low, actual[name].high
        clipping_errors = np.abs(numbers - numbers.clip(low, high))
        assert (clipping_errors < 0.01 * np.ptp(numbers)).mean() > 0.93, name
        assert high - low < 2 * np.ptp(numbers), name
        assert low <= actual[name].fill <= high
    assert [event.steps for event in budget.events] == [12]
    assert budget.epsilon_spent == pytest.approx(3 * 0.3**0.5, rel=0.1)


@pytest.mark.parametrize("epsilon", [1, 1e6])
def test_single_row_adds_no_category_bound_flag_or_type(epsilon):
    common = {
        "town": ["Oslo", "Rome"] * 2000,
        "pay": [str(1000 + row % 500) for row in range(4000)],
        "empty": [None] * 4000,
    }
    for person in (["Tiny", "9e9", "7"], ["12", None, "secret"], [None, "refused", None]):
        table = {
            name: [*values, added_value]
            for (name, values), added_value in zip(common.items(), person, strict=True)
        }
        actual, _ = estimate_columns(table, epsilon)
        assert actual["town"] == declare_categorical("town", ["Oslo", "Rome"])
        assert actual["empty"] == declare_categorical("empty", [""])
        assert isinstance(actual["pay"], NumericColumn)
        assert actual["pay"].high < 5000
        assert not actual["pay"].flag_missing


def test_identifiers_are_dropped_and_mixed_columns_are_typed():
    actual, _ = estimate_columns(
        {
            "id": [f"person {row}" for row in range(ROW_COUNT)],
            "children": ["0", "1", "2", "3+"] * (ROW_COUNT // 4),
            "born": ["1970-03-01", "1999-12-31", "1985-06-15", None] * (ROW_COUNT // 4),
        }
    )
    assert list(actual) == ["children", "born"]
    assert actual["born"].flag_missing
    table = pd.DataFrame({"children": ["3+"]})
    assert Schema(columns=(actual["children"],)).encode(table, "t")[0, -1] == 1


def test_category_near_the_threshold_is_kept_at_random():
    _, budget = estimate_columns({"town": ["a"] * 1000}, epsilon=1)
    size = round(1 + 7 * budget.events[0].noise_multiplier)
    table = {"town": ["a"] * (1000 - size) + ["b"] * size}
    assert {estimate_columns(table, 1)[0]["town"].categories for _ in range(40)} == {
        ("a",),
        ("a", "b"),
    }


def test_declared_columns_cost_nothing():
    actual, budget = estimate_columns({"age": [30, 40]}, declared=[declare_numeric("age", 0, 99)])
    assert actual == {"age": declare_numeric("age", 0, 99)}
    assert budget.epsilon_spent == 0


def test_too_few_rows_are_rejected():
    with pytest.raises(UserError, match=r"data\.bounds"):
        estimate_columns({"town": ["a", "b"] * 50}, epsilon=0.1)


def test_column_that_is_declared_twice_leaves_a_budget_for_the_others():
    declared = [declare_numeric("grade", 1, 2), declare_categorical("grade", [1, 2])]
    columns = {"grade": [1, 2] * 2000, "town": ["a", "b"] * 2000}
    actual, budget = estimate_columns(columns, declared=declared)
    assert list(actual.values()) == [declared[1], declare_categorical("town", ["a", "b"])]
    assert [event.steps for event in budget.events] == [2]
