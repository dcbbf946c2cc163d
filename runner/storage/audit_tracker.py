"""Record an audit in MLflow, as one run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pandas as pd
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NOTE

from fairveil.core.errors import UserError
from fairveil.runner.storage.experiment import format_metric_name, open_experiment
from fairveil.runner.storage.tracker import MAX_VALUE_LENGTH, configure_mlflow, escape_markdown


@dataclass(frozen=True)
class AuditRun:
    name: str
    settings: Mapping[str, object]
    metrics: Mapping[str, float]  # of all rows
    periods: pd.DataFrame  # a row for each period, whose index is the step of its metrics
    verdicts: Mapping[str, str]  # by bounded metric
    findings: Sequence[str]
    files: Sequence[Path]


def record_audit(experiment_name: str, run: AuditRun) -> None:
    """Log `run` to the experiment `experiment_name`. A violated bound is a tag, not a failure."""
    tags = {
        f"verdict/{format_metric_name(metric)}": verdict for metric, verdict in run.verdicts.items()
    }
    tags[MLFLOW_RUN_NOTE] = "\n\n".join(map(escape_markdown, run.findings))
    tags["version.fairveil"] = version("fairveil")
    if run.verdicts:
        tags["violated"] = str("violated" in run.verdicts.values()).lower()
    values = [(name, value, 0) for name, value in run.metrics.items()]
    if not run.periods.empty:
        tags["periods"] = ", ".join(run.periods["period"])
        for name, column in run.periods.drop(columns="period").items():
            values += [(f"period/{name}", value, step) for step, value in enumerate(column)]
    tags = {key: text[:MAX_VALUE_LENGTH] for key, text in tags.items()}
    parameters = [Param(key, str(value)[:MAX_VALUE_LENGTH]) for key, value in run.settings.items()]
    try:
        with configure_mlflow():
            client, experiment_id = open_experiment(experiment_name)
            info = client.create_run(experiment_id, tags=tags, run_name=run.name[:250]).info
            metrics = [
                Metric(format_metric_name(name), float(value), info.start_time, step)
                for name, value, step in values
                if math.isfinite(value)
            ]
            status = "FAILED"
            try:
                for path in run.files:
                    client.log_artifact(info.run_id, str(path))
                client.log_batch(info.run_id, metrics, parameters)
                status = "FINISHED"
            finally:
                client.set_terminated(info.run_id, status)
    except MlflowException as error:
        raise UserError(
            f"MLflow cannot record the audit in {experiment_name!r}: {error.message} "
            "Check MLFLOW_TRACKING_URI and --mlflow."
        ) from None
