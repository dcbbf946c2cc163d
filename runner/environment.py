"""The environment variables that keep Ray and MLflow from contacting anyone."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

# Where cluster.yaml puts the working directory and the source, under the home directory.
HEAD_WORKING_DIRECTORY, HEAD_SOURCE_DIRECTORY = "fairveil", "fairveil-source"
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def get_cluster_address() -> str | None:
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
    """Enter this before Ray or MLflow is imported, as both read the environment then."""
    return override_environment(NO_TELEMETRY)


def configure_process() -> None:
    """For a process that is fairveil's own, before it imports any library."""
    os.environ.update(NO_TELEMETRY)
    # Processes share the cores, so threads within each would only spin while they wait for one.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Collections at their default rate slow down the import of PyTorch and Ray.
    gc.set_threshold(50_000, 10, 100)
