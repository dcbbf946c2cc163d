"""Which strata each fairness criterion compares."""

import numpy as np

from fairveil.models.goals import Criterion

GAP_NAMES: dict[Criterion, str] = {"parity": "dp_gap", "opportunity": "tpr_gap", "odds": "eo_gap"}


def build_comparisons(criterion: Criterion, group_count: int, class_count: int = 2) -> np.ndarray:
    """Return a 0/1 array [comparison, group, stratum] of the strata that `criterion` compares.

    Parity compares whole groups, and odds the rows of each label. Opportunity compares the positive
    label's rows or, with more than two classes, those of each class.
    """
    labels = np.eye(class_count, dtype=np.float32)
    if criterion == "parity":
        labels = labels.sum(axis=0, keepdims=True)
    elif criterion == "opportunity" and class_count == 2:
        labels = labels[1:]
    strata = np.einsum("ga,cl->cgal", np.eye(group_count, dtype=np.float32), labels)
    return strata.reshape(len(labels), group_count, -1)
