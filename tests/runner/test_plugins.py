"""Methods, data sets and metrics from outside the project."""

import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import fairveil
from fairveil import LAFTRClassifier
from fairveil.core.errors import UserError
from fairveil.runner.config.yaml_files import convert_to_plain
from fairveil.tasks.artifacts.estimator_files import load_predictor
from fairveil.tasks.methods import create_method
from fairveil.tasks.plugins import PluginLoader
from tests.support.commands import get_mlflow_runs, run_fairveil, write_loans
from tests.support.trials import load_splits, run_method

MODULE = """
import pathlib, sys
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from plugin_helpers import OFFSET

class Threshold(ClassifierMixin, BaseEstimator):
    def __init__(self, column=0, failure=None):
        self.column, self.failure = column, failure

    def fit(self, X, y, *, sensitive_features):
        if self.failure == "exit":
            sys.exit(3)
        if self.failure:
            pathlib.Path("absent").read_text()
        self.limit_ = X[:, self.column].mean() + OFFSET
        return self

    def predict(self, X):
        return X[:, self.column] > self.limit_
"""
STUDY = """
metrics: [sklearn.metrics:roc_auc_score, fairlearn.metrics:demographic_parity_difference]
grid:
  - {method.kind: [logistic]}
  - {method.kind: ["models:Threshold"], method.failure: [null, missing file, exit]}
  - method.kind: [sklearn.linear_model:LogisticRegression]
    method.alpha: [1e-2]
    method.class_weight: [{0: 1, 1: 2}]
  - method.kind: [fairlearn.reductions:ExponentiatedGradient]
    method.estimator: [{kind: sklearn.linear_model:LogisticRegression}]
    method.constraints: [{kind: fairlearn.reductions:DemographicParity}]
  - method.kind: [fairlearn.postprocessing:ThresholdOptimizer]
    method.estimator: [{kind: sklearn.linear_model:LogisticRegression}]
repeats: 2
"""
TEST_INDICES = np.random.default_rng(0).permutation(1500)[:450]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_loans(tmp_path_factory.mktemp("plugins"), STUDY)
    (directory / "models.py").write_text(MODULE)
    (directory / "plugin_helpers.py").write_text("OFFSET = 0")
    result = run_fairveil(directory, "run", "study.yaml", "explain=true", "--out", "out")
    assert result.returncode == 1, result.stdout + result.stderr
    return directory


@pytest.fixture(scope="module")
def results(directory):
    table = pd.read_csv(directory / "out/results.csv")
    return table.set_index(table["method.kind"].str.rpartition(":")[2])


@pytest.fixture(scope="module")
def test_rows(directory):
    return pd.read_csv(directory / "loans.csv").iloc[TEST_INDICES]


@pytest.mark.ray
@pytest.mark.slow
class TestStudy:
    def test_exception_fails_only_its_own_trial(self, results):
        failed = results[results["status"] == "failed"]
        assert list(failed["method.failure"]) == ["missing file"] * 2 + ["exit"] * 2
        assert list(failed["error"].str.partition("(")[0].unique()) == [
            "FileNotFoundError",
            "SystemExit",
        ]
        assert len(results) == 14

    def test_every_plugin_is_measured_tested_explained_and_tracked(self, directory, results):
        finished = results[results["status"] == "finished"]
        assert finished[["accuracy", "fro"]].notna().all(axis=None)
        np.testing.assert_allclose(finished["demographic_parity_difference"], finished["dp_gap"])
        assert set(finished.index[finished["roc_auc_score"].notna()]) == {
            "logistic",
            "LogisticRegression",
        }
        assert (
            finished.loc["LogisticRegression", "positive_rate"].min()
            > finished.loc["logistic", "positive_rate"].max()
        )
        assert "demographic_parity_difference" in set(
            pd.read_csv(directory / "out/ttests.csv")["metric"]
        )
        assert "fairlearn:ExponentiatedGradient" in (directory / "out/report.html").read_text()
        runs = [
            run
            for run in get_mlflow_runs(directory)[2]
            if run.data.params.get("method.alpha") == "0.01"
        ]
        assert [run.data.metrics["roc_auc_score"] > 0.8 for run in runs] == [True, True]

    def test_scikit_learn_model_predicts_without_trust(self, directory, results, test_rows):
        row = results.loc["LogisticRegression"].iloc[0]
        scores = fairveil.predict(directory / "out" / row["model"], test_rows)["score"]
        assert roc_auc_score(test_rows["approved"] == "yes", scores) == pytest.approx(
            row["roc_auc_score"]
        )

    @pytest.mark.parametrize("name", ["ExponentiatedGradient", "ThresholdOptimizer"])
    def test_fairlearn_model_reproduces_its_accuracy(self, directory, results, test_rows, name):
        row = results.loc[name].iloc[1]
        predictions = fairveil.predict(
            directory / "out" / row["model"], test_rows, trust=["fairlearn", "sklearn"]
        )
        assert (predictions["prediction"] == test_rows["approved"]).mean() == pytest.approx(
            row["accuracy"]
        )

    @pytest.mark.parametrize("name", ["ExponentiatedGradient", "ThresholdOptimizer"])
    def test_fairlearn_model_received_the_groups(self, directory, results, name):
        rows = pd.read_csv(directory / "loans.csv").drop(TEST_INDICES)

        def compute_gap(kind):
            model = directory / "out" / results.loc[kind, "model"].iloc[0]
            predictions = fairveil.predict(model, rows, trust=["fairlearn", "sklearn"])
            return np.ptp(predictions["prediction"].eq("yes").groupby(rows["group"]).mean())

        assert compute_gap(name) < compute_gap("logistic") / 2

    def test_own_class_is_imported_only_with_trust_and_never_from_the_model(
        self, directory, results, tmp_path
    ):
        model = shutil.copytree(
            directory / "out" / results.loc["Threshold", "model"].iloc[0], tmp_path / "model"
        )
        (model / "models.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        arguments = ["predict", model, "loans.csv", "--out", tmp_path / "out.csv"]
        result = run_fairveil(directory, *arguments)
        assert (result.returncode, "--trust models" in result.stderr) == (2, True)
        result = run_fairveil(
            model,
            "predict",
            ".",
            directory / "loans.csv",
            "--out",
            tmp_path / "out.csv",
            "--trust",
            "models",
        )
        assert result.returncode == 2
        assert run_fairveil(directory, *arguments, "--trust", "models").returncode == 0
        assert pd.read_csv(tmp_path / "out.csv")["score"].isna().all()
        assert not (tmp_path / "ran").exists()

    def test_changed_plugin_code_is_not_mixed_with_earlier_results(self, directory):
        (directory / "models.py").write_text(MODULE.replace(".mean()", ".max()"))
        result = run_fairveil(
            directory, "run", "study.yaml", "explain=true", "repeats=3", "--out", "out"
        )
        (directory / "models.py").write_text(MODULE)
        assert (result.returncode, "the code of models:Threshold has changed" in result.stderr) == (
            2,
            True,
        )


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"kind": "absent:Model"}, "cannot import 'absent:Model'"),
        ({"kind": "sklearn.svm:Absent"}, "cannot import 'sklearn.svm:Absent'"),
        ({"kind": "sklearn.svm:SVC", "gama": 1}, "sklearn.svm:SVC .*'gama'"),
        ({"kind": "sklearn.svm:SVC", "C": -1}, "sklearn.svm:SVC .*'C' parameter"),
        ({"kind": "sklearn.preprocessing:StandardScaler"}, "no `predict` method"),
        ({"kind": "sklearn.linear_model:SGDClassifier", "epsilon": 1}, "keeps no privacy ledger"),
        ({"kind": "fairveil:LAFTRClassifier", "latent": 0}, "latent"),
        ({"kind": "fairveil:LAFTRClassifier", "random_state": 1}, "`random_state` is set by"),
    ],
)
def test_invalid_plugin_is_named_before_any_trial(method, message):
    with pytest.raises(UserError, match=message):
        create_method(method, PluginLoader())


def test_subclass_that_keeps_a_ledger_takes_epsilon():
    result = run_method(load_splits("synthetic"), "fairveil:LAFTRClassifier", epsilon=2, epochs=2)
    assert 1.9 < result.output.metrics["epsilon_spent"] <= 2


@pytest.mark.parametrize("has_own_code", [False, True])
def test_file_that_names_a_function_or_its_own_code_is_rejected(
    tmp_path, monkeypatch, has_own_code
):
    directory = tmp_path / "saved/trial"
    directory.mkdir(parents=True)
    (directory / "helper.py").write_text("raise SystemExit('imported')")
    function = (
        type("Helper", (), {"__module__": "saved.trial.helper"})() if has_own_code else os.mkdir
    )
    (directory / "estimator.skops").write_bytes(skops.io.dumps(FunctionTransformer(function)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="its own directory" if has_own_code else r"posix\.mkdir"):
        load_predictor(directory / "estimator.skops", ["saved"])


def test_estimator_instance_keeps_only_its_changed_arguments():
    pipeline = make_pipeline(StandardScaler(), LAFTRClassifier(epochs=3))
    section = convert_to_plain(pipeline)
    assert section["steps"][1][1] == {
        "kind": "fairveil.models.laftr.estimator:LAFTRClassifier",
        "epochs": 3,
    }
    assert list(section) == ["kind", "steps"]
    section["steps"][1][1]["epsilon"] = 1
    with pytest.raises(UserError, match="`epsilon` inside it guarantees nothing"):
        create_method(section, PluginLoader())


def test_overridden_fit_and_stale_imports_are_refused(tmp_path, monkeypatch):
    source = "import fairveil\nclass Own(fairveil.LogisticClassifier):\n    def fit(self): ..."
    (tmp_path / "own_module.py").write_text(source)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with pytest.raises(UserError, match="Override `fit_predictor`"):
        create_method({"kind": "own_module:Own"}, PluginLoader([tmp_path]))
    (tmp_path / "own_module.py").write_text(source.replace("fit", "other"))
    with pytest.raises(UserError, match="an older file"):
        create_method({"kind": "own_module:Own"}, PluginLoader([tmp_path]))
    del sys.modules["own_module"]
