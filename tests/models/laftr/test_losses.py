"""LAFTR's loss curves."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from fairveil.tasks.artifacts.saved_model import load_model
from tests.support.trials import load_splits, run_method


@pytest.fixture(scope="module")
def splits():
    return load_splits("synthetic", train_rows=500)


def list_loss_names(result):
    return {name for epoch in result.progress.curves for name in epoch if name.endswith("_loss")}


def test_last_epochs_loss_is_the_saved_models_cross_entropy(splits, tmp_path):
    result = run_method(splits, "laftr", epochs=20, fairness_weight=0, reconstruction_weight=1)
    for name, content in result.model_files.items():
        (tmp_path / name).write_bytes(content)
    scores = load_model(tmp_path).predictor.predict(splits.train.features).scores
    first, *_, last = result.progress.curves
    assert last["train_loss"] == pytest.approx(log_loss(splits.train.labels, scores), rel=1e-4)
    assert last["train_reconstruction_loss"] < first["train_reconstruction_loss"]
    assert "train_adversary_loss" not in last


@pytest.mark.parametrize("fairness", ["parity", "opportunity", "odds"])
def test_adversarys_loss_ends_near_that_of_guessing(splits, fairness):
    last = run_method(splits, "laftr", epochs=30, fairness=fairness).progress.curves[-1]
    assert last["train_adversary_loss"] == pytest.approx(np.log(2), abs=0.15)


@pytest.mark.parametrize(
    ("public_rows", "expected"),
    [("none", set()), ("holdout", {"validation_loss", "validation_adversary_loss"})],
)
def test_private_fit_has_no_losses_of_protected_rows(splits, public_rows, expected):
    metadata = replace(splits.metadata, public_rows=public_rows)
    result = run_method(replace(splits, metadata=metadata), "laftr", epochs=2, epsilon=1)
    assert list_loss_names(result) == expected
