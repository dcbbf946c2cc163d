"""How often a bound holds on fresh rows, of the fits that claim it, and what its margin costs.

    python benchmarks/bound_coverage.py [--methods boosting laftr] [--generator FILE.py:FUNCTION]

A generator takes `row_count`, `seed`, `group_count`, `positive_rate` and `shares`. It returns a
table with the groups in `group`, and "yes" or "no" in `approved`.
"""

import argparse
import runpy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from fairlearn.metrics import demographic_parity_ratio
from joblib import Parallel, delayed
from scipy.special import expit
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fairveil

TRAINING_COUNT, FRESH_COUNT = 8_400, 60_000  # 12,000 rows, less a study's test rows
MIN_COVERAGE, MIN_CLAIMED, MAX_ACCURACY_LOSS = 0.85, 0.9, 0.015


class Case(NamedTuple):
    population: dict[str, Any]
    bound: dict[str, Any]


CASES = {
    "2 groups": Case({}, {"max_gap": 0.05}),
    "8 groups": Case({"group_count": 8}, {"max_gap": 0.1}),
    "a group of 6%": Case({"shares": [0.94, 0.06]}, {"max_gap": 0.05}),
    "a rare label": Case({"positive_rate": 0.05}, {"max_gap": 0.1, "fairness": "opportunity"}),
    "odds": Case({}, {"max_gap": 0.05, "fairness": "odds"}),
    "a ratio": Case({}, {"min_ratio": 0.8, "selection_rate": 0.15}),
}


def create_forest(**settings: Any) -> Any:
    text = make_column_selector(dtype_exclude="number")
    encoder = make_column_transformer((OneHotEncoder(), text), remainder="passthrough")
    forest = RandomForestClassifier(40, min_samples_leaf=5, random_state=0)
    return fairveil.FairPostprocessor(make_pipeline(encoder, forest), **settings)


METHODS: dict[str, Callable[..., Any]] = {
    "boosting": fairveil.BoostingClassifier,
    "forest": create_forest,
    "laftr": fairveil.LAFTRClassifier,
    "head": lambda **settings: fairveil.EncryptedClassifier(encryption="none", **settings),
    "private-head": lambda **settings: fairveil.EncryptedClassifier(epsilon=3, **settings),
}


def generate_borrowers(
    row_count: int,
    seed: int = 0,
    group_count: int = 2,
    positive_rate: float = 0.35,
    shares: list[float] | None = None,
) -> pd.DataFrame:
    """Generate borrowers whose groups differ in skewed amounts, and in several weak proxies."""

    def draw(count: int, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
        groups = rng.choice(group_count, count, p=shares)
        profiles = np.random.default_rng(7).normal(0, 0.7, (group_count, 8))
        advantage = np.linspace(0.35, -0.35, group_count)[groups]
        savings, tenure = np.exp(rng.normal(advantage, 1)), rng.gamma(2, 2 + advantage)
        table = pd.DataFrame(rng.normal(profiles[groups], 1)).add_prefix("spending_")
        table = table.assign(savings=savings, tenure=tenure, late=rng.poisson(1, count))
        logits = 1.4 * np.log(savings) + np.sqrt(tenure) - 0.7 * table["late"] * expit(2 - savings)
        return table.assign(group=groups.astype(str)), logits + 0.8 * rng.logistic(size=count)

    threshold = np.quantile(draw(100_000, np.random.default_rng(8))[1], 1 - positive_rate)
    table, logits = draw(row_count, np.random.default_rng([seed, 9]))
    return table.assign(approved=np.where(logits > threshold, "yes", "no"))


def measure_fit(
    generate: Callable[..., pd.DataFrame], method: str, case: Case, seed: int, **settings: Any
) -> tuple[bool, bool, float]:
    """Return whether a fit claims its bound, whether fresh rows meet it, and their accuracy."""
    train = generate(TRAINING_COUNT, seed, **case.population)
    fresh = generate(FRESH_COUNT, 10_000 + seed, **case.population)
    inputs = train.columns.drop(["approved", "group"])
    model = METHODS[method](random_state=seed, **case.bound | settings)
    with warnings.catch_warnings(action="ignore"):
        model.fit(train[inputs], train["approved"], sensitive_features=train["group"])
        decisions = pd.Series(model.predict(fresh[inputs]) == "yes")
    labels, groups = fresh["approved"] == "yes", fresh["group"]
    if "min_ratio" in case.bound:
        ratio = demographic_parity_ratio(labels, decisions, sensitive_features=groups)
        is_within = ratio >= case.bound["min_ratio"]
    else:
        subsets = {"opportunity": [labels], "odds": [labels, ~labels]}
        rows = subsets.get(case.bound.get("fairness", ""), [decisions.index])
        gap = max(np.ptp(decisions[subset].groupby(groups).mean()) for subset in rows)
        is_within = gap <= case.bound["max_gap"]
    return model.meets_bounds_, is_within, float((decisions == labels).mean())


def measure_fit_at_bound(
    generate: Callable[..., pd.DataFrame], method: str, case: Case, seed: int
) -> float:
    """Return the accuracy of a fit whose measured gap is the bound, with no margin."""
    from fairveil.models.fairness import confidence, response_model

    def sample_without_error(counts: np.ndarray, _: float, sample_count: int) -> np.ndarray:
        return counts + np.random.default_rng(0).uniform(0, 0.01, (sample_count, *counts.shape))

    with (
        patch.object(confidence, "sample_counts", sample_without_error),
        patch.object(response_model, "MAX_RADIUS", 0.5),
    ):
        return measure_fit(generate, method, case, seed)[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["boosting"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--generator", help="FILE.py:FUNCTION")
    parser.add_argument("--fits", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    generate = generate_borrowers
    if arguments.generator:
        path, name = arguments.generator.rsplit(":", 1)
        generate = runpy.run_path(path)[name]
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.fits)
    run = Parallel(arguments.jobs)
    print(f"targets: ≥ {MIN_COVERAGE:.0%} of claims hold; with 8 groups, ≥ {MIN_CLAIMED:.0%} claim")
    for method in arguments.methods:
        for name in arguments.cases:
            fits = run(delayed(measure_fit)(generate, method, CASES[name], seed) for seed in seeds)
            claims, holds, accuracies = map(np.array, zip(*fits, strict=True))
            line = (
                f"{method}, {name}: {claims.sum()} of {len(seeds)} claim, and "
                f"{holds[claims].sum()} of those hold; accuracy {accuracies.mean():.4f}"
            )
            if name == "8 groups":
                tasks = (
                    delayed(measure_fit_at_bound)(generate, method, CASES[name], s)
                    for s in seeds[:10]
                )
                loss = np.mean(run(tasks)) - accuracies[:10].mean()
                line += f", {loss:.4f} under a fit at the bound (target ≤ {MAX_ACCURACY_LOSS})"
            print(line, flush=True)


if __name__ == "__main__":
    main()
