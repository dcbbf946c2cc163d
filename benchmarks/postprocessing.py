"""`FairPostprocessor` beside OxonFair, on two attributes, and on a million rows.

python benchmarks/postprocessing.py oxonfair    # needs `pip install oxonfair`
python benchmarks/postprocessing.py attributes
python benchmarks/postprocessing.py million
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from bound_coverage import generate_borrowers
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from fairveil import BoostingClassifier, FairPostprocessor
from fairveil.tasks.datasets.adult import load_adult

SPLIT_COUNT = 5
GAPS = 0.02, 0.04, 0.06


def iterate_adult_splits() -> Iterator[tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]]:
    """Yield the inputs, labels and sensitive columns, and each row's rank as a fraction."""
    source = load_adult()
    table = source.table.reset_index(drop=True)
    labels = (table[source.target] == source.positive).to_numpy(int)
    race = table["race"].astype("str")
    groups = table[["sex"]].assign(race=race.where(race.isin(["White", "Black"]), "Other"))
    inputs = table.drop(columns=[source.target, "sex", "race"])
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    for seed in range(SPLIT_COUNT):
        yield (
            inputs,
            labels,
            groups,
            np.random.default_rng(seed).permutation(len(table)) / len(table),
        )


def measure_gap(decisions: np.ndarray, groups: Any) -> float:
    return float(np.ptp(pd.Series(decisions).groupby(np.asarray(groups)).mean()))


class Rows(NamedTuple):
    inputs: pd.DataFrame
    labels: np.ndarray
    sex: np.ndarray


def fit_oxonfair(model: Any, train: Rows, held_out: Rows, gap: float) -> Any:
    from oxonfair import DataDict, FairPredictor, group_metrics

    inferred = HistGradientBoostingClassifier(random_state=0).fit(train.inputs, train.sex)
    data = DataDict(held_out.labels, held_out.inputs, held_out.sex)
    fair = FairPredictor(model, data, inferred_groups=inferred)
    fair.fit(group_metrics.accuracy, group_metrics.demographic_parity, gap)
    return fair


def fit_fairveil(model: Any, train: Rows, held_out: Rows, gap: float) -> Any:
    """Fit to a bound whose margin leaves about `gap`."""
    fair = FairPostprocessor(model, prefit=True, max_gap=gap + 0.01, random_state=0)
    return fair.fit(held_out.inputs, held_out.labels, sensitive_features=held_out.sex)


def compare_with_oxonfair() -> None:
    """Post-process one fitted model by each library, neither of which reads the group to predict.

    OxonFair needs a classifier of the group, which is fitted to the model's own training rows, and
    is timed with it. The accuracies are compared at OxonFair's mean test gaps.
    """
    rows = []
    for inputs, labels, groups, ranks in iterate_adult_splits():
        sex, parts = pd.factorize(groups["sex"])[0], np.digitize(ranks, [0.45, 0.7])
        train, held_out, test = (
            Rows(inputs[parts == i], labels[parts == i], sex[parts == i]) for i in range(3)
        )
        model = HistGradientBoostingClassifier(random_state=0).fit(train.inputs, train.labels)
        for gap in GAPS:
            for name, fit in [("OxonFair", fit_oxonfair), ("fairveil", fit_fairveil)]:
                start = time.perf_counter()
                fair, seconds = fit(model, train, held_out, gap), time.perf_counter() - start
                decisions = np.asarray(fair.predict(test.inputs))
                accuracy = (decisions == test.labels).mean()
                rows.append((name, gap, accuracy, measure_gap(decisions, test.sex), seconds))
    results = pd.DataFrame(rows, columns=["library", "aim", "accuracy", "gap", "seconds"])
    means = results.groupby(["library", "aim"]).agg(
        {"accuracy": "mean", "gap": "mean", "seconds": "median"}
    )
    fairveil_means, oxonfair_means = means.loc["fairveil"], means.loc["OxonFair"]
    line = np.polynomial.Polynomial.fit(fairveil_means["gap"], fairveil_means["accuracy"], 1)
    difference = (line(oxonfair_means["gap"]) - oxonfair_means["accuracy"]).mean()
    print(means.round(4))
    print(f"accuracy at an equal gap: {difference:+.4f}, target ≥ 0")
    ratio = fairveil_means["seconds"].sum() / oxonfair_means["seconds"].sum()
    print(f"time: {ratio:.2f} of OxonFair's, target ≤ 0.5")


def bound_two_attributes() -> None:
    rows = []
    for inputs, labels, groups, ranks in iterate_adult_splits():
        train, test = ranks < 0.7, ranks >= 0.7
        model = BoostingClassifier(max_gap={"sex": 0.05, "race": 0.05}, random_state=0)
        model.fit(inputs[train], labels[train], sensitive_features=groups[train])
        decisions = model.predict(inputs[test])
        gaps = {name: measure_gap(decisions, values[test]) for name, values in groups.items()}
        rows.append(
            {"accuracy": (decisions == labels[test]).mean(), **gaps, "claimed": model.meets_bounds_}
        )
    results = pd.DataFrame(rows)
    print(results.round(4), results.mean().round(4), sep="\n")
    print("targets: accuracy ≥ 0.850, and both gaps ≤ 0.05")


def time_million_rows() -> None:
    table = generate_borrowers(1_020_000, group_count=6)
    inputs, labels = table.drop(columns=["approved", "group"]), table["approved"]
    ids = table["group"].astype(int)
    groups = pd.DataFrame({"sex": ids % 2, "race": ids // 2})
    model = LogisticRegression(max_iter=500).fit(inputs[:20_000], labels[:20_000])
    fair = FairPostprocessor(model, prefit=True, max_gap={"sex": 0.03, "race": 0.05})
    start = time.perf_counter()
    fair.fit(inputs[20_000:], labels[20_000:], sensitive_features=groups[20_000:])
    print(f"fit: {time.perf_counter() - start:.1f} s, target ≤ 20 s; claims: {fair.meets_bounds_}")


if __name__ == "__main__":
    commands = {
        "oxonfair": compare_with_oxonfair,
        "attributes": bound_two_attributes,
        "million": time_million_rows,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    commands[parser.parse_args().command]()
