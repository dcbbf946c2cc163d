"""Open an experiment in the MLflow store that studies, audits and `fairveil ui` share."""

import os
import re
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fairveil.runner.storage.database import get_database_uri, prepare_database
from fairveil.runner.storage.directory import slugify
from fairveil.runner.storage.relocation import relocate_artifacts


def open_experiment(name: str) -> tuple[MlflowClient, str]:
    """Return a client of the store and the ID of the experiment `name`, created if necessary.

    Raises:
        MlflowException: If the store is unreachable, or the experiment is invalid or deleted.
    """
    uri = os.environ.get("MLFLOW_TRACKING_URI") or get_database_uri(Path.cwd())
    with prepare_database(uri):
        client = MlflowClient(uri)
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            relocate_artifacts(Path.cwd())
        if not client.get_experiment_by_name(name):
            # The tag makes the UI open on the table of runs.
            tags = {"mlflow.experimentKind": "custom_model_development"}
            try:
                client.create_experiment(name, tags=tags)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process created it
                    raise
        experiment = client.get_experiment_by_name(name)
    if not experiment or experiment.lifecycle_stage != "active":
        raise MlflowException(f"The experiment {name!r} has been deleted.")
    return client, experiment.experiment_id


def format_metric_name(name: str) -> str:
    """Write `dp_gap[sex]` as `dp_gap/sex`, since MLflow allows no brackets."""
    return re.sub(r"\[(.*)\]", lambda match: f"/{slugify(match[1])}", name)
