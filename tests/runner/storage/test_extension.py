"""Extend a finished study, and rebuild its report."""

import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fairveil
from fairveil.core.errors import UserError
from fairveil.runner.storage.directory import list_report_files
from fairveil.tasks.artifacts.saved_model import load_model
from tests.support.commands import get_mlflow_runs, invoke_fairveil, run_fairveil, write_loans

pytestmark = [pytest.mark.ray, pytest.mark.slow]
STUDY = "method: {kind: laftr, epochs: 3, epsilon: 8}\n"
EXTENSION = ["repeats=2", "grid.method.fairness_weight=[0, 4]", "acceptable_gap=0.1"]


def run_study(directory, *overrides):
    with chdir(directory):
        return invoke_fairveil("run", "study.yaml", *overrides, "--out", "out")


@pytest.fixture(scope="module")
def extended_study(tmp_path_factory):
    """Run and extend a study. Return its directory, and its first results, weights and total ε."""
    directory = write_loans(tmp_path_factory.mktemp("extension"), STUDY, row_count=3000)
    run_study(directory)
    results = pd.read_csv(directory / "out/results.csv")
    weights = (directory / "out/models/trial-0000/weights.safetensors").read_bytes()
    total_epsilon = get_mlflow_runs(directory)[1].data.metrics["total_epsilon"]
    assert "3/3 trials" in run_study(directory, *EXTENSION)
    return directory, results, weights, total_epsilon


def test_extension_keeps_the_finished_trial_and_its_schema(extended_study):
    directory, before, weights, _ = extended_study
    results = pd.read_csv(directory / "out/results.csv").set_index(
        ["method.fairness_weight", "repeat"]
    )
    assert list(results.index) == [(0, 0), (0, 1), (4, 0), (4, 1)]
    columns = ["model", "accuracy", "fit_seconds"]
    assert list(results.loc[(4, 0), columns]) == list(before.loc[0, columns])
    assert (directory / "out/models/trial-0000/weights.safetensors").read_bytes() == weights
    assert (
        len({load_model(directory / "out" / model).metadata.inputs for model in results["model"]})
        == 1
    )
    assert len(pd.read_csv(directory / "out/ttests.csv").query("metric == 'accuracy'")) == 1


def test_extension_updates_the_same_parent_run_and_the_total_epsilon(extended_study):
    directory, *_, first_total = extended_study
    client, parent, children = get_mlflow_runs(directory)
    names = sorted(run.info.run_name for run in children)
    assert names == [f"λ={weight} #{repeat}" for weight in (0, 4) for repeat in (0, 1)]
    assert (parent.info.status, parent.data.tags["repeats"]) == ("FINISHED", "2")
    total = parent.data.metrics["total_epsilon"]
    assert first_total <= 8
    assert 2 * first_total < total < 4 * first_total
    report = client.download_artifacts(parent.info.run_id, "report.html")
    assert f"costs ε = {total:.3g} " in Path(report).read_text()


def test_unchanged_study_runs_no_trial(extended_study):
    directory = extended_study[0]
    before = (directory / "out/results.csv").read_bytes()
    assert "4 trial(s) done" in run_study(directory, *EXTENSION)
    assert (directory / "out/results.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("method.epochs=4", "method.epochs was 3, and is 4"),
        ("data.test_share=0.2", "data.test_share was 0.3, and is 0.2"),
        ("grid.method.fairness_weight=[4]", "'fairness_weight=0' is not in this study"),
        ("repeats=1", "repeats was 2"),
        ("explain=true", "explain was False"),
    ],
)
def test_changed_setting_is_rejected_with_the_difference(extended_study, override, difference):
    with pytest.raises(UserError, match=difference):
        run_study(extended_study[0], *EXTENSION, override)


def test_changed_test_row_is_rejected(extended_study):
    path = extended_study[0] / "loans.csv"
    original, table = path.read_bytes(), pd.read_csv(path)
    table.loc[np.random.default_rng(0).permutation(3000)[0], "income"] += 1
    table.to_csv(path, index=False)
    try:
        with pytest.raises(UserError, match=r"the data in loans\.csv has changed"):
            run_study(extended_study[0], *EXTENSION)
    finally:
        path.write_bytes(original)


def test_report_rebuilds_identical_outputs_from_a_copy_without_the_data(extended_study, tmp_path):
    original, copy = (
        extended_study[0] / "out",
        shutil.copytree(extended_study[0] / "out", tmp_path / "copy"),
    )
    for path in list_report_files(copy):
        path.unlink()
    result = run_fairveil(tmp_path, "report", "copy", prefix=[sys.executable, "-X", "importtime"])
    assert result.returncode == 0, result.stderr
    assert not {"ray", "mlflow"} & {
        line.split("|")[-1].strip() for line in result.stderr.splitlines()
    }
    assert len(list_report_files(original)) >= 7
    for path in list_report_files(original):
        assert (copy / path.relative_to(original)).read_bytes() == path.read_bytes(), path
    assert len(fairveil.report(copy)) == 4
