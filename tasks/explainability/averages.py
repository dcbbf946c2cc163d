"""Each group's average explanation, in a form that shows no single row."""

import math

import numpy as np

from fairveil.models.privacy.row_sums import RowSums

MIN_ROW_COUNT, MIN_DISTINCT_COUNT = 10, 3
SIZE_WEIGHT = 0.4  # what a row adds to its group's size in the release, relative to `norm_bound`
MIN_SIZE_STDS = 3


def average_by_group(
    explanations: np.ndarray,
    groups: np.ndarray,
    records: np.ndarray,
    group_count: int,
    norm_bound: float,
    sums: RowSums,
) -> dict[int, np.ndarray]:
    """Return each group's mean map or attribution, unless that could reveal a single row.

    An exact mean needs enough rows with different `records`. A noised mean clips each row to
    `norm_bound`.
    """
    if sums.noise_multiplier:
        return release_group_averages(explanations, groups, group_count, norm_bound, sums)
    members = {int(group): groups == group for group in np.unique(groups)}
    return {
        group: explanations[is_member].mean(axis=0)
        for group, is_member in members.items()
        if is_member.sum() >= MIN_ROW_COUNT
        and len(set(map(bytes, records[is_member]))) >= MIN_DISTINCT_COUNT
    }


def release_group_averages(
    explanations: np.ndarray,
    groups: np.ndarray,
    group_count: int,
    norm_bound: float,
    sums: RowSums,
) -> dict[int, np.ndarray]:
    """Release the groups' means at once, and omit the groups whose size may be noise."""
    flat = explanations.reshape(len(groups), math.prod(explanations.shape[1:]))
    rows = np.nan_to_num(flat, posinf=0, neginf=0) / norm_bound
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1)
    totals = np.eye(group_count)[groups].T @ np.column_stack(
        [rows, np.full(len(rows), SIZE_WEIGHT)]
    )
    sensitivity = float(np.hypot(1, SIZE_WEIGHT))
    noised = sums.release(totals, sensitivity=sensitivity)
    size_std = sums.noise_multiplier * sensitivity / SIZE_WEIGHT
    return {
        group: (norm_bound * noised[group, :-1] / size).reshape(explanations.shape[1:])
        for group, size in enumerate(noised[:, -1] / SIZE_WEIGHT)
        if size >= max(MIN_ROW_COUNT, MIN_SIZE_STDS * size_std)
    }
