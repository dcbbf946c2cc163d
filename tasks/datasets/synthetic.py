"""A generated population of loan applicants. No row is a real person's."""

import numpy as np
import pandas as pd

from fairveil.models.preprocessing.schema import declare_categorical, declare_numeric
from fairveil.tasks.datasets.source import DatasetSource

SECTORS = ["care", "industry", "office", "retail"]
DECLARED = (
    declare_numeric("income", 0, 120_000),
    declare_numeric("debt_ratio", 0, 1),
    declare_numeric("years_employed", 0, 40),
    declare_numeric("age", 18, 80),
    declare_categorical("sector", SECTORS),
    declare_categorical("owns_home", ["yes"]),
    declare_categorical("group", ["A", "B"]),
)


def generate_applicants(row_count: int, seed: int = 0) -> pd.DataFrame:
    """Generate `row_count` loan applicants whose approvals are biased against group B.

    Group B earns less and works in other sectors, and its approval rate is lower at equal merit.
    """
    rng = np.random.default_rng(seed)
    is_group_b = rng.random(row_count) < 0.4
    age = rng.uniform(21, 70, row_count)
    income = rng.lognormal(10.7 - 0.25 * is_group_b, 0.35)
    debt = rng.beta(2, 4, row_count)
    employed = (age - 20) * rng.beta(2, 3, row_count)
    sector = np.where(
        is_group_b,
        *(rng.choice(4, row_count, p=p) for p in ([0.6, 0, 0.1, 0.3], [0, 0.5, 0.4, 0.1])),
    )
    owns_home = rng.random(row_count) < age / 100
    merit = 3 * np.log(income / 40_000) - 7 * (debt - 0.33) + 0.08 * (employed - 10) + owns_home
    approved = (
        merit - ((age - 45) / 18) ** 2 - 0.4 * is_group_b + 0.6 * rng.logistic(size=row_count)
        > -0.4
    )
    return pd.DataFrame(
        {
            "income": income.round(),
            "debt_ratio": debt.round(3),
            "years_employed": employed.round(1),
            "age": age.round(),
            "sector": np.array(SECTORS)[sector],
            "owns_home": np.where(owns_home, "yes", "no"),
            "group": np.where(is_group_b, "B", "A"),
            "approved": np.where(approved, "yes", "no"),
        }
    )


def load_synthetic() -> DatasetSource:
    table = generate_applicants(6_000).astype(str)
    return DatasetSource("synthetic loan applicants", table, "approved", "yes", "group", DECLARED)
