"""Find the wording of a target."""

from typing import Any

from fairveil.models.target import AmountTarget, MulticlassTarget, Target
from fairveil.runner.analysis.task_wording.base import TaskWording
from fairveil.runner.analysis.task_wording.binary import BinaryWording
from fairveil.runner.analysis.task_wording.multiclass import MulticlassWording
from fairveil.runner.analysis.task_wording.regression import RegressionWording
from fairveil.runner.analysis.wording import TargetNames


def get_task_wording(target: Target, names: TargetNames | None = None) -> TaskWording[Any]:
    """Return the wording of `target`. Only whole sentences need the `names` of its column."""
    names = names or TargetNames()
    match target:
        case MulticlassTarget():
            return MulticlassWording(target, names)
        case AmountTarget():
            return RegressionWording(target, names)
    return BinaryWording(target, names)
