"""Which strata each fairness criterion compares."""

from collections.abc import Sequence

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.data import EncodedDataset
from fairveil.models.goals import Criterion, FairnessGoal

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


def validate_strata(
    train: EncodedDataset, goal: FairnessGoal, group_names: Sequence[str], source: str
) -> None:
    """Raise `UserError` if a group has none of the rows that the method's criterion compares."""
    if not (goal.is_fair and goal.criterion):
        return
    counts = np.bincount(train.stratum_ids, minlength=train.stratum_count)
    sizes = (build_comparisons(goal.criterion, train.group_count) @ counts).min(axis=0)
    if not sizes.all():
        raise UserError(
            f"{source}: group {group_names[sizes.argmin()]!r} lacks the training rows that "
            f"`fairness: {goal.criterion}` compares. Use more rows, or merge it with another."
        )
