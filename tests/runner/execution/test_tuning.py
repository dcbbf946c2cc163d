"""Tune keeps every core busy."""

from collections import Counter

import pytest

from tests.support.commands import run_fairveil, write_loans

PLUGIN = """
import os, sys, time
from sklearn.dummy import DummyClassifier

class ProcessRecorder(DummyClassifier):
    def fit(self, X, y):
        time.sleep(0.3)
        with open(os.environ["PROCESS_LOG"], "a") as file:
            print(os.getpid(), file=file)
        return super().fit(X, y)
"""
# Every actor but the first starts with a delay that is as long as many trials.
SLOW_START = """
import os, sys, time
if any(name.endswith("default_worker.py") for name in sys.orig_argv):
    import ray.tune.trainable.trainable as module
    initialize = module.Trainable.__init__
    def start_slowly(*arguments, **keywords):
        try:
            open(os.environ["PROCESS_LOG"] + ".first", "x").close()
        except FileExistsError:
            time.sleep(6)
        initialize(*arguments, **keywords)
    module.Trainable.__init__ = start_slowly
"""


@pytest.mark.ray
@pytest.mark.slow
def test_every_core_runs_trials_when_an_actor_starts_slowly(tmp_path, monkeypatch):
    write_loans(tmp_path, "method: {kind: 'recorder:ProcessRecorder'}\nrepeats: 50")
    (tmp_path / "recorder.py").write_text(PLUGIN)
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks/sitecustomize.py").write_text(SLOW_START)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hooks"), prepend=":")
    monkeypatch.setenv("PROCESS_LOG", str(tmp_path / "processes"))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')
    result = run_fairveil(tmp_path, "run", "study.yaml", "--out", "out")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "processes.first").exists()
    trial_counts = Counter((tmp_path / "processes").read_text().split())
    assert len(trial_counts) == 2
    assert min(trial_counts.values()) >= 5
