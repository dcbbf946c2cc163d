"""Keep a local MLflow store's artifacts reachable after its directory is moved or copied."""

import sqlite3
from contextlib import closing
from pathlib import Path

_LOCATION_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def relocate_artifacts(directory: Path) -> None:
    """Rewrite the artifact paths in the `mlflow.db` of `directory` to point into `directory`.

    MLflow stores absolute paths, and has no call that changes them. A path is rewritten only if
    `directory` has that experiment's artifacts.
    """

    def relocate_uri(location: str | None) -> str | None:
        prefix, separator, suffix = (location or "").rpartition("/mlruns/")
        is_local = (
            prefix.startswith(("/", "file:"))
            and (directory / "mlruns" / suffix.partition("/")[0]).exists()
        )
        return str(directory / "mlruns" / suffix) if separator and is_local else location

    with closing(sqlite3.connect(directory / "mlflow.db", timeout=60)) as store, store:
        store.create_function("relocate_uri", 1, relocate_uri)
        for table, column in _LOCATION_COLUMNS.items():
            store.execute(
                f"UPDATE {table} SET {column} = relocate_uri({column}) WHERE {column} != "
                f"relocate_uri({column})"
            )


def find_latest_experiment(directory: Path) -> int:
    """Return the ID of the experiment that has the newest run, or 0 if there is no run."""
    with closing(sqlite3.connect(directory / "mlflow.db", timeout=60)) as store:
        query = "SELECT experiment_id FROM runs WHERE deleted_time IS NULL ORDER BY start_time DESC"
        return (store.execute(query).fetchone() or [0])[0]
