"""The MLflow loader of saved models. Every `MLmodel` file names this module, so it cannot move."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fairveil.tasks.artifacts.saved_model import SavedModel, load_model
from fairveil.tasks.inference import predict_frame


@dataclass(frozen=True)
class _PyfuncModel:
    model: SavedModel

    def predict(self, rows: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return predict_frame(self.model, rows, "the input")


def _load_pyfunc(path: str) -> _PyfuncModel:
    """Load the model at `path` for `mlflow.pyfunc`, which looks this function up by name."""
    return _PyfuncModel(load_model(Path(path), os.environ.get("FAIRVEIL_TRUST", "").split()))
