"""The MLflow loader of saved models. Every `MLmodel` file names this module, so it cannot move."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from fairveil.core.errors import UserError
from fairveil.tasks.artifacts.saved_model import SavedModel, load_model
from fairveil.tasks.inference import predict_frame


class InvalidInputError(MlflowException, UserError):
    """Unreadable rows. MLflow's server shows the message of an `MlflowException` only."""


@dataclass(frozen=True)
class _PyfuncModel:
    model: SavedModel

    def predict(self, rows: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            return predict_frame(self.model, rows, "the input")
        except UserError as error:
            raise InvalidInputError(str(error), INVALID_PARAMETER_VALUE) from None


def _load_pyfunc(path: str) -> _PyfuncModel:
    """Load the model at `path` for `mlflow.pyfunc`, which looks this function up by name."""
    return _PyfuncModel(load_model(Path(path), os.environ.get("FAIRVEIL_TRUST", "").split()))
