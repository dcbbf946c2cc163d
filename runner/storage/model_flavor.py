"""Write a model's files, and the `MLmodel` file that lets MLflow load them without pickle."""

import json
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from fairveil.core.system.atomic import write_atomic
from fairveil.models.preprocessing.schema import CategoricalColumn
from fairveil.runner.storage.migration import LOADER_MODULE
from fairveil.tasks.artifacts.saved_model import METADATA_FILE, ModelMetadata

EXAMPLE_FILE = "input_example.json"


def save_model(files: dict[str, bytes], directory: Path) -> None:
    """Write `files` to `directory`, with an `MLmodel` file and an input example if one exists."""
    metadata = ModelMetadata.model_validate_json(files[METADATA_FILE])
    inputs = Schema([ColSpec(AnyType(), column) for column in metadata.required_columns])
    model = Model(signature=ModelSignature(inputs, _create_output_schema(metadata)))
    mlflow.pyfunc.add_to_model(model, loader_module=LOADER_MODULE)
    if example := _create_input_example(metadata):
        files = files | {EXAMPLE_FILE: example}
        model.saved_input_example_info = {
            "artifact_path": EXAMPLE_FILE,
            "type": "dataframe",
            "pandas_orient": "split",
        }
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in (files | {"MLmodel": model.to_yaml().encode()}).items():
        write_atomic(directory / name, content)


def _create_output_schema(metadata: ModelMetadata) -> Schema:
    """Return the columns of `SavedModel.format_predictions`."""
    if not metadata.labels:
        return Schema([ColSpec("double", "prediction")])
    class_names = metadata.labels if metadata.inputs.target.score_shape else ()
    score_names = ["score", *(f"score_{name}" for name in class_names)]
    scores = (ColSpec("double", name) for name in score_names)
    return Schema([ColSpec("string", "prediction"), *scores])


def _create_input_example(metadata: ModelMetadata) -> bytes | None:
    """Return one row as JSON, or None if the model reads images or the group.

    The values come from the model's schema, so the row is no person's and reveals nothing new.
    """
    columns, names = metadata.inputs.columns, metadata.required_columns
    if metadata.image_column or metadata.sensitive or not columns:
        return None
    row = [
        next(iter(column.categories), None)
        if isinstance(column, CategoricalColumn)
        else column.fill
        for column in columns
    ]
    return json.dumps({"columns": names, "data": [row]}, ensure_ascii=False).encode()
