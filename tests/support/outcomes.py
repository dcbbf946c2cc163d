"""Generated applicants whose outcome is one of four grades, or an amount."""

import numpy as np

from fairveil.tasks.datasets.synthetic import generate_applicants

GRADES = ("A", "B", "C", "D")
DATA = {task: {"target": "outcome", "task": task} for task in ("multiclass", "regression")}


def add_outcome(table, task, seed=0):
    """Replace `approved` by `outcome`: a skewed credit limit, or a grade that follows it."""
    noise = np.random.default_rng(seed).normal(0, 0.25, len(table))
    merit = np.log(table.income / 40_000) - 1.5 * table.debt_ratio + 0.02 * table.years_employed
    limits = (10_000 * np.exp(0.8 * merit + noise)).round()
    grades = np.take(GRADES, np.digitize(limits, [5_500, 8_000, 12_000]))
    return table.drop(columns="approved").assign(outcome=limits if task == "regression" else grades)


def generate_outcomes(task, row_count, seed=0):
    return add_outcome(generate_applicants(row_count, seed), task, seed + 1_000)
