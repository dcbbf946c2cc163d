"""The defaults' accuracy on test rows, beside other tools' on the same splits.

    pip install -e '.[benchmarks]'
    python benchmarks/model_quality.py adult [REPEATS]
    python benchmarks/model_quality.py tuning|fresh [REPEATS]

Each repeat has its own split. The encrypted head runs in plaintext mode, and every score is exact.
"""

import process_setup  # noqa: F401

# isort: split
import sys
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from tables import FRESH_TABLES, TUNING_TABLES, Table
from trials import predict_test_rows, split_table

from fairveil.models.data import Predictions
from fairveil.models.fairness.metrics.binary import BINARY_METRICS, compute_confusion_matrices
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.encoded import DatasetSplits

BOOSTING = {"kind": "boosting"}
HEAD = {"kind": "encrypted", "encryption": "none", "fairness_weight": 0}
LAFTR = {"kind": "laftr", "fairness_weight": 0}
ADULT_TARGETS = [
    (BOOSTING, ""),
    (HEAD, "≥ 0.865"),
    (LAFTR, ""),
    (BOOSTING | {"max_gap": 0.02}, "≥ 0.848"),
    (HEAD | {"max_gap": 0.02}, "≥ 0.845"),
    (LAFTR | {"max_gap": 0.02}, ""),
    (HEAD | {"epsilon": 1}, "≥ 0.853"),
    (LAFTR | {"epsilon": 1}, "≥ 0.858"),
    (HEAD | {"epsilon": 1, "max_gap": 0.05}, "≥ 0.839"),
    (LAFTR | {"epsilon": 1, "max_gap": 0.05}, ""),
    *((method | {"epsilon": 0.3}, "the better ≥ 0.843") for method in (HEAD, LAFTR)),
    *((method | {"epsilon": 0.1}, "the better ≥ 0.828") for method in (HEAD, LAFTR)),
]
MAX_GAP, MIN_PRIVATE_ROW_COUNT = 0.05, 20_000
Method = Callable[[dict, DatasetSplits, int], Predictions]


def predict_with_oxonfair(settings: dict, splits: DatasetSplits, seed: int) -> Predictions:
    """scikit-learn's boosting, with thresholds that follow a boosted estimate of the group."""
    from oxonfair import DataDict, FairPredictor, group_metrics

    train, validation = splits.train, splits.validation
    label_model, group_model = (
        HistGradientBoostingClassifier(random_state=seed).fit(train.features, y)
        for y in (train.labels, train.sensitive_features)
    )
    rows = DataDict(validation.labels, validation.features, validation.sensitive_features)
    model = FairPredictor(label_model, rows, inferred_groups=group_model)
    model.fit(group_metrics.accuracy, group_metrics.demographic_parity, settings["max_gap"])
    scores = np.asarray(model.predict_proba({"data": splits.test.features}))
    return Predictions(scores[:, 1] > scores[:, 0], scores[:, 1] - scores[:, 0])


def predict_with_dp_ebm(settings: dict, splits: DatasetSplits, seed: int) -> Predictions:
    """With declared types and bounds. Its rate is tuned on validation rows, free of charge."""
    from interpret.privacy import DPExplainableBoostingClassifier

    schema = splits.schema
    is_numeric = [hasattr(column, "knots") for column in schema.columns]

    def decode(features: np.ndarray) -> np.ndarray:
        blocks = zip(schema.columns, schema.split_by_column(features), is_numeric, strict=True)
        return np.column_stack(
            [
                x @ (c.scaled_edges if numeric else np.arange(1, x.shape[1] + 1))
                for c, x, numeric in blocks
            ]
        )

    def fit(learning_rate: float) -> DPExplainableBoostingClassifier:
        return DPExplainableBoostingClassifier(
            feature_types=["continuous" if numeric else "nominal" for numeric in is_numeric],
            privacy_bounds=dict.fromkeys(np.flatnonzero(is_numeric).tolist(), (0, 1)),
            learning_rate=learning_rate,
            epsilon=settings["epsilon"],
            delta=1e-5,
            n_jobs=1,
        ).fit(decode(splits.train.features), splits.train.labels)

    validation = decode(splits.validation.features), splits.validation.labels
    model = max(map(fit, (0.01, 0.04, 0.15)), key=lambda each: each.score(*validation))
    scores = model.predict_proba(decode(splits.test.features))[:, 1]
    return Predictions(scores > 0.5, scores)


def measure(
    table: Table, settings: dict, repeat_count: int, method: Method = predict_test_rows
) -> pd.Series:
    rows = []
    for seed in range(repeat_count):
        splits = split_table(*table, settings, seed)
        decisions, scores = method(settings, splits, seed)
        metrics = BINARY_METRICS.compute_metrics(compute_confusion_matrices(decisions, splits.test))
        rows.append(metrics | {"auc": roc_auc_score(splits.test.labels, scores)})
    return pd.DataFrame(rows).mean()


def print_row(name: str, means: pd.Series, target: str = "") -> None:
    scores = (
        f"accuracy {means['accuracy']:.4f}  dp_gap {means['dp_gap']:.3f}  auc {means['auc']:.3f}"
    )
    print(f"{name:<46}{scores}   {target and 'target ' + target}", flush=True)


def format_settings(settings: dict) -> str:
    shown = (f"{key}={settings[key]}" for key in ("epsilon", "max_gap") if key in settings)
    return " ".join([settings["kind"], *shown])


def compare_on_adult(repeat_count: int) -> None:
    adult, german = ((None, DataConfig(dataset=name)) for name in ("adult", "german"))
    for settings, target in ADULT_TARGETS:
        print_row(format_settings(settings), measure(adult, settings, repeat_count), target)
    for method in (HEAD, LAFTR):
        settings = method | {"epsilon": 3}
        print_row(
            f"German, {format_settings(settings)}",
            measure(german, settings, repeat_count),
            "auc ≥ 0.74",
        )
    unsegmented = None, DataConfig(dataset="adult", segments=1)
    print_row(
        "OxonFair max_gap=0.02",
        measure(unsegmented, BOOSTING | {"max_gap": 0.02}, repeat_count, predict_with_oxonfair),
    )
    for name, table, epsilon in [
        *(("", adult, epsilon) for epsilon in (1, 0.3, 0.1)),
        ("German, ", german, 3),
    ]:
        print_row(
            f"{name}DP-EBM epsilon={epsilon}",
            measure(table, HEAD | {"epsilon": epsilon}, repeat_count, predict_with_dp_ebm),
        )


def compare_with_boosting(tables: dict[str, Callable[[], Table]], repeat_count: int) -> None:
    """Each method's difference from `boosting`, and under `max_gap` its test gap."""
    print("targets: auc ≥ −0.015; under max_gap, accuracy ≥ −0.012, and at ε = 1 ≥ −0.02")
    for name, load in tables.items():
        table = load()
        row_count = len(table[0])
        run = partial(measure, table, repeat_count=max(1, min(repeat_count, 200_000 // row_count)))
        bound, cells = {"max_gap": MAX_GAP}, []
        plain, bounded = run(BOOSTING), run(BOOSTING | bound)
        cells.append(
            f"auc {plain['auc']:.3f}: "
            + " ".join(f"{run(m)['auc'] - plain['auc']:+.3f}" for m in (HEAD, LAFTR))
        )
        cells.append(f"max_gap {bounded['accuracy']:.3f} ({bounded['dp_gap']:.3f})")
        for settings in [bound, bound | {"epsilon": 1}][: 1 + (row_count >= MIN_PRIVATE_ROW_COUNT)]:
            means = [run(method | settings) for method in (HEAD, LAFTR)]
            cells.append(
                " ".join(
                    f"{m['accuracy'] - bounded['accuracy']:+.3f} ({m['dp_gap']:.3f})" for m in means
                )
            )
        print(f"{name}, {row_count:,} rows | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {
        "adult": compare_on_adult,
        "tuning": partial(compare_with_boosting, TUNING_TABLES),
        "fresh": partial(compare_with_boosting, FRESH_TABLES),
    }
    parts[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else 10)
