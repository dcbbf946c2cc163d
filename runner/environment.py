"""The environment variables that keep Ray and MLflow from contacting anyone."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

# The head node's directories, relative to its home directory, as cluster.yaml creates them.
HEAD_WORKING_DIRECTORY, HEAD_SOURCE_DIRECTORY = "fairveil", "fairveil-source"
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def get_cluster_address() -> str | None:
    """Return `RAY_ADDRESS`, or None if it is unset or asks for a local Ray."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def disable_telemetry() -> AbstractContextManager[None]:
    """Return a context manager that sets the `NO_TELEMETRY` variables.

    Enter it before Ray or MLflow is imported, because both read the environment on import.
    """
    return override_environment(NO_TELEMETRY)


def configure_process() -> None:
    """Disable telemetry, limit threads and slow garbage collection, for the rest of the process.

    Call this only in a process that fairveil owns, and before it imports any library.
    """
    os.environ.update(NO_TELEMETRY)
    # The processes already occupy every core, so more OpenMP threads would only busy-wait.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Garbage collections at the default rate slow down the import of PyTorch and Ray.
    gc.set_threshold(50_000, 10, 100)
