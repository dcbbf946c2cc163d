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
from fairveil.runner.reporting.style import (
    COLORS,
    Plot,
    get_series_style,
    render_plot,
    use_report_style,
)

GAP_FIGURES = ("dp_gap", "selection_rate_ratio", "tpr_gap", "fpr_gap", "eo_gap")
OVERALL_FIGURES = ("accuracy", "balanced_accuracy", "precision", "auc", "calibration_error")
VERDICT_STYLES: dict[str, dict[str, Any]] = {
    "holds": {"color": "#0072B2", "marker": "o", "label": "holds"},
    "inconclusive": {"color": "#777777", "marker": "s", "label": "too few rows to tell"},
    "violated": {"color": "#D55E00", "marker": "D", "label": "violated"},
}
_WIDTH, _PANEL_HEIGHT = 10.0, 2.1  # in inches
_LABEL_CHARACTER_COUNT = 100  # the characters of tick labels that fit in `_WIDTH`


@use_report_style
def plot_bounds(bounds: pd.DataFrame) -> list[Plot]:
    """Plot each bounded metric by period, from the table of `bounds.csv`."""
    if bounds.empty or (checks := bounds.dropna(subset="period")).empty:
        return []
    by_bound = checks.groupby("bound", sort=False)
    figure, panels = _create_panels(len(by_bound), 1, list(checks["period"].unique()))
    for axes, (condition, rows) in zip(panels, by_bound, strict=True):
        rows = rows.reset_index(drop=True)
        axes.axhline(rows["limit"][0], color="black", ls="--", lw=1, label="bound")
        for verdict, style in VERDICT_STYLES.items():
            if len(shown := rows[rows["verdict"] == verdict]):
                _draw_series(axes, shown.index.to_numpy(), shown, "value", ("low", "high"), style)
        axes.set_title(str(condition), loc="left", size=10, y=1)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=4, borderaxespad=0)
    caption = (
        f"Each bound by period. Each bar is a {100 * checks['confidence'].iloc[0]:.4g}% interval, "
        "so that all the checks together have at most 5% false alarms."
    )
    return [render_plot("bounds by period", caption, figure)]


@use_report_style
def plot_periods(
    periods: pd.DataFrame, period_groups: pd.DataFrame, attributes: Sequence[Attribute]
) -> list[Plot]:
    """Plot each figure that some period has, from `periods.csv` and `period_groups.csv`."""
    if periods.empty:
        return []
    names = list(periods["period"])
    shown = [name for name in (*GAP_FIGURES, *OVERALL_FIGURES) if periods[name].notna().any()]
    figure, panels = _create_panels(1 + len(shown), 2, names)
    by_group = period_groups.groupby("group", sort=False)
    for index, (group, rows) in enumerate(by_group):
        x, style = _offset_series(names, index, len(by_group)), get_series_style(index)
        interval = ("positive_rate_low", "positive_rate_high")
        _draw_series(panels[0], x, rows, "positive_rate", interval, style | {"label": group})
    for axes, name in zip(panels[1:], shown, strict=True):
        series = attributes if name in GAP_FIGURES else attributes[:1]
        for index, attribute in enumerate(series):
            value, low, high = (attribute.name_metric(name + e) for e in ("", "_low", "_high"))
            x, style = _offset_series(names, index, len(series)), get_series_style(index)
            _draw_series(axes, x, periods, value, (low, high), style | {"label": attribute.name})
    for axes, name in zip(panels, ["positive_rate", *shown], strict=True):
        axes.set_title(name, loc="left", size=10, y=1)
        if 1 < len(axes.lines) <= len(COLORS):
            low_end, high_end = axes.get_ylim()
            legend_height = 0.14 * math.ceil(len(axes.lines) / 3) * (high_end - low_end)
            axes.set_ylim(top=high_end + legend_height)
            labels = [_truncate_label(str(line.get_label()), 24) for line in axes.lines]
            axes.legend(axes.lines, labels, loc="upper left", ncols=3, fontsize=7, borderpad=0)
    caption = "Each figure by period, with its 95% interval. positive_rate is by group."
    if len(by_group) > len(COLORS):
        caption += " The groups are too many for a legend, and period_groups.csv lists them."
    return [render_plot("figures by period", caption, figure)]


def _create_panels(
    panel_count: int, column_count: int, names: Sequence[str]
) -> tuple[Figure, list[Axes]]:
    """Create panels with the periods `names` on their x axes.

    The margins and the titles are fixed, because an automatic layout doubles the time to draw.
    """
    row_count = math.ceil(panel_count / column_count)
    height = _PANEL_HEIGHT * row_count
    figure = Figure(figsize=(_WIDTH, height), layout="none")  # type: ignore[arg-type]
    margins = {"left": 0.06, "right": 0.97, "top": 1 - 0.3 / height, "bottom": 0.35 / height}
    grid = figure.add_gridspec(row_count, column_count, hspace=0.45, wspace=0.16, **margins)
    labels = [_truncate_label(name, 16) for name in names]
    label_width = (2 + max(map(len, labels))) * column_count
    step = math.ceil(len(names) * label_width / _LABEL_CHARACTER_COUNT)
    panels = [figure.add_subplot(grid[index]) for index in range(panel_count)]
    for axes in panels:
        axes.set_xticks(range(0, len(names), step), labels[::step], size=8)
        axes.set_xlim(-0.6, len(names) - 0.4)
        axes.yaxis.set_major_locator(MaxNLocator(4))
    return figure, panels


def _truncate_label(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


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
