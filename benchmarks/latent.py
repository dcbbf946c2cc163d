"""What LAFTR's representation reveals of the group, and what can be learned from it.

    pip install -e '.[benchmarks]'
    python benchmarks/latent.py targets|weights|transfer|tuning [REPEATS] [validation]

Each repeat has its own split. The attacker and the downstream model are boosted trees that are
fitted to the training rows' representation. They are scored on the test rows, or with `validation`
on the validation rows. Every score is exact.
"""

import process_setup  # noqa: F401

# isort: split
import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from tables import TUNING_TABLES, Table
from trials import fit_saved_model, split_table

from fairveil.models.fairness.metrics.binary import BINARY_METRICS, compute_confusion_matrices
from fairveil.tasks.config import DataConfig
from fairveil.tasks.evaluation.probes import compute_leak_auc

ADULT: Table = (None, DataConfig(dataset="adult"))
WEIGHTS = [{"fairness_weight": weight} for weight in (0, 0.3, 1, 4, 20)]
# A column that the model does not receive, and its categories that make the second label positive.
SECOND_LABELS = {
    "occupation": ["exec-managerial", "prof-specialty"],
    "workclass": ["private"],
    "marital-status": ["never-married"],
}
Case = tuple[str, Table, dict]


def list_cases(mode: str) -> Iterator[Case]:
    if mode == "targets":
        yield "Adult [≤ 0.60; ≥ 0.84 / ≤ 0.03]", ADULT, {}
        yield "Adult [≤ 0.65; ≥ 0.835 / ≤ 0.04]", ADULT, {"epsilon": 1}
        yield from (("Adult", ADULT, {"max_leak_auc": 1, "epsilon": e}) for e in (None, 1))
    elif mode == "weights":  # the target is a `leak_auc` that never rises within a series
        for settings in ({}, {"epsilon": 1}, {"fairness": "odds"}):
            yield from (("Adult", ADULT, settings | weight) for weight in WEIGHTS)
        races = None, DataConfig(dataset="adult", sensitive="race")
        yield from (("Adult, five races", races, weight) for weight in WEIGHTS)
        yield from (("Adult", ADULT, {"max_gap": gap}) for gap in (0.15, 0.1, 0.05, 0.02))
    else:
        tables = {name: load() for name, load in TUNING_TABLES.items()}
        for name, table in (tables | {"German": (None, DataConfig(dataset="german"))}).items():
            yield from ((name, table, weight) for weight in WEIGHTS)


def predict_with_trees(train: np.ndarray, labels: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    trees = HistGradientBoostingClassifier(random_state=0).fit(train, labels)
    return trees.predict_proba(held_out)[:, 1]


def measure_latent(table: Table, settings: dict, seed: int, part: str) -> dict[str, float]:
    settings = {"kind": "laftr"} | settings
    splits = split_table(*table, settings, seed)
    train, held_out = splits.train, getattr(splits, part)
    model = fit_saved_model(settings, splits, seed)
    latent, held_out_latent = (
        model.network.compute_representation(rows.features) for rows in (train, held_out)
    )
    scores = predict_with_trees(latent, train.labels, held_out_latent)
    figures = {
        "leak_auc": compute_leak_auc(
            latent, train.sensitive_features, held_out_latent, held_out.sensitive_features
        ),
        "columns": np.count_nonzero(np.ptp(latent, axis=0)),
        "cells": len(np.unique(latent, axis=0)),
        "trees_auc": roc_auc_score(held_out.labels, scores),
    }
    own_decisions = model.predictor.predict(held_out.features).decisions
    for name, decisions in {"trees": scores > 0.5, "model": own_decisions}.items():
        metrics = BINARY_METRICS.compute_metrics(compute_confusion_matrices(decisions, held_out))
        figures |= {f"{name}_{key}": metrics[key] for key in ("accuracy", "dp_gap")}
    return figures


def measure_transfer(column: str, settings: dict, seed: int, part: str) -> dict[str, float]:
    """Return the AUC for a second label, from the representation and from the model's decision."""
    settings = {"kind": "laftr"} | settings
    complete = split_table(*ADULT, {"kind": "laftr"}, seed)
    splits = split_table(None, DataConfig(dataset="adult", drop=[column]), settings, seed)
    names = [f"{column} = {category}" for category in SECOND_LABELS[column]]
    is_label = np.isin(complete.schema.feature_names, names)
    labels, expected = (
        rows.features[:, is_label].any(axis=1) for rows in (complete.train, getattr(complete, part))
    )
    model = fit_saved_model(settings, splits, seed)
    encoders = {
        "latent": model.network.compute_representation,
        "decision": lambda features: model.predictor.predict(features).decisions[:, None],
    }
    features = splits.train.features, getattr(splits, part).features
    return {
        name: roc_auc_score(
            expected, predict_with_trees(encode(features[0]), labels, encode(features[1]))
        )
        for name, encode in encoders.items()
    }


def print_means(title: str, repeats: list[dict[str, float]]) -> None:
    means = pd.DataFrame(repeats).mean()
    print(f"{title}:", *(f"{name}={value:.3f}" for name, value in means.items()), flush=True)


def main(mode: str = "targets", repeat_count: str = "5", part: str = "test") -> None:
    seeds = range(int(repeat_count))
    if mode != "transfer":
        for name, table, settings in list_cases(mode):
            repeats = [measure_latent(table, settings, seed, part) for seed in seeds]
            print_means(f"{name}, {settings}", repeats)
        return
    for column in SECOND_LABELS:
        for settings in ({}, {"epsilon": 1}, {"max_leak_auc": 1}):
            repeats = [measure_transfer(column, settings, seed, part) for seed in seeds]
            print_means(f"AUC for {column}, {settings}", repeats)


if __name__ == "__main__":
    main(*sys.argv[1:])
