"""Faults, and what the same command does afterwards."""

import io
import json
import os
import shutil
import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import mlflow
import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import AggregatorWrapper
from fairveil.runner.config.study import load_study
from fairveil.runner.execution.manifest import build_manifest
from fairveil.runner.storage.checkpoint import open_checkpoint
from fairveil.runner.storage.record_store import RecordStore
from fairveil.runner.storage.records import DatasetRecord, TrialRecord
from fairveil.runner.storage.tracker import MlflowTracker, StudySummary
from fairveil.tasks.trial import TrialOptions, run_trial
from tests.support.commands import ROOT, write_loans
from tests.support.markers import requires_namespaces
from tests.support.planning import create_catalog, create_planner, plan_groups
from tests.support.trials import create_aggregator


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_loans(tmp_path, "method: {kind: encrypted, epochs: 6}")


@contextmanager
def open_study(directory, *overrides, out="out", overwrite=False):
    """The checkpoint and the planned trials, as a run has them before its first trial."""
    study = load_study(directory / "study.yaml", overrides)
    catalog = create_catalog(study)
    with open_checkpoint(
        study, out and directory / out, overwrite, catalog.compute_fingerprint
    ) as checkpoint:
        planner = create_planner(study, schemas=checkpoint.schemas)
        planned = list(map(planner.plan_trial, study.trials))
        checkpoint.save_manifest(build_manifest(study, catalog, checkpoint))
        yield checkpoint, planned


@requires_namespaces
@pytest.mark.ray
@pytest.mark.slow
def test_one_fault_of_each_kind_loses_nothing():
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks/faults.py", "5"], capture_output=True, text=True
    )
    assert "5 of 5 faults lost nothing" in result.stdout, result.stdout + result.stderr


@dataclass(frozen=True)
class FailingAggregator(AggregatorWrapper):
    """It fails once `replies` is exhausted."""

    replies: list

    def with_epoch_count(self, epoch_count):
        return self

    def without_rounding(self):
        return self

    def aggregate_moments(self):
        return self.inner.aggregate_moments()

    def aggregate_batch(self, weights, batch_index):
        if not self.replies:
            raise OSError("the workers are gone")
        self.replies.pop()
        return self.inner.aggregate_batch(weights, batch_index)


def fit_with_replies(planned, reply_count, steps_directory, seed=0):
    splits = planned.dataset.splits
    aggregator = FailingAggregator(create_aggregator(splits), [None] * reply_count)
    options = TrialOptions(seed, aggregator=aggregator, recorder=StepRecorder(steps_directory))
    return run_trial(planned.trial.configuration.method, splits, options)


def test_encrypted_fit_resumes_from_its_last_step(directory):
    (planned,) = plan_groups(load_study(directory / "study.yaml"))[0].pending
    with pytest.raises(OSError, match="gone"):
        fit_with_replies(planned, 4, directory)
    resumed = fit_with_replies(planned, 2, directory)
    assert resumed.model_files == fit_with_replies(planned, 6, None).model_files
    seconds = pd.DataFrame(resumed.progress.curves)["seconds"]
    assert seconds.isna().tolist() == [True] * 4 + [False] * 2
    assert resumed.output.metrics["epoch_seconds"] == pytest.approx(seconds[4:].mean())
    with pytest.raises(UserError, match="differ from those stored"):
        fit_with_replies(planned, 6, directory, seed=1)


def test_private_fit_resumes_with_its_first_schema_and_repeats_no_release(directory):
    def attempt(reply_count):
        with open_study(directory, "method.epsilon=8") as (_, (planned,)):
            return fit_with_replies(planned, reply_count, directory)

    with pytest.raises(OSError, match="gone"):
        attempt(4)
    second, third = attempt(2), attempt(0)
    assert second.model_files["model.json"] == third.model_files["model.json"]
    assert second.model_files["weights.safetensors"] == third.model_files["weights.safetensors"]
    assert second.progress.ledger == third.progress.ledger
    assert second.progress.ledger.training[0].selection_delta > 0  # the schema is charged
    assert 7.9 < third.output.metrics["epsilon_spent"] <= 8


def test_default_directory_is_locked_and_resumed(directory):
    with (
        open_study(directory, out=None) as (first, _),
        open_study(directory, out=None) as (second, _),
    ):
        assert first.directory != second.directory
        with pytest.raises(UserError, match="another study is running"):
            open_study(directory, out=first.directory, overwrite=True).__enter__()
        shutil.rmtree(second.steps_root)
    with open_study(directory, out=None) as (resumed, _):
        assert (resumed.directory, resumed.study_id) == (first.directory, first.study_id)


def test_overwrite_deletes_only_what_fairveil_wrote(directory):
    own = ["models/mine.py", "models/trial-0007/notes.txt", "figures/mine.png", "records/mine.json"]
    written = [
        "models/trial-0007/model.json",
        "models/trial-0008/MLmodel",
        "figures/t-sne-2.png",
        "figures/columns.png",
        "report.html",
    ]
    with open_study(directory) as (first, _):
        for name in own + written:
            (directory / "out" / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / "out" / name).touch()
    with open_study(directory, "seed=1", overwrite=True) as (second, _):
        assert second.overwritten_study_id == first.study_id != second.study_id
    assert [name for name in own + written if (directory / "out" / name).exists()] == own
    assert not (directory / "out/models/trial-0008").exists()


def test_mlflow_accepts_a_laftr_trial_that_failed_once(directory):
    study = load_study(directory / "study.yaml", ["method={kind: laftr, epochs: 2}"])
    (planned,) = plan_groups(study)[0].pending
    output, progress, _ = run_trial(
        planned.trial.configuration.method, planned.dataset.splits, TrialOptions()
    )
    failed = TrialRecord(status="failed", seconds=0, error="died")
    finished = TrialRecord(status="finished", seconds=0, output=output, progress=progress)
    # However a later attempt formats a parameter, MLflow must not be asked to change it.
    output.settings["fairness_weight"] = 4
    dataset = DatasetRecord(
        name="",
        label_names=(),
        group_names=(),
        train_count=1,
        validation_count=1,
        test_count=1,
        has_public_holdout=False,
        is_public=False,
        has_subjects=False,
    )
    (directory / "models/trial-0000").mkdir(parents=True)
    (directory / "study-as-run.yaml").touch()
    with ThreadPoolExecutor(2) as pool:  # both find no store
        trackers = list(pool.map(MlflowTracker, ["loans", "loans"], [None, None]))
    trackers[1].open_study(study.file, directory, "abandoned", None)
    for record in (failed, finished, finished):
        trackers[0].open_study(study.file, directory, "one", "abandoned")
        trackers[0].record_trial(planned.trial, record, dataset, {})
    trackers[0].finish_study("FINISHED", StudySummary({}, "", []))
    client = mlflow.MlflowClient(f"sqlite:///{directory}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("loans").experiment_id])
    assert sorted(run.info.status for run in runs) == ["FINISHED", "FINISHED", "KILLED"]
    assert "died" not in [run.data.tags.get("mlflow.note.content") for run in runs]
    assert len(client.search_logged_models([runs[0].info.experiment_id])) <= 1


def test_record_round_trips_and_a_pickled_array_in_it_is_not_loaded(directory):
    with open_study(directory, "method={kind: logistic}") as (checkpoint, (planned,)):
        output, progress, files = run_trial(
            planned.trial.configuration.method, planned.dataset.splits, TrialOptions(explain=True)
        )
        output.metrics["undefined"] = np.nan
        checkpoint.save_result(
            0, TrialRecord(status="finished", seconds=1, output=output, progress=progress), files
        )
    store, path = RecordStore(directory / "out"), directory / "out/records/trial-0000.json"
    restored = store.read_trials(checkpoint.manifest)[0][0].output
    np.testing.assert_equal(restored.metrics, output.metrics)
    np.testing.assert_equal(restored.explanation.embeddings, output.explanation.embeddings)

    stored = json.loads(path.read_text())
    np.save(
        buffer := io.BytesIO(), np.array([CreatesDirectory(directory / "ran")]), allow_pickle=True
    )
    stored["output"]["explanation"]["averages"]["A"] = b64encode(buffer.getvalue()).decode()
    path.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"trial-0000\.json is corrupt"):
        store.read_trials(checkpoint.manifest)
    assert not (directory / "ran").exists()


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)
