"""The loader that every model's `MLmodel` file names, so this module's path must not change."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fairveil.tasks.artifacts.saved_model import SavedModel, load_model
from fairveil.tasks.inference import predict_table


@dataclass(frozen=True)
class _PyfuncModel:
    model: SavedModel

    def predict(self, rows: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        table = self.model.normalize_frame(rows, "the input")
        return predict_table(self.model, table, "the input").set_axis(rows.index)


def _load_pyfunc(path: str) -> _PyfuncModel:
    return _PyfuncModel(load_model(Path(path), os.environ.get("FAIRVEIL_TRUST", "").split()))
