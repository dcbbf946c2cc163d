"""Open an experiment in the MLflow store that studies, audits and `fairveil ui` share."""

import os
import re
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fairveil.models.target import MulticlassTarget
from fairveil.runner.storage.database import get_database_uri, prepare_database
from fairveil.runner.storage.directory import slugify
from fairveil.runner.storage.relocation import relocate_artifacts
from fairveil.tasks.output import Evaluation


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


def list_group_metrics(evaluation: Evaluation) -> dict[str, float]:
    """Return the groups' figures without their intervals, by names that MLflow accepts.

    Such a name is `group/0_Female/rate/2_high`. The indices keep apart the groups, and the classes,
    whose names differ only in characters that MLflow rejects.
    """
    target, metrics = evaluation.target, {}
    class_names = target.class_names if isinstance(target, MulticlassTarget) else ()
    suffixes = {f"{name}]": f"/{index}_{slugify(name)}" for index, name in enumerate(class_names)}
    for index, (group, rates) in enumerate(evaluation.group_rates.items()):
        for name, value in rates.items():
            metric, _, class_key = name.partition("[")
            if not metric.endswith(("_low", "_high")):
                key = f"group/{index}_{slugify(group)}/{metric}{suffixes.get(class_key, '')}"
                metrics[key] = value
    return metrics
