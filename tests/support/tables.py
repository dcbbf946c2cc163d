"""Generated tables that several tests share."""

import numpy as np

from fairveil.tasks.datasets.synthetic import generate_applicants


def generate_defaults(row_count):
    """About 3% default, more of them in group B. `old_score` is an existing model's."""
    table = generate_applicants(row_count, 3).drop(columns="approved")
    rng = np.random.default_rng(0)
    logit = -4.4 - 2.2 * np.log(table["income"] / 40_000) + 4 * (table["debt_ratio"] - 0.33)
    logit += 0.3 * (table["group"] == "B")
    return table.assign(
        defaulted=(rng.logistic(size=row_count) < logit).astype(int),
        old_score=1 / (1 + np.exp(-logit - rng.normal(0, 0.5, row_count))),
    )
