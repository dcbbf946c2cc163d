"""What a study stores so that its total ε covers every attempt, and who can read that state."""

import json
import math
import shutil
from stat import S_IMODE
from types import SimpleNamespace

import pytest

import fairveil
from fairveil.core.errors import UserError
from fairveil.models.privacy.cluster_noise import compute_logged_epsilon
from fairveil.runner.analysis.privacy import compute_total_privacy
from fairveil.runner.execution.attempts import TrialCallbacks, attempt_trial
from fairveil.runner.execution.tuning import TuneResultCallback
from fairveil.runner.storage.directory import MANIFEST_FILE, NOISE_LOG_FILE
from fairveil.runner.storage.records import TrialRecord
from fairveil.tasks.existing_model import evaluate_existing_model
from fairveil.tasks.trial import TrialOptions
from tests.runner.storage.test_resume import open_study
from tests.support.commands import write_loans

STOPPED = TrialRecord(status="stopped", seconds=0)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_loans(tmp_path, "method: {kind: encrypted, encryption: none, epsilon: 8}")


def compute_total(checkpoint):
    return compute_total_privacy(checkpoint.manifest, checkpoint.records, checkpoint.attempt_counts)


def test_each_start_is_charged_except_after_waiting_for_scores(directory):
    for _ in range(2):
        with open_study(directory) as (checkpoint, _):
            checkpoint.record_attempt(0)
    with open_study(directory) as (checkpoint, _):
        checkpoint.save_result(0, TrialRecord(status="waiting", seconds=0), {})
        checkpoint.record_attempt(0)
        assert compute_total(checkpoint).epsilon == 16


def test_trial_that_is_interrupted_in_process_is_charged(directory, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("fairveil.runner.execution.attempts.run_trial", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fairveil.run(None, directory / "study.yaml", out="out")
    with open_study(directory) as (checkpoint, _):
        assert compute_total(checkpoint).epsilon == 8


def test_each_start_of_a_tune_trial_is_reported():
    started, trial = [], SimpleNamespace(trial_id="first", config={"trial_index": 0})
    callback = TuneResultCallback({0: "trial"}, TrialCallbacks(started.append, None, None))
    for _ in range(2):
        callback.on_trial_start(0, [trial], trial)
    assert started == ["trial"] * 2


def test_second_attempt_replays_the_training_releases(directory):
    """The total charges those releases once, also for a fit that has no key holder."""
    with open_study(directory, "method.encryption=ckks") as (_, (planned,)):
        method, splits = planned.trial.configuration.method, planned.dataset.splits
        first, second = (
            attempt_trial(method, splits, TrialOptions(), None, directory / "steps").model_files
            for _ in range(2)
        )
    for name in ("model.json", "weights.safetensors"):
        assert first[name] == second[name]


def test_existing_model_is_charged_for_its_held_out_releases(directory):
    with open_study(directory, "data.baseline_score=debt_ratio") as (_, trials):
        (planned,) = (p for p in trials if p.trial.configuration.method.tags.role == "existing")
    method, splits = planned.trial.configuration.method, planned.dataset.splits
    ledger = evaluate_existing_model(method, splits, TrialOptions()).progress.ledger
    assert (ledger.epsilon, bool(ledger.test)) == (pytest.approx(8, rel=0.01), True)


def test_unprotected_trials_are_counted_beside_the_total(directory):
    with open_study(directory, "grid={method.epsilon: [1, null]}") as (checkpoint, trials):
        for planned in trials:
            checkpoint.record_attempt(planned.trial.index)
        assert compute_total(checkpoint).unprotected_count == len(trials) - 1 > 0


def test_fingerprint_cannot_be_verified_without_the_key(directory, monkeypatch):
    with open_study(directory):
        monkeypatch.setenv("XDG_STATE_HOME", str(directory / "other-user"))
    with pytest.raises(UserError, match="only the user and machine"), open_study(directory):
        pass


def test_unfinished_directory_is_private_and_removed_at_the_end(directory):
    with open_study(directory) as (checkpoint, _):
        assert S_IMODE(checkpoint.steps_root.stat().st_mode) == 0o700
        checkpoint.save_result(0, STOPPED, {})
        checkpoint.finish_study()
    assert not checkpoint.steps_root.exists()


def test_interrupted_study_without_its_unfinished_directory_is_refused(directory):
    with open_study(directory) as (checkpoint, _):
        checkpoint.record_attempt(0)
    shutil.rmtree(checkpoint.steps_root)
    with pytest.raises(UserError, match="releases would be made twice"), open_study(directory):
        pass


def test_overwriting_format_2_logs_its_exact_decryptions(directory):
    with open_study(directory) as (checkpoint, _):
        manifest = json.loads((path := checkpoint.directory / MANIFEST_FILE).read_text())
    manifest["configurations"][0]["data"] |= {"key_holder_epsilon": "none", "secret_key": "key"}
    path.write_text(json.dumps(manifest | {"format": 2}))
    with open_study(directory, overwrite=True):
        log_path = checkpoint.directory / NOISE_LOG_FILE
    assert compute_logged_epsilon(log_path, has_one_split=True) == (math.inf, 0)
