"""How a saved model reads new files, and which limitations its card reports."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fairveil.models.preprocessing.schema import NumericColumn, Schema, declare_numeric
from fairveil.models.preprocessing.shift import detect_distribution_shift
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.inference import predict_table
from tests.support.trials import load_splits, run_method


def load_loans(path, **settings):
    return load_splits(path=path, target="approved", sensitive="group", **settings)


def train_and_load(splits, directory):
    for name, content in run_method(splits, "logistic").model_files.items():
        (directory / name).write_bytes(content)
    return load_model(directory)


@pytest.fixture
def path(tmp_path):
    generate_applicants(600).to_csv(tmp_path / "loans.csv", index=False)
    return tmp_path / "loans.csv"


def test_decimal_mark_of_the_study_applies_to_new_files(path):
    table = generate_applicants(600)
    table["income"] = [f"{value / 1000:.3f}".replace(".", ",") for value in table["income"]]
    table[["income", "sector", "group", "approved"]].to_csv(path, index=False)
    splits = load_loans(path, decimal="comma")
    model = train_and_load(splits, path.parent)
    actual = model.encode(model.read_table(path).table, "new")
    np.testing.assert_array_equal(
        actual[np.random.default_rng(0).permutation(600)[:180]], splits.test.features
    )


def test_distribution_shift_is_reported(path):
    model, messages = train_and_load(load_loans(path), path.parent), []
    predict_table(model, model.read_table(path).table, "new", warn=messages.append)
    assert not messages
    table = generate_applicants(600).replace({"yes": "Y", "no": "N"})
    table.assign(income=table["income"] * 100).to_csv(path, index=False)
    predict_table(model, model.read_table(path).table, "new", warn=messages.append)
    assert [line.split("'")[1] for line in messages] == ["income", "owns_home"]


def test_unknown_means_raise_no_warning_on_a_binary_column():
    schema = Schema(columns=(declare_numeric("flag", 0, 1), declare_numeric("income", 0, 1e5)))
    table = pd.DataFrame({"flag": np.arange(100) < 3, "income": np.arange(100) * 500}, dtype=float)

    def detect_shift(rows):
        return list(
            detect_distribution_shift(
                schema, rows, schema.encode(rows, ""), np.array(schema.center), 1
            )
        )

    assert detect_shift(table) == []
    assert [len(detect_shift(table * [1, factor])) for factor in (0.001, 1000)] == [1, 1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_column_of_only_codes_is_reported_without_a_mean():
    column = NumericColumn(name="age", low=0, high=90, fill=40, knots=(40,), codes=(999,))
    schema, table = Schema(columns=(column,)), pd.DataFrame({"age": [999] * 200})
    means = np.array([0.4, 0.4, 0.1])
    actual = detect_distribution_shift(schema, table, schema.encode(table, ""), means, 0)
    assert list(actual) == ["'age' has only missing values and codes. Check that column."]


def test_card_reports_a_collapsed_model(path):
    splits = load_loans(path)
    constant = replace(splits.train, features=0 * splits.train.features)
    train_and_load(replace(splits, train=constant), path.parent)
    assert "has collapsed" in (path.parent / "model-card.txt").read_text()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(("0", "1"), [0, 1]), (("FALSE", "TRUE"), [False, True]), (("n", "1"), ["n", "1"])],
)
def test_labels_from_a_text_file_get_the_type_that_pandas_reads(path, labels, expected):
    metadata = train_and_load(load_loans(path), path.parent).metadata
    values = metadata.model_copy(update={"labels": labels}).get_label_values().tolist()
    assert (values, list(map(type, values))) == (expected, list(map(type, expected)))


@pytest.mark.parametrize(("weight", "warning_count"), [(0, 1), (4, 0)])
def test_latent_that_is_not_built_to_hide_the_group_gets_a_warning(path, weight, warning_count):
    result = run_method(load_loans(path), "laftr", fairness_weight=weight, epochs=1)
    for name, content in result.model_files.items():
        (path.parent / name).write_bytes(content)
    model, warnings = load_model(path.parent), []
    predict_table(model, model.read_table(path).table, "", latent=True, warn=warnings.append)
    assert sum("not built to hide the group" in text for text in warnings) == warning_count
