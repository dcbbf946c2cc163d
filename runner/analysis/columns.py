"""The metrics that each task's tables and figures show."""

from collections.abc import Iterator
from typing import NamedTuple

from fairveil.models.fairness.bounds import RATIO_NAME
from fairveil.models.fairness.metrics.base import MetricNames
from fairveil.models.fairness.metrics.binary import BinaryMetrics
from fairveil.models.fairness.metrics.multiclass import MulticlassMetrics
from fairveil.models.fairness.metrics.regression import RegressionMetrics
from fairveil.models.goals import Task
from fairveil.tasks.evaluation.scoring import PROBE_METRICS

_ACCURACIES = "balanced_accuracy", "majority_accuracy"


class TaskColumns(NamedTuple):
    """The metrics of one task, for each table or figure that shows some."""

    names: MetricNames
    required: tuple[str, ...]  # the first metrics of `results.csv`
    optional: tuple[str, ...]  # it has these too, even if they are empty for every trial
    tested: tuple[str, ...]  # in `ttests.csv`
    pooled: tuple[str, ...]  # in `pooled.csv`, if a probe measured them
    scores: tuple[str, ...]  # shown after the main metric. The console shows only the first
    second_gap: str  # shown after `dp_gap`
    by_epsilon: tuple[str, ...]  # plotted against ε
    by_group: tuple[str, ...]  # in the report's table of groups
    by_period: tuple[str, ...]  # in an audit's table of periods


def get_interval_names(name: str) -> tuple[str, str]:
    """Return the names of the low and the high end of `name`, as in `dp_gap_low[sex]`."""
    metric, bracket, qualifier = name.partition("[")
    return f"{metric}_low{bracket}{qualifier}", f"{metric}_high{bracket}{qualifier}"


def _list_derived_columns(names: MetricNames, *others: str) -> Iterator[str]:
    """Yield the interval columns of `names` and of `others`, and the validation columns."""
    for name in (*names.intervals, "gap", *others):
        yield from get_interval_names(name)
    yield from (f"validation_{name}" for name in names.validation)


def _list_probe_columns(names: MetricNames) -> list[str]:
    """Return the `probe_*` columns that `run_probes` gives for classes or for an amount."""
    return [f"probe_{name}" for name in names.validation if name in (names.main, *PROBE_METRICS)]


_MAIN_BINARY = "accuracy", "dp_gap", "tpr_gap", "eo_gap", "eo_gap_sum"
_COMBINED = "acc_fair_dp", "acc_fair_eo"
TASK_COLUMNS: dict[Task, TaskColumns] = {
    "binary": TaskColumns(
        BinaryMetrics.names,
        required=(*_MAIN_BINARY, "auc", *_ACCURACIES, RATIO_NAME, "calibration_error"),
        optional=(
            *("positive_rate", "precision", "fpr_gap", *_COMBINED, "delta", "threshold"),
            *_list_derived_columns(BinaryMetrics.names, "auc"),
            *(f"probe_{name}" for name in PROBE_METRICS),
        ),
        tested=(
            *(*_MAIN_BINARY, *_COMBINED, "leak_auc", "fro", "ks"),
            *("balanced_accuracy", "auc", RATIO_NAME),
        ),
        pooled=("dp_gap", "eo_gap_sum", "accuracy", *_COMBINED),
        scores=("auc", "positive_rate", RATIO_NAME),
        second_gap="eo_gap",
        by_epsilon=("accuracy", "dp_gap", "eo_gap_sum", *_COMBINED),
        by_group=(
            *("positive_rate", "accuracy", "precision", "tpr", "fpr"),
            *("auc", "calibration_error"),
        ),
        by_period=("positive_rate", "dp_gap", RATIO_NAME, "eo_gap", "accuracy", "auc"),
    ),
    "multiclass": TaskColumns(
        MulticlassMetrics.names,
        required=("accuracy", "dp_gap", "tpr_gap", "auc", *_ACCURACIES, "calibration_error"),
        optional=(
            *("delta", *_list_derived_columns(MulticlassMetrics.names, "auc")),
            *_list_probe_columns(MulticlassMetrics.names),
        ),
        tested=(*MulticlassMetrics.names.paired, "auc", "leak_auc", "fro", "ks"),
        pooled=MulticlassMetrics.names.validation,
        scores=("auc", "balanced_accuracy"),
        second_gap="tpr_gap",
        by_epsilon=("accuracy", "balanced_accuracy", "dp_gap", "tpr_gap"),
        by_group=("accuracy", "balanced_accuracy", "auc", "calibration_error"),
        by_period=("dp_gap", "tpr_gap", "accuracy", "balanced_accuracy", "auc"),
    ),
    "regression": TaskColumns(
        RegressionMetrics.names,
        required=("r2", "rmse", "mae", "dp_gap", "mean_gap"),
        optional=(
            *("delta", *_list_derived_columns(RegressionMetrics.names)),
            *_list_probe_columns(RegressionMetrics.names),
        ),
        tested=(*RegressionMetrics.names.paired, "leak_auc", "fro", "ks"),
        pooled=RegressionMetrics.names.validation,
        scores=("rmse", "mae"),
        second_gap="mean_gap",
        by_epsilon=("r2", "rmse", "dp_gap", "mean_gap"),
        by_group=("mean_prediction", "mean_amount", "mean_error", "mae", "rmse"),
        by_period=("dp_gap", "mean_gap", "r2", "rmse", "mae"),
    ),
}
