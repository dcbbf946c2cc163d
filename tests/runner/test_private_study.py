"""A private LAFTR study on a user's own table, from the command line to its saved models."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow.artifacts import download_artifacts

from fairveil.core.errors import UserError
from fairveil.runner.config.study import load_study
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.commands import get_mlflow_runs, run_fairveil, write_loans
from tests.support.planning import create_catalog, plan_groups
from tests.support.trials import load_splits, run_method

pytestmark = [pytest.mark.ray, pytest.mark.slow]
STUDY = """
method: {kind: laftr, epochs: 10}
acceptable_gap: 0.3
grid:
  - {method.kind: [logistic]}
  - {method.epsilon: [null, 5]}
  - {method.epsilon: [5], method.private_adversary: [false]}
repeats: 2
"""
RARE = "astronaut"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_loans(tmp_path_factory.mktemp("private"), STUDY)
    table = generate_applicants(3000)
    # Six training rows: enough for a derived category, and far below the noise threshold.
    table.loc[np.random.default_rng(0).permutation(3000)[-6:], "sector"] = RARE
    table["income"] = table["income"] // 1000 * 1000 + 7
    table.to_csv(directory / "loans.csv", index=False)
    result = run_fairveil(directory, "run", "study.yaml", "explain=true", "--out", "out")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Publishing all 2 private model(s)" in result.stdout
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return pd.read_csv(directory / "out" / "results.csv")


@pytest.fixture(scope="module")
def private_model(directory, results):
    return directory / "out" / results.dropna(subset="epsilon_spent")["model"].iloc[0]


def test_only_the_fully_private_variant_claims_an_epsilon(results):
    claimed = results.dropna(subset="epsilon_spent")
    assert list(claimed["method.private_adversary"]) == [True, True]
    assert claimed["epsilon_spent"].between(4.9, 5).all()
    assert list(claimed["delta"]) == [1e-5] * 2


def test_private_schema_is_noised_and_no_fingerprint_is_stored(directory, results, private_model):
    schemas = [load_model(directory / "out" / path).metadata.inputs for path in results["model"]]
    exact, private = schemas[0], load_model(private_model).metadata.inputs
    assert set(schemas) >= {exact, private}
    columns = [{column.name: column for column in schema.columns} for schema in (exact, private)]
    assert RARE in columns[0]["sector"].categories
    assert RARE not in (private_model / "model.json").read_text()
    incomes = set(pd.read_csv(directory / "loans.csv")["income"])
    assert columns[0]["income"].fill in incomes
    assert (
        not {columns[1]["income"].low, columns[1]["income"].fill, columns[1]["income"].high}
        & incomes
    )
    for run in get_mlflow_runs(directory)[2]:
        fingerprints = {"data_fingerprint", "test_fingerprint"} & run.data.tags.keys()
        assert len(fingerprints) == (0 if run.data.params["method.epsilon"] != "none" else 2)
    study = load_study(directory / "study.yaml")
    fingerprint = create_catalog(study).compute_fingerprint(study.configurations[0].data)
    assert fingerprint not in (directory / "out/records/study.json").read_text()


def test_papers_outputs_and_explanations_are_written(directory, results):
    laftr = results[results["method.kind"] == "laftr"]
    exact = laftr[laftr["method.epsilon"].isna()]
    assert list(laftr[["probe_accuracy", "leak_auc", "ks", "fro"]].count()) == [2, 2, 2, 6]
    pooled = pd.read_csv(directory / "out" / "pooled.csv").set_index(["metric", "model"])
    actual = pooled.loc[[("dp_gap", "LAFTR, parity")], ["min", "max", "mean"]].iloc[0]
    assert list(actual) == pytest.approx(list(exact["probe_dp_gap"].agg(["min", "max", "mean"])))
    figures = {path.stem for path in (directory / "out" / "figures").iterdir()}
    assert {"probe-scores-against-epsilon", "columns", "decisions", "averages", "t-sne"} <= figures
    assert "Its scores depend most on “" in (directory / "out/report.html").read_text()


def test_report_and_cards_say_what_is_covered(directory, results, monkeypatch):
    report = (directory / "out/report.html").read_text()
    assert "This report is not covered" in report.partition("<h2>")[0]
    client, parent, children = get_mlflow_runs(directory)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    costs = {0: 5, 1: parent.data.metrics["total_epsilon"]}  # only the first repeat is recommended
    for row in results.dropna(subset="epsilon_spent").itertuples():
        card = (directory / "out" / row.model / "model-card.txt").read_text()
        assert max(map(len, card.splitlines())) <= 88
        first_section = " ".join(card.partition("\n\n")[0].split())
        (cost,) = re.findall(r"costs (?:up to )?ε = ([\d.]+)", first_section)
        assert float(cost) == pytest.approx(costs[row.repeat], rel=0.01)
        assert ("No ε covers a choice" in " ".join(card.split())) == (row.repeat == 1)
        (run,) = (run for run in children if int(run.data.tags["trial"]) == int(row.model[-4:]))
        uri = f"runs:/{run.info.run_id}/model/model-card.txt"
        assert Path(download_artifacts(uri)).read_text() == card


def test_predict_writes_the_latent_and_explain_names_the_columns(directory, private_model):
    run_fairveil(
        directory,
        "predict",
        private_model,
        "loans.csv",
        "--out",
        "z.csv",
        "--latent",
        "--keep",
        "age",
    )
    assert pd.read_csv(directory / "z.csv").filter(like="latent_").shape == (3000, 8)
    kept, original = (pd.read_csv(directory / name)["age"] for name in ("z.csv", "loans.csv"))
    assert list(kept) == list(original)
    result = run_fairveil(
        directory, "explain", private_model, "loans.csv", "--row", 3, "--out", "row.png"
    )
    debt_ratio = pd.read_csv(directory / "loans.csv")["debt_ratio"][2]
    assert f"debt_ratio = {debt_ratio}" in result.stdout
    assert (directory / "row.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("override", "cause"),
    [("method.delta=0.01", "at most 1/rows"), ("method.epsilon=1e-4", "at least 0.01")],
)
def test_invalid_budget_is_rejected_before_training(directory, override, cause):
    study = load_study(directory / "study.yaml", ["grid=null", "method.epsilon=1", override])
    with pytest.raises(UserError, match=cause):
        plan_groups(study)


def test_every_adequacy_attempt_is_reserved():
    splits, shared = load_splits("synthetic"), {"epsilon": 3, "epochs": 4}
    once = run_method(splits, "laftr", **shared)
    strict = run_method(splits, "laftr", **shared, adequacy_tries=3, adequacy_gap=1e-9)
    lenient = run_method(splits, "laftr", **shared, adequacy_tries=3, adequacy_gap=2)
    assert (strict.output.metrics["tries"], strict.output.metrics["adequate"]) == (3, False)
    assert lenient.output.metrics["tries"] < 3
    assert strict.progress.ledger == lenient.progress.ledger
    assert strict.progress.ledger.training[-1].steps == 3 * once.progress.ledger.training[-1].steps
    assert strict.output.metrics["epsilon_spent"] <= 3
