"""A saved model of classes or of an amount, through `predict`, MLflow and `audit`."""

import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from mlflow.types import ColSpec, Schema
from sklearn.metrics import mean_absolute_error, roc_auc_score

import fairveil
from fairveil.runner.storage.model_flavor import save_model
from tests.support.commands import invoke_fairveil
from tests.support.graded_tables import generate_workers
from tests.support.trials import load_splits, run_method

CLASS_NAMES = {"low": "=1+1", "fair": "007", "good": 'a, "b"', "top": "über"}
INPUT_NAMES = ["skill", "sector"]


def generate_table(row_count, seed):
    table = generate_workers(row_count, seed)[[*INPUT_NAMES, "sex", "grade", "wage"]]
    return table.assign(grade=table["grade"].map(CLASS_NAMES))


NEW_ROWS = generate_table(300, 1)


@pytest.fixture(scope="module", params=["grade", "wage"])
def model(request, tmp_path_factory):
    """The directory of a model whose target has the directory's name."""
    directory, target = tmp_path_factory.mktemp("tasks"), request.param
    generate_table(800, 0)[[*INPUT_NAMES, "sex", target]].to_csv(directory / "t.csv", index=False)
    task = "multiclass" if target == "grade" else "regression"
    splits = load_splits(path=directory / "t.csv", target=target, task=task, sensitive="sex")
    save_model(run_method(splits, "logistic").model_files, directory / target)
    return directory / target


def test_mlflow_and_its_server_give_the_columns_of_the_signature(model):
    expected, loaded = fairveil.predict(model, NEW_ROWS), mlflow.pyfunc.load_model(model)
    class_columns = [f"score_{name}" for name in ("007", "=1+1", 'a, "b"', "über")]
    names = ["prediction", "score", *class_columns] if model.name == "grade" else ["prediction"]
    outputs = loaded.metadata.get_output_schema()
    assert list(expected) == outputs.input_names() == names
    assert outputs.input_types()[0].name == ("string" if model.name == "grade" else "double")
    pd.testing.assert_frame_equal(loaded.predict(NEW_ROWS), expected)
    assert loaded.predict(loaded.input_example).notna().all(axis=None)
    body = json.dumps({"dataframe_split": NEW_ROWS.to_dict("split", index=False)})
    reply = invocations(body, "application/json", loaded, loaded.metadata.get_input_schema())
    pd.testing.assert_frame_equal(pd.DataFrame(json.loads(reply.response)["predictions"]), expected)


def test_mlflow_validates_the_columns_and_not_each_value(model, monkeypatch):
    loaded = mlflow.pyfunc.load_model(model)
    with pytest.raises(MlflowException, match=r"missing inputs \['skill'\]"):
        loaded.predict(NEW_ROWS.drop(columns="skill"))
    with pytest.raises(MlflowException, match="Can not safely convert"):
        mlflow.pyfunc._enforce_schema(NEW_ROWS, Schema([ColSpec("long", "skill")]), "other")
    monkeypatch.setattr("mlflow.models.utils._enforce_type", None)
    assert len(loaded.predict(NEW_ROWS)) == len(NEW_ROWS)


def test_written_predictions_are_safe_in_a_spreadsheet(model, tmp_path):
    NEW_ROWS.to_csv(tmp_path / "new.csv", index=False)
    invoke_fairveil("predict", model, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    written, expected = pd.read_csv(tmp_path / "out.csv"), fairveil.predict(model, NEW_ROWS)
    pd.testing.assert_frame_equal(written, expected.replace("=1+1", "'=1+1"), atol=1e-6)


def test_written_predictions_can_be_audited(model, tmp_path):
    NEW_ROWS.to_csv(tmp_path / "new.csv", index=False)
    out, kept = tmp_path / "out.parquet", ["--keep", "sex", "--keep", model.name]
    invoke_fairveil("predict", model, tmp_path / "new.csv", "--out", out, *kept)
    written, score = pd.read_parquet(out), "score" if model.name == "grade" else None
    figures = fairveil.audit(
        out, sensitive="sex", prediction="prediction", target=model.name, score=score
    ).results.iloc[0]
    if score:
        names = CLASS_NAMES.values()
        aucs = [roc_auc_score(written["grade"] == name, written[f"score_{name}"]) for name in names]
        assert figures["auc"] == pytest.approx(np.mean(aucs))
    else:
        expected = mean_absolute_error(written["wage"], written["prediction"])
        assert figures["mae"] == pytest.approx(expected)
