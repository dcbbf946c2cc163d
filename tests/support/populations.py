"""A generated population with two sensitive attributes, from which fresh rows can be drawn."""

import numpy as np
import pandas as pd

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
