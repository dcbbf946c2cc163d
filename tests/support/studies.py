"""Run a study's trials in this process, without Ray and MLflow."""

from fairveil.core.system.atomic import write_atomic
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.api import _load_study
from fairveil.runner.execution.attempts import attempt_trial
from fairveil.runner.execution.manifest import build_manifest
from fairveil.runner.storage.checkpoint import open_checkpoint
from fairveil.runner.storage.directory import get_model_path
from fairveil.tasks.trial import TrialOptions
from tests.support.planning import create_catalog, create_planner


def run_trials(table, raw, directory):
    """Return the results of the study `raw` on `table`, with its models in `directory`."""
    study = _load_study(table, {"explain": False} | raw, None)
    planner, catalog, records = create_planner(study), create_catalog(study), {}
    with open_checkpoint(study, directory, True, catalog.compute_fingerprint) as checkpoint:
        manifest = build_manifest(study, catalog, checkpoint)
    for trial in study.trials:
        splits, method = planner.plan_trial(trial).dataset.splits, trial.configuration.method
        attempt = attempt_trial(method, splits, TrialOptions(trial.seed), None, None)
        records[trial.index] = attempt.record
        (model := directory / get_model_path(trial.index)).mkdir(parents=True, exist_ok=True)
        for name, content in attempt.model_files.items():
            write_atomic(model / name, content)
    return StudyResults(manifest, records, dict.fromkeys(records, 1), directory)
