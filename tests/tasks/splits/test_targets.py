"""A study's target with several classes or an amount: how it is read, refused and saved."""

import numpy as np
import pytest

from fairveil.core.errors import UserError
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.config import DataConfig
from fairveil.tasks.inference import predict_frame
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.outcomes import DATA, generate_outcomes
from tests.support.trials import derive_splits, run_method


def load_table(directory, table, task, /, **keys):
    table.to_csv(path := directory / "t.csv", index=False)
    data = DataConfig(path=path, sensitive="group", **DATA[task] | keys)
    return load_labeled_table(data), data


def test_classes_ignore_letter_case_and_numbers_are_in_numeric_order(tmp_path):
    table = generate_outcomes("multiclass", 400)
    messy = table.assign(
        outcome=table.outcome.mask(table.index % 7 == 0, table.outcome.str.lower())
    )
    clean, actual = (load_table(tmp_path, t, "multiclass")[0] for t in (table, messy))
    assert actual.metadata.label_names == ("A", "B", "C", "D")
    np.testing.assert_array_equal(actual.labels, clean.labels)
    numbered = table.assign(outcome=table.outcome.map({"A": 2, "B": 9, "C": 10, "D": 100}))
    actual, _ = load_table(tmp_path, numbered, "multiclass")
    assert actual.metadata.label_names == ("2", "9", "10", "100")
    np.testing.assert_array_equal(actual.labels, clean.labels)


@pytest.mark.parametrize(
    ("task", "value", "keys", "message"),
    [
        ("multiclass", "Z", {}, r"class 'Z' of the target 'outcome' has 1 row\(s\)"),
        ("multiclass", "A", {"task": "binary"}, "set data.task to multiclass"),
        ("multiclass", "A", {"task": "regression"}, "set data.task to multiclass"),
        ("multiclass", "A", {"target": "owns_home"}, "has 2: .*Remove data.task"),
        ("regression", 1, {"task": "binary"}, "set data.task to regression"),
        ("regression", 1, {"task": "multiclass"}, "set data.task to regression"),
        ("regression", "many", {}, "must be a finite number, .* has 'many'"),
        ("regression", "inf", {}, "must be a finite number, .* has 'inf'"),
        ("regression", "1e300", {}, "must be a finite number, .* has '1e.?300'"),
        ("regression", None, {}, "is empty in 1 row"),
        ("regression", 1, {"target": "outcome > 5000"}, "is a threshold"),
        ("regression", 1, {"bounds": {"outcome": [0, 1, 2]}}, r"must be \[lowest, highest\]"),
    ],
)
def test_bad_target_names_its_cause(tmp_path, task, value, keys, message):
    table = generate_outcomes(task, 400).astype({"outcome": object})
    table.loc[5, "outcome"] = value
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, table, task, **keys)


def test_constant_amount_names_the_target_key(tmp_path):
    frame = generate_outcomes("regression", 400).assign(outcome=3)
    with pytest.raises(UserError, match=r"rows have one amount\. Check data\.target"):
        partition_rows(*load_table(tmp_path, frame, "regression"), 0)


@pytest.mark.parametrize("task", DATA)
def test_saved_model_predicts_what_its_trial_measured(tmp_path, task):
    frame = generate_outcomes(task, 3_000)
    table, data = load_table(tmp_path, frame, task)
    partition = partition_rows(table, data, 0)
    result = run_method(derive_splits(table, partition), "boosting", max_gap=0.12, max_iter=30)
    for name, content in result.model_files.items():
        (tmp_path / name).write_bytes(content)
    test = frame.iloc[partition.test]
    predicted = predict_frame(load_model(tmp_path), test, "X")
    if task == "regression":
        name, actual = "mae", (predicted.prediction - test.outcome).abs().mean()
    else:
        name, actual = "accuracy", (predicted.prediction == test.outcome).mean()
        assert list(predicted) == ["prediction", "score", *(f"score_{c}" for c in "ABCD")]
    assert result.output.metrics[name] == pytest.approx(actual)
