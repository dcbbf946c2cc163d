"""Which strata each fairness criterion compares."""

import numpy as np

from fairveil.models.goals import Criterion

GAP_NAMES: dict[Criterion, str] = {"parity": "dp_gap", "opportunity": "tpr_gap", "odds": "eo_gap"}
_COMPARED_LABELS = {"parity": [[1, 1]], "opportunity": [[0, 1]], "odds": [[1, 0], [0, 1]]}


def build_comparisons(criterion: Criterion, group_count: int) -> np.ndarray:
    """Return a 0/1 array [comparison, group, stratum] of the strata that `criterion` compares.

    Parity compares whole groups, opportunity their positive rows, and odds both their negative
    and their positive rows.
    """
    labels = np.array(_COMPARED_LABELS[criterion], np.float32)
    strata = np.einsum("ga,cl->cgal", np.eye(group_count, dtype=np.float32), labels)
    return strata.reshape(len(labels), group_count, -1)
