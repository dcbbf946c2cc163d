"""The target of a model, and the strata into which it and the groups divide the rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TargetSpec:
    """A target whose classes are numbered from 0. The last class is the positive one.

    A stratum is a pair of group and class. This type alone knows how strata are numbered.
    """

    class_count: int

    def count_strata(self, group_count: int) -> int:
        """Return the number of strata of `group_count` groups."""
        return self.class_count * group_count

    def get_stratum_ids(self, labels: Any, groups: Any) -> Any:
        """Return each row's stratum, for arrays or tensors of class and group indices."""
        return self.class_count * groups + labels

    def split_stratum_ids(self, stratum_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and the groups of these strata."""
        groups, labels = np.divmod(stratum_ids, self.class_count)
        return labels, groups

    def unstack_strata(self, values: Any) -> Any:
        """Reshape an array or tensor from [stratum, ...] to [group, class, ...]."""
        return values.reshape(-1, self.class_count, *values.shape[1:])

    def select_positive(self, values: np.ndarray) -> np.ndarray:
        """Select the positive class's strata of an array [stratum, ...], by group."""
        return self.unstack_strata(values)[:, -1]

    def count_decisions(
        self,
        stratum_ids: np.ndarray,
        decisions: np.ndarray,
        group_count: int,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the confusion matrices [group, class, decision] of these rows."""
        shape = group_count, self.class_count, self.class_count
        counts = np.bincount(self.class_count * stratum_ids + decisions, weights, np.prod(shape))
        return counts.reshape(shape)


BINARY_TARGET = TargetSpec(class_count=2)
