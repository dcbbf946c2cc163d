"""The MLflow loader of saved models. Every `MLmodel` file names this module, so it cannot move."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow.pyfunc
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


def _skip_value_validation(enforce_schema: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap MLflow's `_enforce_schema`, so that it only selects the columns of this module's models.

    Their inputs have the type `any`, since fairveil parses numbers, text and dates itself. MLflow
    accepts each such value in a Python loop, which takes 20 times as long as the prediction, and
    it has no option to skip that. Other models, and frames that lack a column, are passed on.
    """

    def select_or_enforce(data: Any, schema: Any, flavor: str | None = None) -> Any:
        is_own_frame = flavor == __name__ and isinstance(data, pd.DataFrame)
        if is_own_frame and set(schema.input_names()) <= set(data.columns):
            return data[schema.input_names()]
        return enforce_schema(data, schema, flavor)

    return select_or_enforce


# If a later MLflow lacks this function, a model is slower but still correct.
if _original := getattr(mlflow.pyfunc, "_enforce_schema", None):
    mlflow.pyfunc._enforce_schema = _skip_value_validation(_original)  # type: ignore[attr-defined]


def _load_pyfunc(path: str) -> _PyfuncModel:
    """Load the model at `path` for `mlflow.pyfunc`, which looks this function up by name."""
    return _PyfuncModel(load_model(Path(path), os.environ.get("FAIRVEIL_TRUST", "").split()))
