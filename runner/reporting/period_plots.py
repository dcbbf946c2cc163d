"""Plot an audit's figures by period, with their intervals and bounds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fairveil.models.fairness.attributes import Attribute
from fairveil.runner.analysis.columns import get_interval_names
from fairveil.runner.analysis.task_wording.base import TaskWording
from fairveil.runner.analysis.wording import shorten_name
from fairveil.runner.reporting.style import (
    COLORS,
    PANEL_WIDTH,
    Plot,
    add_legend,
    get_series_style,
    render_panels,
    use_report_style,
    wrap_label,
)

GAP_FIGURES = ("dp_gap", "selection_rate_ratio", "tpr_gap", "fpr_gap", "eo_gap", "mean_gap")
OVERALL_FIGURES = (
    *("accuracy", "balanced_accuracy", "precision", "auc", "calibration_error"),
    *("r2", "rmse", "mae"),
)
VERDICT_STYLES: dict[str, dict[str, Any]] = {
    "holds": {"color": "#0072B2", "marker": "o", "label": "holds"},
    "inconclusive": {"color": "#777777", "marker": "s", "label": "too few rows to tell"},
    "violated": {"color": "#D55E00", "marker": "D", "label": "violated"},
}
_PANEL_HEIGHT = 2.0  # in inches
_LABEL_CHARACTER_COUNT = 40  # the characters of tick labels that fit in a panel


@use_report_style
def plot_bounds(bounds: pd.DataFrame) -> list[Plot]:
    """Plot each bounded metric by period, from the table of `bounds.csv`."""
    if bounds.empty or (checks := bounds.dropna(subset="period")).empty:
        return []
    figures, names = [], list(checks["period"].unique())
    for condition, rows in checks.groupby("bound", sort=False):
        figure, axes = _create_panel(str(condition), names)
        rows = rows.reset_index(drop=True)
        axes.axhline(rows["limit"][0], color="black", ls="--", lw=1, label="the limit")
        for verdict, style in VERDICT_STYLES.items():
            if len(shown := rows[rows["verdict"] == verdict]):
                _draw_series(axes, shown.index.to_numpy(), shown, "value", ("low", "high"), style)
        add_legend(figure, {str(line.get_label()): line for line in axes.lines})
        figures.append(figure)
    caption = (
        f"Each bound by period. Each bar is a {100 * checks['confidence'].iloc[0]:.4g}% interval, "
        "so that all the checks together have at most 5% false alarms."
    )
    return render_panels("bounds by period", caption, figures)


@use_report_style
def plot_periods(
    periods: pd.DataFrame,
    period_groups: pd.DataFrame,
    attributes: Sequence[Attribute],
    wording: TaskWording[Any],
) -> list[Plot]:
    """Plot each figure that some period has, from `periods.csv` and `period_groups.csv`."""
    if periods.empty:
        return []
    names = list(periods["period"])
    shown = _list_defined(periods, (*GAP_FIGURES, *OVERALL_FIGURES))
    group_figures = _list_defined(period_groups, wording.list_period_group_figures())
    figures, panels = zip(
        *(_create_panel(title, names) for title in [*group_figures, *shown]), strict=True
    )
    by_group = period_groups.groupby("group", sort=False)
    for axes, name in zip(panels, group_figures, strict=False):
        for index, (group, rows) in enumerate(by_group):
            x, style = _offset_series(names, index, len(by_group)), get_series_style(index)
            _draw_series(axes, x, rows, name, get_interval_names(name), style | {"label": group})
    for axes, name in zip(panels[len(group_figures) :], shown, strict=True):
        series = attributes if name in GAP_FIGURES else attributes[:1]
        for index, attribute in enumerate(series):
            column = attribute.name_metric(name)
            x, style = _offset_series(names, index, len(series)), get_series_style(index)
            style |= {"label": attribute.name}
            _draw_series(axes, x, periods, column, get_interval_names(column), style)
    for figure, axes in zip(figures, panels, strict=True):
        if 1 < len(axes.lines) <= len(COLORS):
            add_legend(figure, {str(line.get_label()): line for line in axes.lines})
    caption = f"Each figure by period, with its 95% interval. {wording.period_group_note}"
    if len(by_group) > len(COLORS):
        caption += " The groups are too many for a legend, and period_groups.csv lists them."
    return render_panels("figures by period", caption, figures)


def _list_defined(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in table and table[name].notna().any()]


def _create_panel(title: str, names: Sequence[str]) -> tuple[Figure, Axes]:
    """Create a panel with the periods `names` on its x axis."""
    figure = Figure(figsize=(PANEL_WIDTH, _PANEL_HEIGHT))
    axes = figure.subplots()
    labels = [shorten_name(name, 14) for name in names]
    step = math.ceil(len(names) * (2 + max(map(len, labels))) / _LABEL_CHARACTER_COUNT)
    axes.set_xticks(range(0, len(names), step), labels[::step], size=8)
    axes.set_xlim(-0.6, len(names) - 0.4)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.set_title(wrap_label(title, 40), loc="left", size=9, y=1)
    return figure, axes


def _offset_series(names: Sequence[str], index: int, series_count: int) -> np.ndarray:
    """Return the x coordinates of series `index`, shifted so that the intervals do not overlap."""
    return np.arange(len(names)) + 0.6 * ((index + 0.5) / series_count - 0.5)


def _draw_series(
    axes: Axes,
    x: np.ndarray,
    table: pd.DataFrame,
    column: str,
    interval_columns: tuple[str, str],
    style: dict[str, Any],
) -> None:
    if interval_columns[0] in table:
        axes.vlines(x, *(table[name] for name in interval_columns), color=style["color"], lw=0.9)
    axes.plot(x, table[column], ls="", ms=3.5, **style)
