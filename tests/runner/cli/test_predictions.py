"""`predict` and `explain` lose and corrupt nothing."""

import csv
import shutil
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fairveil
from fairveil.core.errors import UserError
from fairveil.mlflow_model import _load_pyfunc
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
    def run_predict(table, *options, out="out.csv", model=model):
        table.to_csv(tmp_path / "new.csv", index=False)
        return invoke_fairveil(
            "predict", model, tmp_path / "new.csv", "--out", tmp_path / out, *options
        )

    return run_predict


def test_kept_columns_and_empty_rows_are_aligned_with_the_input(predict, tmp_path):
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


def read_csv_column(path, name):
    with path.open(newline="", encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file)]


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_kept_text_is_never_changed(model, tmp_path, line_break):
    identifiers = ["007", "12345678901234567890", "12e45678", "NA", " a ", "", 'b, "c"\r\nd', "-"]
    identifiers += ["+49 30 1234", "+1 (555) 010-0100", "-1e5", "@handle", "-$5", "-5 kg", "==="]
    incomes = ["1.50", " 0012.5", "NA", "$1,200.50 ", "(300)", "1e3", "1 200", "?"]
    table = add_skewed_column(NEW_ROWS).assign(
        id=np.resize(identifiers, 200),
        income=np.resize(incomes, 200),
        debt_ratio=[f"{number / 200:.4f}" for number in range(200)],
        age=np.resize(["30", "31.01.1970"], 200),
        years_employed="12%",
    )
    table.to_csv(path := tmp_path / "new.csv", index=False, lineterminator=line_break)
    names = ["id", "income", "debt_ratio", "age", "years_employed"]
    options = [f"--keep={name}" for name in names] + ["--percent=number"]
    for out in ("out.csv", "out.parquet"):
        invoke_fairveil("predict", model, path, *options, "--out", tmp_path / out)
    for name in names:
        assert read_csv_column(tmp_path / "out.csv", name) == list(table[name])
        assert pq.read_table(tmp_path / "out.parquet")[name].to_pylist() == list(table[name])


def test_kept_parquet_columns_keep_their_types(model, tmp_path):
    columns = {
        "id": pa.array([2**63 - 1, None]),
        "debt_ratio": pa.array([0.1, 1.0], pa.float32()),
        "age": pa.array([30.0, None]),
        "fee": pa.array([Decimal("1.50"), None]),
        "day": pa.array([date(2024, 1, 31), None]),
        "wait": pa.array([timedelta(hours=36), None]),
        "is_new": pa.array([True, None]),
        "ward": pa.array(["NA", " 07"]).dictionary_encode(),
        "tags": pa.array([["a"], []]),
    }
    inputs = pa.table(add_skewed_column(NEW_ROWS[:2])).to_pydict()
    pq.write_table(pa.table(inputs | columns), path := tmp_path / "new.parquet")
    options = [f"--keep={name}" for name in columns]
    for out in ("out.csv", "out.parquet"):
        invoke_fairveil("predict", model, path, *options, "--out", tmp_path / out)
    actual = pq.read_table(tmp_path / "out.parquet", columns=list(columns))
    assert actual.equals(pq.read_table(path, columns=list(columns)))
    expected = ["9223372036854775807", "0.1", "30", "1.50", "2024-01-31", "1 days 12:00:00", "True"]
    assert [read_csv_column(tmp_path / "out.csv", name)[0] for name in columns][:7] == expected


def test_kept_workbook_columns_keep_their_types(model, tmp_path):
    columns = {
        "id": ["007", " NA"],
        "debt_ratio": [1.234, 1],
        "age": [30, None],
        "seen": [datetime(2024, 1, 31), datetime(2024, 2, 1, 9, 30)],
        "wait": [timedelta(hours=36), None],
        "is_new": [True, False],
    }
    table = add_skewed_column(NEW_ROWS[:2]).to_dict("list") | columns | {"mixed": [1.234, "x"]}
    sheet = (workbook := openpyxl.Workbook()).active
    for row in [[], list(table), *zip(*table.values(), strict=True)]:
        sheet.append([None, *row])
    workbook.save(path := tmp_path / "new.xlsx")
    options = [f"--keep={name}" for name in [*columns, "mixed"]]
    invoke_fairveil("predict", model, path, *options, "--out", tmp_path / "out.parquet")
    actual = pq.read_table(tmp_path / "out.parquet").drop_columns(["prediction", "score"])
    assert actual.to_pydict() == columns | {"mixed": ["1.234", "x"]}


@pytest.mark.parametrize(
    "text",
    ["=1+1", " =A1", "\t=A1", "-A1", "+$B$2", "-2+3+cmd|' /C calc'!A0", "@SUM(A1)", "-1*LOG10(5)"],
)
def test_kept_formula_is_refused_for_csv_and_unchanged_in_parquet(predict, tmp_path, text):
    table = add_skewed_column(NEW_ROWS[:3]).assign(note=["a", text, "b"])
    with pytest.raises(UserError, match=r"row 3 .*'note'.*\.parquet"):
        predict(table, "--keep", "note")
    assert not (tmp_path / "out.csv").exists()
    predict(table, "--keep", "note", out="out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["note"][1] == text


def test_rows_that_are_no_person_get_no_prediction(predict, model, tmp_path):
    people = add_skewed_column(NEW_ROWS)
    units = pd.DataFrame([{"income": "EUR", "debt_ratio": "%", "age": "years"}])
    markers = pd.DataFrame("-", [0], people.columns)
    totals = people.sum(numeric_only=True).to_frame().T.assign(sector="Total")
    table = pd.concat([units, people[:9], markers, people[9:], totals])[people.columns]
    expected = fairveil.predict(model, people)["score"].tolist()
    expected = [np.nan, *expected[:9], np.nan, *expected[9:], np.nan]

    assert "row 204 holds totals" in predict(table)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["score"], expected, atol=1e-6)
    for predict_frame in (lambda rows: fairveil.predict(model, rows), _load_pyfunc(model).predict):
        with pytest.warns(UserWarning, match="holds"):
            actual = predict_frame(table)
        np.testing.assert_allclose(actual["score"], expected, atol=1e-6)
        assert actual.index.equals(table.index)
        assert predict_frame(markers).isna().all(axis=None)
    with pytest.raises(UserError, match="holds no record"):
        invoke_fairveil(
            "explain", model, tmp_path / "new.csv", "--row=203", "--out", tmp_path / "a.png"
        )


def test_arrow_frame_predicts_as_a_pandas_one(model):
    table = add_skewed_column(NEW_ROWS)
    pd.testing.assert_frame_equal(
        fairveil.predict(model, pa.table(table)), fairveil.predict(model, table)
    )
