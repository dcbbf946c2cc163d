"""The child processes of `commands.py`, which write its inputs and time the Python calls."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

WARMUP_ROW_COUNT = 200


def write_table(path: str, row_count: int, column_count: int) -> None:
    """The applicants' eight columns, and then amounts and categories in equal parts."""
    from fairveil.tasks.datasets.synthetic import generate_applicants

    rng, towns = np.random.default_rng(7), np.array([f"town {n}" for n in range(8)])
    table = generate_applicants(row_count, seed=7)
    extra = {
        f"column {n}": rng.choice(towns, row_count)
        if n % 2
        else rng.lognormal(6, 1, row_count).round(2)
        for n in range(table.shape[1], column_count)
    }
    pd.concat([table, pd.DataFrame(extra)], axis=1).to_csv(path, index=False)


def write_decisions(path: str, row_count: int) -> None:
    """Write a fair model's scores over 24 months. The outcomes of the last 90 days are pending."""
    rng = np.random.default_rng(7)
    days, scores = np.sort(rng.integers(0, 730, row_count)), rng.random(row_count).round(6)
    table = {
        "date": np.datetime64("2025-01-01") + days,
        "sex": rng.choice(["F", "M"], row_count),
        "race": rng.choice(["Asian", "Black", "White"], row_count, p=[0.1, 0.2, 0.7]),
        "score": scores,
        "repaid": np.where(days < 640, np.where(rng.random(row_count) < scores, "yes", "no"), ""),
    }
    pd.DataFrame(table).to_csv(path, index=False)


def time_call(call: Callable[[pd.DataFrame], object], path: str) -> None:
    table = pd.read_csv(path)
    call(table[:WARMUP_ROW_COUNT])
    wall, cpu = time.perf_counter(), time.process_time()
    call(table)
    print("seconds:", json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))


def time_estimator(class_name: str, path: str) -> None:
    import fairveil

    def fit_and_predict(table: pd.DataFrame) -> None:
        X, estimator = table.drop(columns=["approved", "group"]), getattr(fairveil, class_name)()
        estimator.fit(X, table["approved"], sensitive_features=table["group"]).predict(X)

    time_call(fit_and_predict, path)


def time_mlflow_model(path: str, model_directory: str) -> None:
    import mlflow.pyfunc  # `commands.py` has disabled its telemetry in the environment

    model = mlflow.pyfunc.load_model(model_directory)
    time_call(lambda table: model.predict(table.drop(columns=["approved", "group"])), path)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["table", path, row_count, column_count]:
            write_table(path, int(row_count), int(column_count))
        case ["decisions", path, row_count]:
            write_decisions(path, int(row_count))
        case ["oversized", directory]:
            from tests.support.oversized import write_oversized_inputs

            write_oversized_inputs(Path(directory))
        case ["mlflow", path, model_directory]:
            time_mlflow_model(path, model_directory)
        case [class_name, path]:
            time_estimator(class_name, path)
