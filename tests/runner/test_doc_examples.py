"""The manual's examples that can share this process and one Ray instance."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd
import pytest
from opacus.accountants import PRVAccountant

from fairveil.runner.cluster.session import RaySession
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.commands import find_free_port, invoke_fairveil, run_python, wait_until
from tests.support.outcomes import generate_outcomes
from tests.support.pages import read_blocks, read_commands, write_example_files
from tests.support.parties import write_split_tables
from tests.support.populations import generate_population

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def ray_session():
    with RaySession() as session:
        session.start()
        yield


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_commands(commands):
    return [invoke_fairveil(*command) for command in commands]


def generate_loans(row_count):
    table = generate_applicants(row_count, seed=1).rename(columns={"group": "sex"})
    return table[["income", "debt_ratio", "sector", "age", "sex", "approved"]]


def is_serving(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/ping"):
        return True
    return False


def request_served_prediction(script):
    """Run the lines of `script` that serve a model and call it, and return the reply."""
    port = find_free_port()
    export, serve, request = script.replace("5001", str(port)).split("\n", 2)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        f"{export}; {serve}", shell=True, env=os.environ | {"PATH": path}, start_new_session=True
    ) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_serving(port))
            *_, url, _, _, _, body = shlex.split(request.replace("\\\n", ""))
            headers = {"Content-Type": "application/json"}
            with urlopen(Request(url, body.encode(), headers)) as response:
                return json.load(response)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_own_network_is_recommended_with_the_epsilon_that_opacus_computes(tmp_path):
    generate_applicants(12_000, seed=1).to_csv("loans.csv", index=False)
    write_example_files("your-network.md", tmp_path)
    run, predict = read_commands("your-network.md")
    run_commands([run, predict])
    laftr, network = pd.read_csv("networks/results.csv").itertuples()
    assert network.epsilon_spent == pytest.approx(laftr.epsilon_spent, abs=0.03)
    assert network.accuracy > laftr.accuracy - 0.05
    assert pd.read_csv("decisions.csv")["prediction"].nunique() == 2

    (record,) = Path("networks/records").glob("*0001*.json")
    ledger, accountant = json.loads(record.read_text())["progress"]["ledger"], PRVAccountant()
    accountant.history = [
        (event["noise_multiplier"], event["sample_rate"], event["steps"])
        for event in ledger["training"]
    ]
    assert accountant.history[-1][1:] == (1 / 13, 20 * 13)  # 6,300 training rows
    assert accountant.get_epsilon(ledger["delta"]) == pytest.approx(3, abs=0.05)
    assert 2.95 < network.epsilon_spent <= 3

    # The noise decides which of those two models is recommended, so run the network alone too.
    kind = "method.kind=network:ResidualClassifier"
    invoke_fairveil("run", "study.yaml", "grid=null", kind, "method.epochs=10", "--out", "alone")
    assert pd.read_csv("alone/results.csv")["recommended"].tolist() == [True]


def test_first_study_goes_from_a_workbook_to_a_served_model(tmp_path):
    table = generate_loans(3000)
    table.to_excel("loans.xlsx", index=False)
    table.to_csv("loans.csv", index=False)
    table[:5].drop(columns=["sex", "approved"]).to_csv("new.csv", index=False)
    # tests/runner/cli/test_ui.py runs `fairveil ui`, which does not exit.
    run_commands(command for command in read_commands("first-study.md") if command != ["ui"])
    script = "".join(read_blocks("first-study.md", "python"))
    script += "assert mlflow.MlflowClient().get_registered_model('loans').latest_versions"
    run_python(tmp_path, script)
    assert len(pd.read_csv("decisions.csv")) == 5
    reply = request_served_prediction(read_blocks("first-study.md", "sh")[-1])
    assert reply["predictions"][0]["prediction"] == "yes"

    # tests/runner/test_image_study.py explains a photo.
    _, *commands = read_commands("explanations.md")
    Path("MODEL").symlink_to("loans/models/trial-0002")
    Path("decisions.csv").unlink()
    run_commands(commands)
    assert Path("row.png").exists()
    assert "reason_3" in pd.read_csv("decisions.csv")


def test_an_amount_goes_from_init_to_an_audit(tmp_path):
    for name, seed in [("wages.csv", 1), ("new.csv", 2)]:
        table = generate_outcomes("regression", 8_000, seed)
        table.rename(columns={"group": "sex", "outcome": "wage"}).to_csv(name, index=False)
    write_example_files("tasks.md", tmp_path)
    run_commands(read_commands("tasks.md"))
    assert 'task: "regression"' in Path("draft.yaml").read_text()
    assert (pd.read_csv("wages/results.csv")["r2"] > 0.3).tolist() == [True, True]
    assert "the prediction)" in pd.read_csv("scored.csv")["reason_2"][0]
    assert pd.read_csv("audit/results.csv")["dp_gap"][0] < 0.13
    exec(*read_blocks("tasks.md", "python"), namespace := {})
    assert namespace["fair"].meets_bounds_


def test_readme_estimator_meets_its_bound():
    table = generate_loans(20_000)
    inputs = table.drop(columns=["sex", "approved"])
    namespace = {"X": inputs, "y": table["approved"], "groups": table["sex"]}
    exec(*read_blocks("../README.md", "python"), namespace)
    assert namespace["model"].privacy_ledger_.epsilon <= 1


def test_existing_model_is_audited_compared_and_adjusted(tmp_path):
    table = generate_population(8000)
    table["risk"] = 1 / (1 + np.exp(-(1.6 * table["income"] - table["debt"] + 0.6) / 0.6))
    dates = pd.date_range("2024-01-01", periods=len(table), freq="h")
    table.assign(applied=dates).to_csv("scored.csv", index=False)
    write_example_files("your-model.md", tmp_path)
    invoke_fairveil(*read_commands("your-model.md")[-1], "explain=false")
    gaps = pd.read_csv("review/results.csv")["dp_gap[sex]"]
    assert gaps.min() < 0.1 < gaps.max()

    table = table.assign(flagged=table["risk"] > 0.5).rename(columns={"repaid": "defaulted"})
    table.to_csv("loans.csv", index=False)
    invoke_fairveil(*read_commands("audits.md")[0])  # test_monitoring.py runs the second command
    assert pd.read_csv("audit/results.csv")["accuracy"][0] > 0.8
    Path("study.yaml").write_text(*read_blocks("audits.md", "yaml"))
    invoke_fairveil("run", "study.yaml", "explain=false", "--out", "baseline")
    rates = pd.read_csv("baseline/results.csv")["positive_rate"]
    assert rates.between(0.03, 0.2).tolist() == [True, True]


def test_study_file_is_run_extended_and_searched():
    generate_loans(1500).to_csv("loans.csv", index=False)
    study, search, published = read_blocks("study-file.md", "yaml")
    # Plaintext mode gives the same models in less time.
    study = study.replace("kind: encrypted", "kind: encrypted\n  encryption: none")
    Path("study.yaml").write_text(f"{study}{published}explain: false\n")
    *_, output = run_commands(read_commands("study-file.md"))
    assert (len(pd.read_csv("loans/results.csv")), "not run" in output) == (12, True)

    Path("search.yaml").write_text(re.search(r"^data:\n(  .*\n)+", study, re.M)[0] + search)
    invoke_fairveil(
        "run", "search.yaml", "search.num_samples=2", "explain=false", "--out", "search"
    )
    assert len(pd.read_csv("search/results.csv")) == 2


def test_headerless_table_is_read_by_the_documented_keys():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(1, 50, (400, 21)))
    table[8], table[20] = rng.choice(["A91", "A92", "A93"], 400), rng.integers(1, 3, 400)
    table.to_csv("german.data", sep=" ", header=False, index=False)
    Path("study.yaml").write_text(*read_blocks("data.md", "yaml"))
    assert "female" in invoke_fairveil("check", "study.yaml", "method.kind=logistic")


def test_key_holder_trains_audits_and_predicts_from_the_owners_files(tmp_path):
    write_split_tables(tmp_path, 3000)[:50].to_csv("applicants.csv", index=False)
    for page in ("parties.md", "owner-files.md"):
        write_example_files(page, tmp_path)
    walk_through = read_commands("parties.md")
    run_commands([*walk_through[:3], walk_through[8], *read_commands("owner-files.md")])
    assert pd.read_csv("out/results.csv")["status"].tolist() == ["finished"]
    assert Path("audit/report.html").exists()
    assert pd.read_csv("scores.csv")["score"].count() == 50
