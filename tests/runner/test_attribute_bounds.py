"""A study that makes a column of scores fair, with a bound for each attribute."""

from pathlib import Path

import mlflow
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference
from scipy.special import expit

import fairveil
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.commands import read_unwrapped
from tests.support.populations import INPUTS, generate_population, measure_gap

pytestmark = [pytest.mark.ray, pytest.mark.slow]

DATA = {
    "target": "repaid",
    "sensitive": ["sex", "race"],
    "groups": {"race": {"A": "A", "Other": "*"}},
    "baseline_score": "risk",
}


def generate_scored(row_count, seed):
    table = generate_population(row_count, seed)
    return table.assign(risk=expit((1.6 * table["income"] - table["debt"] + 0.6) / 0.6))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("attributes")
    generate_scored(30_000, 0).to_csv(directory / "loans.csv", index=False)
    settings = {
        "data": DATA | {"path": str(directory / "loans.csv")},
        "method": {"kind": "postprocess", "max_gap": {"sex": 0.05, "race": 0.06}},
        "grid": {"method.epsilon": [None, 3]},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return directory, fairveil.run(None, settings, out="out")


def test_results_have_each_attributes_gap_as_fairlearn_measures_it(study):
    directory, results = study
    data = DataConfig(path=directory / "loans.csv", **DATA)
    rows = pd.read_csv(data.path).iloc[partition_rows(load_labeled_table(data), data, 0).test]
    decisions = fairveil.predict(results["model"][0], rows)["prediction"] == "yes"
    merged = rows["race"] == "A"
    for name, groups in [
        ("dp_gap[sex]", rows["sex"]),
        ("dp_gap[race]", merged),
        ("dp_gap", rows["sex"] + merged.astype(str)),
        ("unmerged_dp_gap[race]", rows["race"]),
    ]:
        expected = demographic_parity_difference(decisions, decisions, sensitive_features=groups)
        assert results[name][0] == pytest.approx(expected)
    assert results["accuracy"][1] > 0.72
    assert results["supported_dp_gap[sex]"][0] <= 0.05
    assert not results["recommended"][2]  # the existing model misses both bounds


def test_mlflow_model_meets_both_bounds_with_no_sensitive_column(study):
    fresh = generate_scored(40_000, 1)
    model = mlflow.pyfunc.load_model(study[1]["model"][0])
    decisions = model.predict(fresh[[*INPUTS, "risk"]])["prediction"]
    assert (decisions == fresh["repaid"]).mean() > 0.78
    assert measure_gap(decisions, fresh["sex"]) < 0.055
    assert measure_gap(decisions, fresh["race"] == "A") < 0.065
    assert fairveil.predict(study[1]["model"][0], fresh[:5], reasons=1)["reason_1"].notna().all()
    with pytest.raises(ValueError, match="'risk' must hold a score from 0 to 1, but row 1 has ''"):
        model.predict(fresh[[*INPUTS, "risk"]][:2].assign(risk=[0.5, None]))


def test_mlflow_has_each_attributes_gap(study):
    client = mlflow.MlflowClient(f"sqlite:///{study[0] / 'mlflow.db'}")
    (run,) = client.search_runs(
        [client.get_experiment_by_name("study").experiment_id], "tags.trial = '0'"
    )
    assert run.data.metrics["dp_gap/race"] == study[1]["dp_gap[race]"][0]


def test_gap_that_merging_hides_is_pointed_out_but_not_under_epsilon(study):
    directory, results = study
    exact, private = (read_unwrapped(Path(path, "model-card.txt")) for path in results["model"][:2])
    warning = "Among the 3 values of race that data.groups merged into 2"
    assert warning in exact
    assert warning in (directory / "out/report.html").read_text()
    assert warning not in private
    assert pd.isna(results["unmerged_dp_gap"][1])
    assert "does not cover the wrapped model" in private


def test_model_that_drifts_past_one_attributes_bound_is_not_recommended(tmp_path, monkeypatch):
    table = generate_population(12_000).assign(day=range(12_000))
    merit = (
        table["income"]
        - 0.6 * (table["sex"] == "M")
        + table["race"].map({"A": 0, "B": 0.4, "C": 0.8})
    )
    drift = (table["day"] >= 8400) * (table["race"] == "C")
    study = {
        "data": DATA | {"groups": None, "time_column": "day"},
        "method": {"kind": "postprocess", "max_gap": {"sex": 0.1, "race": 0.12}},
        "explain": False,
    }
    monkeypatch.chdir(tmp_path)
    results = fairveil.run(table.assign(risk=expit(merit - drift)), study, out="out")
    assert (results["validation_dp_gap[race]"] < 0.08).all()
    assert (results["gap_low[race]"] > 0.2).all()
    assert not results["recommended"].any()
    assert "the test rows contradict" in (tmp_path / "out/report.html").read_text()
