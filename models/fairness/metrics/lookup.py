"""Find the metrics of a target."""

from fairveil.models.fairness.metrics.base import MetricNames, TaskMetrics
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.fairness.metrics.multiclass import MulticlassMetrics
from fairveil.models.fairness.metrics.regression import RegressionMetrics
from fairveil.models.goals import Task
from fairveil.models.target import AmountTarget, MulticlassTarget, Target

METRIC_NAMES: dict[Task, MetricNames] = {
    "binary": BINARY_METRICS.names,
    "multiclass": MulticlassMetrics.names,
    "regression": RegressionMetrics.names,
}


def get_task_metrics(target: Target) -> TaskMetrics:
    """Return the object that counts, releases and measures the predictions of `target`."""
    match target:
        case MulticlassTarget():
            return MulticlassMetrics(target)
        case AmountTarget():
            return RegressionMetrics(target)
    return BINARY_METRICS
