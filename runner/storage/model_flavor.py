"""Write a model's files, and the `MLmodel` file that lets MLflow load them without pickle."""

from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from fairveil.core.system.atomic import write_atomic
from fairveil.runner.storage.migration import LOADER_MODULE
from fairveil.tasks.artifacts.saved_model import METADATA_FILE, ModelMetadata


def save_model(files: dict[str, bytes], directory: Path) -> None:
    columns = ModelMetadata.model_validate_json(files[METADATA_FILE]).required_columns
    signature = ModelSignature(
        Schema([ColSpec(AnyType(), column) for column in columns]),
        Schema([ColSpec("string", "prediction"), ColSpec("double", "score")]),
    )
    model = Model(signature=signature)
    mlflow.pyfunc.add_to_model(model, loader_module=LOADER_MODULE)
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in (files | {"MLmodel": model.to_yaml().encode()}).items():
        write_atomic(directory / name, content)
