"""Copy a cluster's results to this machine, and update the MLflow store's artifact paths."""

import subprocess
from pathlib import Path

import click
from ray.autoscaler import sdk
from ruamel.yaml import YAML, YAMLError

from fairveil.core.errors import UserError
from fairveil.runner.environment import HEAD_WORKING_DIRECTORY
from fairveil.runner.storage.database import get_database_uri, prepare_database
from fairveil.runner.storage.directory import UNFINISHED_DIRECTORY
from fairveil.runner.storage.relocation import relocate_artifacts

EXCLUDED_PATTERNS = [
    "/inputs",
    "/configs",
    "*.private",
    "*.lock",
    ".*.partial",
    UNFINISHED_DIRECTORY,
]


def fetch_results(cluster_file: Path, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        config = YAML(typ="safe").load(cluster_file) | {"rsync_exclude": EXCLUDED_PATTERNS}
        sdk.rsync(
            config,
            source=f"~/{HEAD_WORKING_DIRECTORY}/",
            target=f"{directory.resolve()}/",
            down=True,
        )
    except (
        YAMLError,
        click.ClickException,
        subprocess.SubprocessError,
        RuntimeError,
    ) as error:
        raise UserError(f"{cluster_file}: the copy failed ({error}). Is that cluster up?") from None
    if (directory / "mlflow.db").exists():
        with prepare_database(get_database_uri(directory)):
            relocate_artifacts(directory.resolve())
