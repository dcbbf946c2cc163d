"""The tables of one model's groups, which a study's report and an audit's share."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from fairveil.models.fairness.metrics.regression import is_amount_metric
from fairveil.models.target import BINARY_TARGET, MulticlassTarget, Target
from fairveil.runner.analysis.columns import get_interval_names
from fairveil.runner.analysis.task_wording.lookup import get_task_wording
from fairveil.tasks.output import Evaluation


def format_groups(evaluation: Evaluation) -> pd.DataFrame:
    """Return a table of text, with a row for each group and the figures of the task."""
    target = evaluation.target
    names = get_task_wording(target).columns.by_group
    table = pd.DataFrame(
        {"group": row["group"], "rows": f"{row['rows']:,}"}
        | {name: format_with_interval(row, name, target) for name in names if name in row}
        for row in evaluation.list_group_rows()
    ).fillna("")
    return drop_empty_columns(table)


def format_classes(evaluation: Evaluation) -> pd.DataFrame:
    """Return each group's rate and recall of each class. It is empty for the other tasks."""
    target = evaluation.target
    table = pd.DataFrame(
        {"class": class_name, "group": group}
        | {
            title: format_with_interval(rates, f"{name}[{class_name}]")
            for name, title in [("rate", "class rate"), ("recall", "recall")]
        }
        for class_name in (target.class_names if isinstance(target, MulticlassTarget) else ())
        for group, rates in evaluation.group_rates.items()
        if rates["rows"]
    )
    return drop_empty_columns(table)


def format_with_interval(
    figures: Mapping[Any, float], name: str, target: Target = BINARY_TARGET
) -> str:
    """Format the figure `name`, with its interval if `figures` has one. NaN gives an empty string.

    An amount's figures need its `target`, which sets their number of decimals.
    """
    if math.isnan(figures[name]):
        return ""
    keys, wording = (name, *get_interval_names(name)), get_task_wording(target)
    value, *ends = (wording.format_figure(name, figures[key]) for key in keys if key in figures)
    return value + (f" ({' to '.join(ends)})" if ends else "")


def format_amount_columns(table: pd.DataFrame, target: Target) -> pd.DataFrame:
    """Return `table` with its columns in the amount's unit as text, to the decimals of `target`."""
    wording = get_task_wording(target)
    return table.assign(
        **{
            name: ["" if pd.isna(x) else wording.format_figure(name, x) for x in table[name]]
            for name in filter(is_amount_metric, table.columns)
        }
    )


def drop_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, table.ne("").any()]
