"""A generated population with two sensitive attributes, from which fresh rows can be drawn."""

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp

INPUTS = ["income", "debt", "hobby", "district"]


def generate_population(row_count, seed=0):
    """Generate people whose income depends on sex and race, each of which has a noisy proxy."""
    rng = np.random.default_rng(seed)
    sex, race = rng.integers(2, size=row_count), rng.choice(3, row_count, p=[0.5, 0.3, 0.2])
    income, debt = rng.normal(0.6 * sex - 0.4 * race), rng.random(row_count)
    district = np.where(rng.random(row_count) < 0.75, race, rng.integers(3, size=row_count))
    is_repaid = 1.6 * income - debt + 0.6 * rng.logistic(size=row_count) > -0.6
    return pd.DataFrame(
        {
            "income": income,
            "debt": debt,
            "hobby": rng.normal(sex, 0.4),
            "district": np.array(["north", "south", "east"])[district],
            "sex": np.array(["F", "M"])[sex],
            "race": np.array(["A", "B", "C"])[race],
            "repaid": np.where(is_repaid, "yes", "no"),
        }
    )


def measure_gap(decisions, groups):
    return np.ptp(pd.Series(np.asarray(decisions) == "yes").groupby(np.asarray(groups)).mean())


def generate_earnings(row_count, seed=0):
    """Generate that population with an amount `wage` and three classes `grade`."""
    table, rng = generate_population(row_count, seed), np.random.default_rng([seed, 1])
    wage = rng.normal(40_000 + 6_000 * table["income"] - 5_000 * table["debt"], 3_000)
    grade = np.array(["low", "middle", "high"])[np.searchsorted([34_000, 41_000], wage)]
    return table.drop(columns="repaid").assign(wage=wage, grade=grade)


def measure_prediction_gap(predictions, groups):
    """Return two groups' Kolmogorov-Smirnov distance, or their largest gap in a class's rate."""
    predictions, groups = np.asarray(predictions), np.asarray(groups)
    if predictions.dtype.kind == "f":
        return ks_2samp(*(predictions[groups == group] for group in set(groups))).statistic
    return np.ptp(pd.crosstab(groups, predictions, normalize="index").to_numpy(), axis=0).max()
