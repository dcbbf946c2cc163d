"""The commands that browse, copy and migrate stored results, and that clear the feature cache."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from fairveil.core.errors import UserError
from fairveil.runner.cli.options import Overwrite, console, validate_output_path


def ui(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; 0 for any free port.")
    ] = 5000,
) -> None:
    """Serve the MLflow UI for the studies that were run from this directory.

    The address that it prints holds a random token, without which nothing is served.
    """
    store = os.environ.get("MLFLOW_TRACKING_URI", "")
    if store.startswith(("http://", "https://")):
        console.print(f"Studies go to the MLflow server at {store}. Open that in a browser.")
        return
    if not store and not Path("mlflow.db").exists():
        raise UserError(
            f"there is no mlflow.db in {Path.cwd()}. Run `fairveil ui` in the directory where the "
            "study ran."
        )
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(
            f"cannot listen on --port {port}: {os.strerror(error.errno or 0)}. Choose another "
            "--port, or --port 0 for any free one."
        ) from None
    with listener:
        from fairveil.runner.storage.ui_server import serve_ui

        serve_ui(listener, store, console.print)


def fetch(
    cluster_file: Annotated[Path, typer.Argument(metavar="cluster.yaml")],
    out: Annotated[Path, typer.Option(help="The directory for the results and the MLflow store.")],
    overwrite: Overwrite = False,
) -> None:
    """Copy everything that `ray submit` has produced from a cluster's head node."""
    validate_output_path(out, overwrite, cluster_file)

    from fairveil.runner.storage.fetching import fetch_results

    fetch_results(cluster_file, out)
    console.print(f"The results are in {out}. To see them in MLflow: cd {out} && fairveil ui")


def migrate(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The directory to search recursively for models.")
    ],
) -> None:
    """Update fairveil 0.1's models, in results and in MLflow stores, so that MLflow loads them."""
    from fairveil.runner.storage.migration import migrate_directory

    console.print(f"Updated {len(migrate_directory(directory)):,} model(s) under {directory}.")
    if not any(directory.glob("**/mlruns")) and not any(directory.glob("**/mlartifacts")):
        console.print(
            "MLflow's copies are elsewhere. Migrate the directory that holds mlruns/ too."
        )


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove all entries that no running study needs.")
    ] = False,
) -> None:
    """Show the size of the cache of image features, or clear it.

    FAIRVEIL_CACHE_GB sets its size limit.
    """
    from fairveil.models.vision import cache_directory

    root, limit_bytes = cache_directory.get_cache_root(), cache_directory.get_limit_bytes()
    if clear:
        cache_directory.clear_cache(root)
    entries = cache_directory.list_entries(root)
    console.print(
        f"{root} holds the features of {len(entries):,} image(s): "
        f"{decimal(sum(entry.size_bytes for entry in entries))}. The limit is "
        f"{limit_bytes / 1e9:g} GB, which {cache_directory.LIMIT_VARIABLE} sets."
    )
    if clear and entries:
        console.print("A running study needs these entries, so they were kept.")


COMMANDS: list[Callable[..., None]] = [ui, fetch, migrate, cache]
