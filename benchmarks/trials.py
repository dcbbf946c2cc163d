"""Single trials in this process, for the benchmarks that measure accuracy."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from fairveil.models.config import DEFAULT_VALIDATION_SHARE
from fairveil.models.data import Predictions
from fairveil.tasks.artifacts.saved_model import SavedModel, load_model
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.methods import create_method
from fairveil.tasks.plugins import PluginLoader
from fairveil.tasks.splits.encoded import (
    DatasetSplits,
    encode_splits,
    fit_training_schema,
)
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import extract_labels_and_groups
from fairveil.tasks.trial import TrialOptions, run_trial


def split_table(
    frame: pd.DataFrame | None, data: DataConfig, settings: dict, seed: int
) -> DatasetSplits:
    """As a study of one trial with these settings and this seed would."""
    if settings.get("max_gap") or settings.get("min_ratio"):
        data = data.model_copy(update={"validation_share": DEFAULT_VALIDATION_SHARE})
    table = extract_labels_and_groups(load_source(data, frames={"path": frame}), data)
    if settings["kind"] == "postprocess":
        table = table.add_score_input()
    policy = table.metadata.create_policy(create_method(settings, PluginLoader()).privacy)
    partition = partition_rows(table, data, seed, policy)
    return encode_splits(table, partition, fit_training_schema(table, partition, policy), policy)


def fit_saved_model(settings: dict, splits: DatasetSplits, seed: int) -> SavedModel:
    """Run a trial, and load the model that it saves."""
    files = run_trial(
        create_method(settings, PluginLoader()), splits, TrialOptions(seed)
    ).model_files
    with TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        return load_model(Path(directory))


def predict_test_rows(settings: dict, splits: DatasetSplits, seed: int) -> Predictions:
    """By the model that the trial saves."""
    return fit_saved_model(settings, splits, seed).predictor.predict(splits.test.features)
