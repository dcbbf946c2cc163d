"""Each group's average explanation, in a form that shows no single row."""

import numpy as np

from fairveil.models.privacy.mechanisms import GaussianMechanism

MIN_ROW_COUNT, MIN_DISTINCT_COUNT = 10, 3
SIZE_WEIGHT = 0.4  # what a row adds to its group's size in the release, over `norm_bound`
MIN_SIZE_STDS = 3


def average_by_group(
    explanations: np.ndarray, groups: np.ndarray, records: np.ndarray
) -> dict[int, np.ndarray]:
    """The mean map or attribution of each group that has enough rows, and different `records`."""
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
    mechanism: GaussianMechanism,
) -> dict[int, np.ndarray]:
    """The same in one release, of rows clipped to `norm_bound`. It omits groups that are noise."""
    rows = np.nan_to_num(explanations.reshape(len(groups), -1), posinf=0, neginf=0) / norm_bound
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1)
    sums = np.eye(group_count)[groups].T @ np.column_stack([rows, np.full(len(rows), SIZE_WEIGHT)])
    sensitivity = float(np.hypot(1, SIZE_WEIGHT))
    noised = mechanism.release(sums, sensitivity=sensitivity)
    size_std = mechanism.event.noise_multiplier * sensitivity / SIZE_WEIGHT
    return {
        group: (norm_bound * noised[group, :-1] / size).reshape(explanations.shape[1:])
        for group, size in enumerate(noised[:, -1] / SIZE_WEIGHT)
        if size >= max(MIN_ROW_COUNT, MIN_SIZE_STDS * size_std)
    }
