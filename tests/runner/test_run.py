"""Whole studies through the command line, on real Ray, SEAL and MLflow."""

import os
import signal
import subprocess
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import psutil
import pytest
from playwright.sync_api import expect

from fairveil.runner.storage.directory import write_csv
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.browser import assert_legible, launch_chromium
from tests.support.commands import (
    FAIRVEIL,
    TRACE_SOCKETS,
    assert_only_loopback,
    get_mlflow_runs,
    run_fairveil,
    start_ui,
    wait_until,
    write_loans,
)

pytestmark = pytest.mark.ray
STUDY = """
method: {kind: encrypted, epochs: 4}
grid:
  - {method.kind: [logistic]}
  - {method.fairness_weight: [0, 30], method.encryption: [ckks, none]}
  - {method.encryption: [none], method.learning_rate: [10]}
repeats: 2
acceptable_gap: 0.3
"""
UNSAFE_GROUP_NAME = "=<script>alert(1)</script> [$x_$]"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Run one study beside a user's own models.py, with markup and a formula as a group's name."""
    directory = write_loans(tmp_path_factory.mktemp("run"), STUDY)
    generate_applicants(1500).replace({"B": UNSAFE_GROUP_NAME}).to_csv(
        directory / "loans.csv", index=False
    )
    (directory / "models.py").write_text("raise SystemExit('shadowed')")
    result = run_fairveil(directory, "run", "study.yaml", "--out", "out", prefix=TRACE_SOCKETS)
    assert result.returncode == 1, result.stdout + result.stderr
    assert "2 trial(s) failed" in result.stdout
    assert "remaining" in result.stdout
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return pd.read_csv(directory / "out" / "results.csv")


@pytest.fixture(scope="module")
def page():
    with launch_chromium() as browser:
        yield browser.new_page()


def test_failed_trial_is_recorded_and_the_others_continue(results):
    failed = results[results["status"] == "failed"]
    assert (len(results), list(failed["method.learning_rate"])) == (12, [10, 10])
    assert failed["error"].str.contains("learning_rate").all()
    assert failed["model"].isna().all()
    assert results["epsilon_spent"].isna().all()


def test_ckks_matches_plaintext_and_the_penalty_reduces_the_gap(results):
    means = results.groupby(["method.encryption", "method.fairness_weight"])[["accuracy", "dp_gap"]]
    encrypted, plaintext = (means.mean().loc[mode].loc[[0, 30]] for mode in ("ckks", "none"))
    np.testing.assert_allclose(encrypted, plaintext, atol=0.003)
    assert encrypted.loc[30, "dp_gap"] < encrypted.loc[0, "dp_gap"]
    assert encrypted.loc[0, "accuracy"] > 0.78


def test_only_loopback_is_contacted(directory):
    assert_only_loopback(directory)


def test_mlflow_records_the_study(directory, results):
    client, parent, trials = get_mlflow_runs(directory)
    assert sorted(run.info.status for run in trials) == ["FAILED"] * 2 + ["FINISHED"] * 10
    files = {file.path for file in client.list_artifacts(parent.info.run_id)}
    assert {"results.csv", "ttests.csv", "report.html", "figures"} <= files
    row = results[results["method.encryption"] == "ckks"].iloc[0]
    (run,) = (child for child in trials if int(child.data.tags["trial"]) == int(row["model"][-4:]))
    assert run.info.run_name == "λ=0 encryption=ckks encrypted #0"
    model = client.get_logged_model(run.data.tags["model_id"])
    assert (model.status, model.params["method.optimizer"]) == ("READY", "adam")
    tagged = [
        int(child.data.tags["trial"])
        for child in trials
        if child.data.tags.get("recommended") == "true"
    ]
    assert tagged == [int(model[-4:]) for model in results.loc[results["recommended"], "model"]]
    assert len(tagged) == 1
    assert "Take " in parent.data.tags["mlflow.note.content"]
    assert run.data.metrics["accuracy"] == pytest.approx(row["accuracy"])
    assert all(child.data.params.keys() == run.data.params.keys() for child in trials)
    assert (run.data.params["method.epochs"], len(run.data.params)) == ("4", 11)
    assert {"data_fingerprint", "version.tenseal"} <= set(run.data.tags)
    assert sum(name.endswith("/tpr") for name in run.data.metrics) == 2
    assert len(client.get_metric_history(run.info.run_id, "epoch/validation_loss")) == 4


def test_every_prediction_path_reproduces_the_accuracy(directory, results):
    row = results[results["method.encryption"] == "ckks"].iloc[0]
    test = generate_applicants(1500).iloc[np.random.default_rng(0).permutation(1500)[:450]]
    inputs = test.drop(columns=["group", "approved"]).iloc[:, ::-1]
    inputs.to_csv(directory / "new.csv", index=False)
    model = directory / "out" / row["model"]
    actual = [mlflow.pyfunc.load_model(str(model)).predict(inputs)]
    for name, options in {"plain.csv": [], "ckks.csv": ["--encrypted"]}.items():
        assert (
            run_fairveil(directory, "predict", model, "new.csv", "--out", name, *options).returncode
            == 0
        )
        actual.append(pd.read_csv(directory / name))
    for table in actual:
        is_correct = table["prediction"].to_numpy() == test["approved"].to_numpy()
        assert is_correct.mean() == pytest.approx(row["accuracy"])
        np.testing.assert_allclose(table["score"], actual[0]["score"], atol=1e-3)


def test_changed_study_does_not_overwrite_an_earlier_run(directory):
    before = (directory / "out" / "results.csv").read_bytes()
    result = run_fairveil(directory, "run", "study.yaml", "seed=1", "--out", "out")
    assert result.returncode == 2
    assert "seed was 0, and is 1" in result.stderr
    assert (directory / "out" / "results.csv").read_bytes() == before


def test_formulas_are_escaped_in_csv(directory):
    assert f"'{UNSAFE_GROUP_NAME}" in set(pd.read_csv(directory / "out" / "groups.csv")["group"])
    write_csv(pd.DataFrame({"label": ["-1", "+", "-1+cmd", "@x(1)"]}), directory / "labels.csv")
    assert (directory / "labels.csv").read_text().split() == [
        "label",
        "-1",
        "+",
        "'-1+cmd",
        "'@x(1)",
    ]


@pytest.mark.browser
def test_report_renders_in_a_browser(directory, page):
    page.goto((directory / "out" / "report.html").as_uri())
    expect(page.get_by_text(UNSAFE_GROUP_NAME).first).to_be_visible()
    assert page.locator("script").count() == 0
    assert page.locator("img").first.evaluate("image => image.naturalWidth") > 500


@pytest.mark.browser
def test_report_is_legible_and_marks_the_recommended_row(directory, page, results):
    assert_legible(page, directory / "out" / "report.html")
    (name,) = results.loc[results["recommended"], "configuration"]
    expect(page.locator("tr.recommended")).to_contain_text(name)


@pytest.mark.browser
def test_mlflow_ui_renders_in_a_browser(directory, page):
    _, parent, _ = get_mlflow_runs(directory)
    refused_urls = []
    page.on("response", lambda reply: reply.status == 401 and refused_urls.append(reply.url))
    with start_ui(directory) as (_, address):
        origin = address.partition("/?")[0]
        assert page.goto(origin).status == 401
        refused_urls.clear()
        page.goto(address, timeout=90_000)
        expect(page.get_by_text("Run Name").first).to_be_visible(timeout=90_000)
        assert "token" not in page.url
        page.goto(f"{origin}/#/experiments/{parent.info.experiment_id}/models")
        expect(page.get_by_text("Model name").first).to_be_visible(timeout=90_000)
        expect(page.get_by_role("link", name="Runs", exact=True)).to_be_visible()
        run = f"experiments/{parent.info.experiment_id}/runs/{parent.info.run_id}"
        page.goto(f"{origin}/#/{run}/artifacts/ttests.csv", timeout=90_000)
        expect(page.get_by_text("p_holm").first).to_be_visible(timeout=90_000)
        page.get_by_text("report.html").first.click()
        report = page.frame_locator("iframe").first
        expect(report.get_by_role("heading", name="loans").first).to_be_visible(timeout=90_000)
    assert refused_urls == []


@pytest.mark.slow
def test_ctrl_c_keeps_finished_trials_and_leaves_no_process(tmp_path):
    write_loans(tmp_path, "method: {kind: encrypted}\ngrid: {method.epochs: [1, 5000]}")
    command = [FAIRVEIL, "run", "study.yaml", "--out", "out"]
    # A background job ignores SIGINT, and the study would inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, cwd=tmp_path, start_new_session=True, preexec_fn=restore_sigint
    ) as study:
        try:
            wait_until(lambda: list(tmp_path.glob("out/models/*/MLmodel")))
            children = psutil.Process(study.pid).children(recursive=True)
            os.killpg(study.pid, signal.SIGINT)
            assert study.wait(90) == 130
        finally:
            study.kill()
    assert len(children) > 3
    wait_until(lambda: not any(map(is_alive, children)), 10)
    assert list(pd.read_csv(tmp_path / "out" / "results.csv")["method.epochs"]) == [1]
    _, parent, trials = get_mlflow_runs(tmp_path)
    assert [run.info.status for run in (parent, *trials)] == ["KILLED", "FINISHED"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_demo_reports_that_fairness_reduces_the_gap(tmp_path):
    result = run_fairveil(tmp_path, "demo", "repeats=1")
    assert result.returncode == 0, result.stdout + result.stderr
    (path,) = tmp_path.glob("results/synthetic-demo-*/results.csv")
    encrypted = pd.read_csv(path).set_index("method.fairness_weight")
    assert encrypted.loc[30, "dp_gap"] < 0.05 < encrypted.loc[0, "dp_gap"]
    assert encrypted["accuracy"].min() > 0.8
    assert "Take encrypted fairness_weight=30" in result.stdout
