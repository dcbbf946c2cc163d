"""Calibration, and the ratio bound at a selection rate, on Adult's test rows.

    python benchmarks/operating_point.py [REPEATS]

Each repeat has its own split. The encrypted head runs in plaintext mode, and every score is exact.
"""

import process_setup  # noqa: F401

# isort: split
import sys

import pandas as pd
from trials import predict_test_rows, split_table

from fairveil.models.fairness.metrics.binary import compute_confusion_matrices
from fairveil.tasks.config import DataConfig
from fairveil.tasks.evaluation.measurement import Measurement
from fairveil.tasks.evaluation.scoring import evaluate_measurement

HEAD = {"kind": "encrypted", "encryption": "none", "fairness_weight": 0}
LAFTR = {"kind": "laftr", "fairness_weight": 0}
METHODS = [{"kind": "boosting"}, HEAD, LAFTR, HEAD | {"epsilon": 1}, LAFTR | {"epsilon": 1}]
BOUND = {"selection_rate": 0.1, "min_ratio": 0.8}


def measure_metrics(settings: dict, seed: int) -> dict[str, float]:
    splits = split_table(None, DataConfig(dataset="adult"), settings, seed)
    predictions, test = predict_test_rows(settings, splits, seed), splits.test
    counts = compute_confusion_matrices(predictions.decisions, test)
    measurement = Measurement(counts, predictions, test)
    return evaluate_measurement(measurement, splits.metadata.attributes).metrics


def print_means(methods: list[dict], names: list[str], repeat_count: int) -> None:
    for settings in methods:
        metrics = pd.DataFrame(measure_metrics(settings, seed) for seed in range(repeat_count))
        figures = (
            f"{name} {values.mean():.3f} ({values.min():.3f} to {values.max():.3f})"
            for name, values in metrics[names].items()
        )
        print(f"  {settings['kind']}, ε = {settings.get('epsilon')}:", *figures, flush=True)


if __name__ == "__main__":
    repeat_count = int(sys.argv[1]) if sys.argv[1:] else 5
    print("target: calibration_error ≤ 0.02")
    print_means([{"kind": "logistic"}, *METHODS], ["calibration_error"], repeat_count)
    print("targets: selection_rate_ratio ≥ 0.77, and positive_rate within 0.01 of 0.1")
    bounded = [settings | BOUND for settings in METHODS]
    print_means(bounded, ["selection_rate_ratio", "positive_rate"], repeat_count)
