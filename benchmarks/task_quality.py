"""Several classes and amounts: the defaults' scores on test rows, their bounds, and their time.

    pip install -e '.[benchmarks]'
    python benchmarks/task_quality.py adult|fresh [REPEATS] [PYTHON_WITH_DIFFPRIVLIB]
    python benchmarks/task_quality.py coverage|time [REPEATS]

A score is the accuracy or R², and each repeat has its own split. Scores are exact, also under ε.
The encrypted head runs in plaintext mode, except where it is timed.
"""

import process_setup  # noqa: F401

# isort: split
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from tables import Table, generate_messy, load_real
from trials import predict_test_rows, split_table

import fairveil
from fairveil.tasks.config import IN_MEMORY_PATH, DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.evaluation.measurement import measure_exactly
from fairveil.tasks.splits.encoded import DatasetSplits

METHODS = {
    "boosting": {"kind": "boosting"},
    "head": {"kind": "encrypted", "encryption": "none", "fairness_weight": 0},
    "LAFTR": {"kind": "laftr", "fairness_weight": 0},
}
PRIVATE, BOUND = {"epsilon": 1}, {"max_gap": 0.05}
TARGETS = """Targets: on Adult, boosting's accuracy is ≥ 0.622 and its R² ≥ 0.28, and under the
bound ≥ 0.608 and 0.23. The head and LAFTR are within 0.015 (R²: 0.03) of boosting, and at ε = 1
within 0.025 (0.05) and above diffprivlib. A fit takes at most 1.3× a binary one's time for an
amount, and 2.5× for 5 classes. At least 85% of the fits that claim a bound hold it."""
load_classes = partial(load_real, task="multiclass")
load_amounts = partial(load_real, task="regression")
# No default was chosen on these targets.
FRESH_TABLES: dict[str, Callable[[], Table]] = {
    "health, 4 classes": lambda: load_classes("Ecdat", "DoctorContacts", "health", "sex"),
    "education, 5 classes": lambda: load_classes(
        "carData", "GSSvocab", "educGroup", "gender", drop=["educ"]
    ),
    "region, 4 classes": lambda: load_classes("AER", "CPS1988", "region", "ethnicity"),
    "race, 3 classes": lambda: load_classes("Ecdat", "HI", "race", "hispanic", drop=["wght"]),
    "food's share of spending": lambda: load_amounts("Ecdat", "BudgetFood", "wfood", "sex"),
    "medical spending": lambda: load_amounts("Ecdat", "VietNamI", "lnhhexp", "sex"),
    "doctor visits": lambda: load_amounts("Ecdat", "DoctorContacts", "mdu", "sex"),
    "vocabulary score": lambda: load_amounts("carData", "GSSvocab", "vocab", "gender"),
}


def load_adult_hours(task: str) -> Table:
    """Adult's hours a week by sex. The classes are under 35, up to 40, and more."""
    frame = load_source(DataConfig(dataset="adult")).table
    hours = pd.to_numeric(frame.pop("hours-per-week"))
    frame["hours"] = hours if task == "regression" else np.digitize(hours, [35, 40.5])
    keys = {"target": "hours", "sensitive": "sex", "task": task, "copies": False}
    return frame, DataConfig(path=IN_MEMORY_PATH, **keys)


def score_method(table: Table, settings: dict, seed: int) -> tuple[float, float]:
    splits = split_table(*table, settings, seed)
    predictions = predict_test_rows(settings, splits, seed)
    measurement = measure_exactly(predictions, splits.test, splits.metadata.attributes)
    metrics = measurement.metrics.compute_metrics(measurement.counts)
    return metrics[measurement.metrics.names.main], metrics["dp_gap"]


def score_diffprivlib(splits: DatasetSplits, python: str) -> float:
    train, test = splits.train, splits.test
    test_y = test.labels if test.amounts is None else test.target.scale_amounts(test.amounts)
    with TemporaryDirectory() as directory:
        path = Path(directory, "rows.npz")
        np.savez(path, x=train.features, y=train.labels, test_x=test.features, test_y=test_y)
        script = Path(__file__).with_name("diffprivlib_models.py")
        return float(subprocess.check_output([python, script, path]))


def print_scores(name: str, table: Table, variants: list[dict], repeats: int, python: str) -> None:
    frame, data = table
    table = frame, data.model_copy(update={"copies": False})
    print(f"{name}, {len(frame):,} rows")
    for variant in variants:
        for method, settings in METHODS.items():
            if method != "boosting" or "epsilon" not in variant:
                figures = [score_method(table, settings | variant, seed) for seed in range(repeats)]
                score, gap = np.mean(figures, axis=0)
                print(f"  {method:9} {variant!s:36} {score:.4f} / {gap:.3f}", flush=True)
    if python:
        linear = (
            frame,
            table[1].model_copy(update={"segments": 1}),
        )  # it does best with few features
        splits = (split_table(*linear, METHODS["boosting"], seed) for seed in range(repeats))
        print(
            f"  diffprivlib, ε = 1: {np.mean([score_diffprivlib(s, python) for s in splits]):.4f}"
        )


def generate_population(row_count: int, class_count: int | None) -> tuple[pd.DataFrame, ...]:
    """Return the inputs, target and groups of a messy table. No `class_count` gives an amount."""
    frame, _ = generate_messy(row_count, 0)
    noise = np.random.default_rng(1).normal(0, 0.5, row_count)
    amounts = np.exp(0.2 * np.log(frame.income + 1) + frame.hours / 30 + 0.5 * frame.y + noise)
    y = pd.qcut(amounts, class_count, labels=False) if class_count else amounts
    return frame.drop(columns=["y", "group"]), y, frame.group


def print_coverage(repeats: int) -> None:
    """Count the fits that hold their bound on 60,000 fresh rows, of those that claim it."""
    head = {"encryption": "none", "max_gap": 0.08}
    cases = {
        "boosting": ("Boosting", {"max_gap": 0.08, "max_iter": 60}),
        "head": ("Encrypted", head),
        "head, ε = 3": ("Encrypted", head | {"epsilon": 3}),
    }
    for class_count, kind in [(4, "Classifier"), (None, "Regressor")]:
        X, y, groups = generate_population(60_000 + repeats * 8_400, class_count)
        for name, (prefix, settings) in cases.items():
            gaps = []
            for seed in range(repeats):
                rows = slice(60_000 + seed * 8_400, 60_000 + (seed + 1) * 8_400)
                model = getattr(fairveil, prefix + kind)(random_state=seed, **settings)
                if model.fit(X[rows], y[rows], sensitive_features=groups[rows]).meets_bounds_:
                    gaps.append(compute_gap(model.predict(X[:60_000]), groups[:60_000] == 1))
            held_count = sum(gap <= settings["max_gap"] for gap in gaps)
            print(f"{kind}, {name}: {held_count} of {len(gaps)} that claim it", flush=True)


def compute_gap(predicted: np.ndarray, is_member: pd.Series) -> float:
    from scipy.stats import ks_2samp

    if predicted.dtype.kind == "f":
        return ks_2samp(predicted[is_member], predicted[~is_member]).statistic
    return (
        pd.crosstab(predicted, is_member.to_numpy(), normalize="columns")
        .diff(axis=1)
        .abs()
        .max()
        .max()
    )


def print_times(repeats: int) -> None:
    """Time `fit` on 20,000 rows, as the least processor time of the repeats."""
    for prefix, settings in [
        ("Boosting", {}),
        ("LAFTR", {}),
        ("LAFTR", PRIVATE),
        ("Encrypted", {}),
    ]:
        seconds = {}
        for class_count in (2, 5, None):
            X, y, groups = generate_population(20_000, class_count)
            model = getattr(fairveil, prefix + ("Classifier" if class_count else "Regressor"))
            for _ in range(repeats):
                start = time.process_time()
                model(**settings).fit(X, y, sensitive_features=groups)
                elapsed = time.process_time() - start
                seconds[class_count] = min(elapsed, seconds.get(class_count, np.inf))
        ratios = (
            f"5 classes {seconds[5] / seconds[2]:.2f}×, amount {seconds[None] / seconds[2]:.2f}×"
        )
        print(f"{prefix} {settings}: binary {seconds[2]:.1f} s, {ratios}", flush=True)


def main(mode: str, repeat_text: str = "5", python: str = "") -> None:
    print(TARGETS)
    if mode in ("coverage", "time"):
        {"coverage": print_coverage, "time": print_times}[mode](int(repeat_text))
        return
    tables, variants = FRESH_TABLES, [{}, PRIVATE]
    if mode == "adult":
        tables = {task: partial(load_adult_hours, task) for task in ("multiclass", "regression")}
        variants += [BOUND, PRIVATE | BOUND]
    for name, load_table in tables.items():
        print_scores(name, load_table(), variants, int(repeat_text), python)


if __name__ == "__main__":
    main(*sys.argv[1:])
