"""A study on a DataFrame, and every way in which its models then predict."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import fairveil
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.commands import wait_until

pytestmark = pytest.mark.ray
KINDS = ["logistic", "laftr", "encrypted"]
STUDY = {
    "data": {"target": "approved", "positive": np.int64(1), "sensitive": "group"},
    "method": {"kind": "encrypted", "encryption": "none"},
    "grid": {"method.kind": KINDS},
    "explain": False,
}
TEST_INDICES = np.random.default_rng(0).permutation(600)[:180]


def make_typed_table():
    """Return a table that has each type that a DataFrame may hold, and missing values."""
    table = generate_applicants(600).set_axis([f"case {n}" for n in range(600)])
    table["approved"] = np.where(table["approved"] == "yes", 1, -1)
    table["owns_home"] = table["owns_home"] == "yes"
    table["since"] = pd.Timestamp(2020, 1, 1) - pd.to_timedelta(
        table.pop("years_employed") * 365, "D"
    ).dt.floor("D")
    table["branch_id"] = np.arange(600) % 3
    table["region"] = pd.Categorical(np.arange(600) % 4)
    table.loc[table.index[::7], ["age", "sector", "branch_id", "since"]] = None
    return table.astype({"sector": "category"})


NEW_ROWS = make_typed_table().iloc[TEST_INDICES].drop(columns=["group", "approved"]).iloc[:, ::-1]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("notebook")
    (directory / "tasks").mkdir()
    for name in ("models.py", "tasks/__init__.py"):
        (directory / name).write_text("raise SystemExit('shadowed')")
    with chdir(directory):
        return fairveil.run(make_typed_table(), STUDY, out="out").set_index("method.kind")


@pytest.fixture(scope="module")
def ports(results):
    actual = {}
    with ExitStack() as stack:
        for kind, model in results["model"].items():
            with socket.create_server(("127.0.0.1", 0)) as free:
                actual[kind] = free.getsockname()[1]
            command = ["mlflow", "models", "serve", "--env-manager", "local", "-m", model]
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            server = subprocess.Popen(
                [*command, "--port", str(actual[kind])],
                cwd=Path(model).parents[2],  # beside the user's models.py
                env=os.environ | {"PATH": path},
                start_new_session=True,
            )
            stack.callback(server.wait)
            stack.callback(os.killpg, server.pid, signal.SIGKILL)
        yield actual


def request_predictions(port, rows):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening)
    body = f'{{"dataframe_records": {rows.to_json(orient="records", date_format="iso")}}}'
    address, headers = f"http://127.0.0.1:{port}/invocations", {"Content-Type": "application/json"}
    with build_opener(ProxyHandler({})).open(Request(address, body.encode(), headers)) as reply:
        return pd.DataFrame(json.load(reply)["predictions"], rows.index)


@pytest.mark.parametrize("kind", KINDS)
def test_predict_pyfunc_and_server_reproduce_the_accuracy(results, ports, kind):
    model = results.loc[kind, "model"]
    actual = fairveil.predict(model, NEW_ROWS)
    is_correct = actual["prediction"] == make_typed_table()["approved"].iloc[TEST_INDICES]
    assert is_correct.mean() == pytest.approx(results.loc[kind, "accuracy"])
    assert is_correct.mean() > 0.7
    assert actual["prediction"].dtype == np.int64
    actual = actual.astype({"prediction": "str"})  # as the MLflow signature has it
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(model).predict(NEW_ROWS), actual)
    pd.testing.assert_frame_equal(request_predictions(ports[kind], NEW_ROWS), actual)
    single_row = NEW_ROWS[NEW_ROWS["age"].isna()][:1]
    pd.testing.assert_frame_equal(
        request_predictions(ports[kind], single_row), actual.loc[single_row.index]
    )


def test_invalid_study_raises_study_error(capsys):
    fairveil.check(make_typed_table(), STUDY)
    assert "dates, " in capsys.readouterr().out
    with pytest.raises(fairveil.StudyError, match="Did you mean 'repeats'"):
        fairveil.run(make_typed_table(), STUDY | {"repeat": 2}, out="unused")


def test_category_dtype_is_categorical_and_the_table_is_not_stored(results):
    model = Path(results.loc["logistic", "model"])
    assert "region = 3" in load_model(model).metadata.inputs.feature_names
    assert not [path for path in model.parents[1].rglob("*") if path.suffix in (".parquet", ".pkl")]


def test_saved_study_runs_again_with_its_train_and_test_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = make_typed_table().assign(approved=lambda table: table["approved"] > 0)
    train, test = table[:400], table[400:].iloc[:, ::-1]
    study = {
        "data": {"target": "approved", "sensitive": "group"},
        "method": {"kind": LogisticRegression, "alpha": np.float64(3)},
    }
    first = fairveil.run(train, study, test_table=test, out="first")
    predictions = fairveil.predict(first["model"][0], test)["prediction"]
    assert predictions.dtype == bool
    assert (predictions == test["approved"]).mean() == pytest.approx(first["accuracy"][0])
    second = fairveil.run(train, "first/study-as-run.yaml", test_table=test, out="second")
    pd.testing.assert_frame_equal(
        second[["accuracy", "dp_gap", "fro"]], first[["accuracy", "dp_gap", "fro"]]
    )
    with pytest.raises(fairveil.StudyError, match=r"data\.test_path was a DataFrame"):
        fairveil.run(train, "first/study-as-run.yaml", out="third")
    assert not Path("third").exists()
