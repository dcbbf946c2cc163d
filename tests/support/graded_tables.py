"""A seeded table with a four-class target, an amount, and a biased model's predictions of each."""

import numpy as np
import pandas as pd

GRADES = np.array(["low", "fair", "good", "top"])


def generate_workers(row_count=1200, seed=0):
    rng = np.random.default_rng(seed)
    sex, skill = rng.choice(["F", "M"], row_count), rng.normal(size=row_count)
    outcome = skill + rng.normal(0, 0.7, row_count)
    estimate = skill + np.where(sex == "F", -0.4, 0.4)
    return pd.DataFrame(
        {
            "skill": skill.round(2),
            "sector": rng.choice(["farm", "shop", "office"], row_count),
            "sex": sex,
            "region": rng.choice(["north", "south", "east"], row_count),
            "month": rng.choice(["2026-01", "2026-02", "2026-03"], row_count),
            "weight": rng.integers(1, 4, row_count),
            "predicted_grade": GRADES[np.digitize(estimate, [-1, 0, 1])],
            "predicted_wage": np.exp(10 + 0.4 * estimate).round(-1),
            "grade": GRADES[np.digitize(outcome, [-1, 0, 1])],
            "wage": np.exp(10 + 0.4 * outcome).round(2),
        }
    )
