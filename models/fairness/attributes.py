"""The sensitive attributes, whose values are crossed into the groups that rows carry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.goals import CROSS


@dataclass(frozen=True)
class Attribute:
    """A partition of the groups: by one sensitive column, or by all of them crossed.

    Attributes:
        name: The column or the threshold, such as `sex`, `age >= 30` or `sex × race`.
        values: The names of its values.
        value_ids: For each group, the index of its value in `values`.
        is_part: Whether it is one of several attributes that are crossed.
    """

    name: str
    values: tuple[str, ...]
    value_ids: tuple[int, ...]
    is_part: bool = False

    @cached_property
    def membership(self) -> np.ndarray:
        """A 0/1 array [value, group]."""
        return np.eye(len(self.values))[list(self.value_ids)].T

    def sum_counts(self, counts: np.ndarray) -> np.ndarray:
        """Add up the counts [..., group, ·, ·] by this attribute's value.

        Any further group, which counts the people who have no group, is left out.
        """
        return np.einsum(
            "vg,...gld->...vld", self.membership, counts[..., : len(self.value_ids), :, :]
        )

    def scale_noise(self, noise_multiplier: float) -> np.ndarray:
        """Return the noise multiplier of each value's counts, which add up its groups' noise."""
        return noise_multiplier * np.sqrt(self.membership.sum(axis=1))

    def name_metric(self, metric: str) -> str:
        """Return the name of `metric` in results: `dp_gap[sex]`, or `dp_gap` for all the groups."""
        return f"{metric}[{self.name}]" if self.is_part else metric


def list_attributes(name: str, group_names: Sequence[str]) -> tuple[Attribute, ...]:
    """Return the attribute that tells all groups apart, and then each that was crossed into it.

    This reads only the names, which are public. Groups that were merged across attributes have
    names of their own, and so give no further attribute.
    """
    whole = Attribute(name, tuple(group_names), tuple(range(len(group_names))))
    part_names, crossed = name.split(CROSS), [group.split(CROSS) for group in group_names]
    if len(part_names) == 1 or any(len(values) != len(part_names) for values in crossed):
        return (whole,)
    parts = []
    for part_name, column in zip(part_names, zip(*crossed, strict=True), strict=True):
        values = tuple(dict.fromkeys(column))
        parts.append(Attribute(part_name, values, tuple(map(values.index, column)), is_part=True))
    return whole, *parts


def compute_attribute_gaps(
    counts: np.ndarray, attributes: Sequence[Attribute], metrics: TaskMetrics
) -> dict[str, float]:
    """Return the task's gaps for each of `attributes` that is crossed with another."""
    return {
        attribute.name_metric(name): value
        for attribute in attributes
        if attribute.is_part
        for name, value in metrics.compute_metrics(attribute.sum_counts(counts)).items()
        if name in metrics.names.gaps
    }
