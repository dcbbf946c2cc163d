"""The first screen of a study's report, its published figures, and its model in MLflow."""

import math
import re
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server
from scipy import stats
from starlette.testclient import TestClient

import fairveil
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.bounds import BoundCheck, MaxGap
from fairveil.models.fairness.checks import check_bound
from fairveil.runner.analysis.disparity import restore_counts
from fairveil.runner.analysis.protections import list_protections
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.analysis.summary import summarize_recommendation
from fairveil.runner.analysis.wording import describe_check, describe_epsilon
from fairveil.runner.config.study import create_study, load_study
from fairveil.runner.storage.record_store import RecordStore
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.commands import ROOT, get_mlflow_runs, invoke_fairveil

(GROUP,) = list_attributes("group", "AB")
STUDY = {
    "name": "loans",
    "data": {"target": "approved", "sensitive": "group"},
    "method": {"kind": "laftr", "epsilon": 3, "max_gap": 0.15, "epochs": 4},
    "explain": False,
    "published": {
        "source": "<b>Doe</b> (2020)",
        "figures": [
            {"name": "private", "where": {"method.epsilon": [1, 3]}, "metrics": {"accuracy": 0.9}},
            {"name": "exact", "where": {"method.epsilon": None}, "metrics": {"accuracy": 0.95}},
        ],
    },
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("summary")):
        fairveil.run(generate_applicants(20_000), STUDY, out="out")
    return directory


@pytest.fixture(scope="module")
def results(directory):
    store = RecordStore(directory / "out")
    manifest = store.read_manifest()
    return StudyResults(manifest, *store.read_trials(manifest), directory / "out")


def summarize_with_metrics(results, **metrics):
    record = results.records[0]
    output = record.output.model_copy(update={"other_metrics": record.output.metrics | metrics})
    changed = replace(results, records={0: record.model_copy(update={"output": output})})
    return summarize_recommendation(changed, *list_recommendations(changed))


def test_summary_has_one_answer_one_epsilon_and_no_column_name(directory):
    report = (directory / "out/report.html").read_text()
    answer = re.search('<section class="answer">(.*?)</section>', report, re.S)[1]
    row = pd.read_csv(directory / "out/results.csv").iloc[0]
    gap, low, high = (f"{100 * row[name]:.1f}" for name in ("dp_gap", "gap_low", "gap_high"))
    assert re.findall(r"we measured (\S+), and it could be (\S+) to ([\d.]+\d)", answer) == [
        (gap, low, high)
    ]
    assert len(re.findall("Meets|Not shown to meet|Violates", answer)) == 1
    assert re.findall(r"ε = ([\d.]+)", answer) == ["3"]
    assert not [name for name in row.index if "_" in name and name in answer]
    assert "<b>dp_gap</b>: " in report  # the glossary finds a term in a table's header


@pytest.mark.parametrize("changes", [{}, {"counts": None, "count_noise": 0}], ids=["3", "2"])
def test_counts_and_their_noise_are_restored_from_a_record_of_each_format(results, changes):
    output = results.records[0].output
    output = output.model_copy(update={"evaluation": output.evaluation.model_copy(update=changes)})
    check = check_bound(MaxGap(GROUP, "parity", 1), counts := restore_counts(output))
    expected = [output.metrics[name] for name in ("dp_gap", "gap_low", "gap_high")]
    assert [check.value, check.low, check.high] == pytest.approx(expected)
    assert counts.noise_multiplier > 1


@pytest.mark.parametrize(
    ("figures", "confidence", "expected"),
    [
        ((0.06, 0.046, 0.075), 0.9, "Not shown to meet the 5-point .*: we measured 6.0, .* 4.6 to"),
        ((0.04, 0.026, 0.055), None, "Not shown to meet"),
        ((0.04, 0.026, 0.055), 0.9, "Meets .* with 90% confidence"),
        ((0.02, 0.01, 0.03), None, "Meets"),
        ((0.08, 0.06, 0.1), 0.9, "Violates"),
        ((0.0502, 0.04, 0.06), 0.9, "Not shown .* we measured 5.02,"),
    ],
)
def test_answer_on_a_bound_follows_its_interval(figures, confidence, expected):
    check = BoundCheck(MaxGap(GROUP, "parity", 0.05), *figures)
    assert re.match(expected, describe_check(check, "", confidence))


@pytest.mark.parametrize("epsilon", [0.1, 1, 3])
def test_stated_guessing_rate_is_that_of_randomized_response(epsilon):
    actual = int(re.search(r"at most (\d+)%", describe_epsilon(epsilon, 1e-5))[1])
    assert actual == math.ceil(100 * stats.logistic.cdf(epsilon))
    assert "weak" in describe_epsilon(1000 * epsilon, 1e-5)


@pytest.mark.parametrize(
    ("leak_auc", "expected"),
    [(0.55, "largely hides .* 55% of"), (0.83, "reveals .* 83% of"), (math.nan, "not measured")],
)
def test_summary_says_how_well_the_latent_tells_the_group(results, leak_auc, expected):
    details = dict(summarize_with_metrics(results, leak_auc=leak_auc).details)
    assert re.search(expected, details["Latent"])


def test_side_effect_gives_both_groups_rates(results):
    record, evaluation = results.records[0], results.records[0].output.evaluation
    counts = np.array([[[700, 300], [500, 500]], [[1100, 400], [100, 400]]])
    evaluation = evaluation.model_copy(update={"counts": counts})
    output = record.output.model_copy(update={"evaluation": evaluation})
    changed = replace(results, records={0: record.model_copy(update={"output": output})})
    assert dict(summarize_with_metrics(changed).facts)["Side effect"] == (
        "Among rows whose true “approved” is “yes”, it selects 50.0% of “A”, against 80.0% of “B”."
    )


@pytest.mark.parametrize(
    ("is_remote", "expected"), [(False, "has the owners' files"), (True, "decrypted exact sums")]
)
def test_owners_get_no_guarantee_against_a_key_holder_without_noise(results, is_remote, expected):
    (trial,) = results.trials
    data = trial.configuration.data | {"secret_key": "secret.key"}
    trial = replace(
        trial,
        configuration=trial.configuration.model_copy(update={"data": data}),
        dataset=trial.dataset.model_copy(update={"is_remote": is_remote}),
    )
    party, text = list_protections(results, trial, None)[-1]
    assert party.startswith("the key holder (")
    assert re.match(f"None. .*{expected}", text)


def test_published_figures_are_beside_ours_in_the_console_and_the_report(directory):
    accuracy = pd.read_csv(directory / "out/results.csv")["accuracy"].item()
    console, report = invoke_fairveil("report", directory / "out"), directory / "out/report.html"
    assert "<b>Doe" not in report.read_text()
    for text in (console, re.sub("<[^>]*>", " ", report.read_text())):
        words = " ".join(text.split())
        assert f"private accuracy 0.900 {accuracy:.3f} {accuracy - 0.9:+.3f} 1" in words
        assert "exact accuracy 0.950 not run" in words


@pytest.mark.parametrize("name", ["adult-laftr-paper", "fairface-paper"])
def test_each_published_entry_of_a_paper_matches_its_own_configurations(name):
    study = load_study(ROOT / f"configs/{name}.yaml")
    matches = pd.DataFrame(
        [entry.matches({}, configuration.method.settings) for entry in study.file.published.figures]
        for configuration in study.configurations
    )
    assert (matches.any().all(), matches.sum(axis=1).max()) == (True, 1)


def test_unknown_key_of_a_published_entry_is_refused():
    entry = {"name": "a", "where": {"method.epsilom": 1}, "metrics": {"accuracy": 1}}
    raw = STUDY | {"data": {"dataset": "adult"}, "published": {"source": "", "figures": [entry]}}
    with pytest.raises(fairveil.StudyError, match=r"published.*Did you mean 'method.epsilon'"):
        create_study(raw, {}, Path())


def test_rebuilding_keeps_one_total_at_the_top_of_the_card(directory):
    path = directory / "out/models/trial-0000/model-card.txt"
    card = path.read_text()
    fairveil.report(directory / "out")
    assert path.read_text() == card
    assert card.splitlines()[2].startswith("Publishing the recommended model costs ε = 3 ")


def test_model_is_logged_once_with_its_scores_and_settings(directory, monkeypatch):
    client, parent, (run,) = get_mlflow_runs(directory)
    (model,) = client.search_logged_models([run.info.experiment_id])
    assert len(list(directory.glob("mlruns/**/MLmodel"))) == 1
    scores = {metric.key: metric.value for metric in model.metrics}
    assert (scores["accuracy"], scores["recommended"]) == (run.data.metrics["accuracy"], 1)
    assert (model.params["method.latent"], model.tags["recommended"]) == ("8", "true")
    assert {name.partition("/")[0] for name in run.data.metrics if name.endswith("/seconds")} == {
        "epoch_before_bound"
    }
    answer, link, *_ = parent.data.tags["mlflow.note.content"].split("\n\n")
    assert answer.startswith("Take laftr.")
    assert re.search(f"runs/{run.info.run_id}.*models:/{model.model_id}", link)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    version = mlflow.register_model(f"runs:/{run.info.run_id}/model", "loans")
    assert version.source == f"models:/{model.model_id}"


def test_served_model_returns_our_error_message(tmp_path):
    table = generate_applicants(500)
    with chdir(tmp_path):
        results = fairveil.run(table, STUDY | {"method": {"kind": "logistic"}}, out="out")
    model = mlflow.pyfunc.load_model(results["model"].item())
    rows = table[:2].assign(income=["52000", "plenty"])
    with pytest.raises(fairveil.StudyError, match="plenty") as expected:
        model.predict(rows)
    reply = TestClient(scoring_server.init(model)).post(
        "/invocations",
        content=f'{{"dataframe_records": {rows.to_json(orient="records")}}}',
        headers={"Content-Type": "application/json"},
    )
    assert reply.status_code == 400
    assert str(expected.value) in reply.json()["message"]
