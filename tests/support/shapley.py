"""Shapley values by their definition, as an oracle."""

from itertools import product
from math import comb

import numpy as np


def enumerate_shapley_values(score, rows, background, column_ids):
    """Return the values [row, column] of `score`, from every coalition and background row."""
    column_count = column_ids.max() + 1
    values = np.zeros((len(rows), column_count))
    for members in map(np.array, product([False, True], repeat=column_count)):
        hybrids = np.where(members[column_ids], rows[:, None], background)
        means = score(hybrids.reshape(-1, rows.shape[1])).reshape(len(rows), -1).mean(axis=1)
        for column, is_member in enumerate(members):
            weight = 1 / column_count / comb(column_count - 1, members.sum() - is_member)
            values[:, column] += (weight if is_member else -weight) * means
    return values
