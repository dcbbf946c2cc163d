"""`predict` and `explain` lose and corrupt nothing."""

import shutil

import numpy as np
import pandas as pd
import pytest

from fairveil.models.errors import UserError
from fairveil.runner.storage.model_flavor import save_model
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.commands import invoke_fairveil
from tests.support.trials import load_splits, run_method

NEW_ROWS = generate_applicants(200, seed=5)


def add_skewed_column(table):
    return table.assign(savings=np.random.default_rng(0).lognormal(8, 1.5, len(table)).round() - 50)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predict")
    add_skewed_column(generate_applicants(2000)).to_csv(directory / "t.csv", index=False)
    splits = load_splits(path=directory / "t.csv", target="approved", sensitive="group")
    save_model(run_method(splits, "logistic").model_files, directory / "model")
    return directory / "model"


@pytest.fixture
def predict(model, tmp_path):
    def run(table, *options, out="out.csv", model=model):
        table.to_csv(tmp_path / "new.csv", index=False)
        return invoke_fairveil(
            "predict", model, tmp_path / "new.csv", "--out", tmp_path / out, *options
        )

    return run


def test_kept_columns_and_empty_rows_line_up_with_the_input(predict, tmp_path):
    table = add_skewed_column(NEW_ROWS).assign(
        score="high", prediction="maybe", input_score="x", **{"=1+1": "007"}
    )
    predict(table, out="plain.csv")
    expected = pd.read_csv(tmp_path / "plain.csv")
    table.loc[[0, 50, 199]] = expected.loc[[0, 50, 199]] = None
    names = ["score", "prediction", "input_score", "=1+1"]
    predict(table, *(part for name in names for part in ("--keep", name)))
    actual = pd.read_csv(tmp_path / "out.csv", dtype={"'=1+1": str})
    assert list(actual) == [
        "input_input_score",
        "input_prediction",
        "input_score",
        "'=1+1",
        "prediction",
        "score",
    ]
    pd.testing.assert_frame_equal(actual[["prediction", "score"]], expected)
    pd.testing.assert_frame_equal(actual.iloc[:, :4].set_axis(names, axis=1), table[names])


@pytest.mark.parametrize(
    ("name", "read"),
    [("d.TSV", lambda path: pd.read_csv(path, sep="\t")), ("d.parquet", pd.read_parquet)],
)
def test_extension_chooses_the_format(predict, tmp_path, name, read):
    predict(add_skewed_column(NEW_ROWS), out=name)
    assert read(tmp_path / name).shape == (200, 2)


def test_other_extensions_are_refused(predict, model, tmp_path):
    with pytest.raises(UserError, match=r"cannot write \.xlsx"):
        predict(NEW_ROWS, out="d.xlsx")
    with pytest.raises(UserError, match=r"cannot write \.csv"):
        invoke_fairveil("explain", model, tmp_path / "new.csv", "--out", tmp_path / "row.csv")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.safetensors", lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]),
        ("model.json", lambda data: data.replace(b'"low": 0.', b'"low": 1.')),
    ],
)
def test_damaged_model_is_refused(predict, model, tmp_path, name, damage):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(UserError, match="checksum"):
        predict(NEW_ROWS, model=copy)


@pytest.mark.parametrize("factor", [0.001, 0.01, 12, 1000, np.nan])
@pytest.mark.parametrize("name", ["savings", "income", "debt_ratio"])
def test_other_units_and_an_empty_column_are_named(predict, name, factor):
    table = add_skewed_column(NEW_ROWS)
    *warnings, _ = predict(table.assign(**{name: table[name] * factor})).splitlines()
    assert [line.split("'")[1] for line in warnings] == [name]


@pytest.mark.parametrize("row_count", [1, 2, 5, 30, 200])
def test_rows_like_the_training_rows_raise_no_warning(predict, row_count):
    assert predict(add_skewed_column(NEW_ROWS)[:row_count]).startswith("Wrote")
