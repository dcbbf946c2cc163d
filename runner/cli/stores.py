"""The commands that browse, copy and migrate stored results."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from fairveil.models.errors import UserError
from fairveil.runner.cli.options import Overwrite, console, validate_output_path


def ui(port: Annotated[int, typer.Option(help="The port, on this machine only.")] = 5000) -> None:
    """Serve the MLflow UI for the studies that were run from this directory."""
    store = os.environ.get("MLFLOW_TRACKING_URI", "")
    if store.startswith(("http://", "https://")):
        console.print(f"Studies go to the MLflow server at {store}. Open that in a browser.")
        return
    if not store and not Path("mlflow.db").exists():
        raise UserError(
            "there is no mlflow.db here. Run this in the directory where the study ran."
        )
    page = ""
    if not store:
        from fairveil.runner.storage.relocation import find_latest_experiment, relocate_artifacts

        relocate_artifacts(Path.cwd())
        page = f"/{find_latest_experiment(Path.cwd())}/runs"
    address = f"http://127.0.0.1:{port}/#/experiments{page}?workflowType=machine_learning"
    console.print(f"Starting MLflow at {address}\nCtrl-C stops it.")
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # saves gigabytes
    options = ["--backend-store-uri", store or "sqlite:///mlflow.db", "--port", str(port)]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "mlflow", "ui", "--workers=1", *options])


def fetch(
    cluster_file: Annotated[Path, typer.Argument(metavar="cluster.yaml")],
    out: Annotated[Path, typer.Option(help="The directory for the results and the MLflow store.")],
    overwrite: Overwrite = False,
) -> None:
    """Copy all that `ray submit` has produced on a cluster's head."""
    validate_output_path(out, overwrite, cluster_file)

    from fairveil.runner.storage.fetching import fetch_results

    fetch_results(cluster_file, out)
    console.print(f"The results are in {out}. To see them in MLflow: cd {out} && fairveil ui")


def migrate(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="It is searched recursively.")],
) -> None:
    """Update fairveil 0.1's models, in results and in MLflow stores, so that MLflow loads them."""
    from fairveil.runner.storage.migration import migrate_directory

    console.print(f"Updated {len(migrate_directory(directory)):,} model(s) under {directory}.")
    if not any(directory.glob("**/mlruns")) and not any(directory.glob("**/mlartifacts")):
        console.print(
            "MLflow's copies are elsewhere. Migrate the directory that holds mlruns/ too."
        )


COMMANDS: list[Callable[..., None]] = [ui, fetch, migrate]
