"""The chart of one model's groups: their rates or mean amounts, with intervals."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fairveil.runner.analysis.disparity import Disparity
from fairveil.runner.analysis.findings import GroupFindings
from fairveil.runner.analysis.task_wording.multiclass import MulticlassWording
from fairveil.runner.analysis.task_wording.regression import RegressionWording
from fairveil.runner.analysis.wording import RATE_TITLES, RateName, shorten_name
from fairveil.runner.reporting.style import (
    PANEL_WIDTH,
    Plot,
    add_legend,
    get_series_style,
    render_panels,
    render_plot,
    use_report_style,
    wrap_label,
)
from fairveil.tasks.output import Evaluation

MAX_GROUP_COUNT, MAX_SERIES_COUNT = 40, 6  # for groups on an axis, and for groups in a legend
_WORST, _OTHER, _SMALL = "#D55E00", "#0072B2", "#777777"
_CLASS_TITLES: dict[RateName, str] = {
    "rate": "How often each class is predicted,\nof all rows",
    "recall": "How often each class is recognized,\nof the rows of that class",
}
_AMOUNT_TITLES = {
    "mean_prediction": "Mean prediction",
    "mean_error": "Mean prediction less the true mean",
    "mae": "Mean absolute error",
}


@use_report_style
def plot_group_rates(evaluation: Evaluation, findings: GroupFindings) -> list[Plot]:
    """Return the panels that compare the groups of `evaluation`, for its task."""
    match wording := findings.wording:
        case MulticlassWording():
            return _plot_classes(evaluation, findings, wording.target.class_names)
        case RegressionWording():
            return _plot_distributions(evaluation, findings, wording) + _plot_means(
                evaluation, findings
            )
    return _plot_selection_rates(evaluation, findings)


def _plot_selection_rates(evaluation: Evaluation, findings: GroupFindings) -> list[Plot]:
    """Return a panel for each rate that some group has."""
    clear = [disparity for disparity in findings.disparities.values() if disparity.is_clear]
    groups, note = _list_axis_groups(evaluation, findings, "positive_rate")
    caption = "Each group's rates, with 95% intervals."
    if clear:
        caption += " An orange diamond marks the group that is worst off."

    def plot_rate(rate: RateName) -> Plot:
        worst_groups = {disparity.worst_group for disparity in clear if disparity.rate == rate}
        figure = _draw_groups(evaluation, findings, groups, rate, worst_groups)
        _format_rate_axis(figure.axes[0])
        rows = wrap_label(f"of {findings.wording.names.describe_rows(rate)}", 48)
        figure.suptitle(f"{RATE_TITLES[rate]},\n{rows}", size=9)
        return render_plot(f"{rate} by group", caption + note, figure)

    return [plot_rate(rate) for rate in RATE_TITLES if _has_figure(evaluation, groups, rate)]


def _plot_means(evaluation: Evaluation, findings: GroupFindings) -> list[Plot]:
    groups, note = _list_axis_groups(evaluation, findings, "mean_prediction")

    def draw_panel(name: str) -> Figure:
        figure = _draw_groups(evaluation, findings, groups, name)
        (axes,) = figure.axes
        if name == "mean_error":
            axes.axvline(0, color="black", lw=0.8)
        _format_amount_axis(axes)
        figure.suptitle(_AMOUNT_TITLES[name], size=9)
        return figure

    names = [name for name in _AMOUNT_TITLES if _has_figure(evaluation, groups, name)]
    caption = f"Each group's means in the amount's unit, with 95% intervals.{note}"
    return render_panels("groups", caption, map(draw_panel, names))


def _plot_classes(
    evaluation: Evaluation, findings: GroupFindings, class_names: Sequence[str]
) -> list[Plot]:
    """Return a panel of the classes' rates and one of their recalls, with a series per group."""
    widest = {rate: findings.comparison.find_widest_disparity(rate) for rate in _CLASS_TITLES}
    groups, note = _select_groups(evaluation, widest.values(), MAX_SERIES_COUNT)

    def draw_panel(rate: RateName) -> Figure:
        height = 0.9 + len(class_names) * (0.1 + 0.05 * len(groups))
        figure = Figure(figsize=(PANEL_WIDTH, height))
        axes, handles = figure.subplots(), {}
        for index, group in enumerate(groups):
            low, values, high = (
                [evaluation.group_rates[group][f"{rate}{end}[{name}]"] for name in class_names]
                for end in ("_low", "", "_high")
            )
            positions = np.arange(len(class_names)) + 0.7 * ((index + 0.5) / len(groups) - 0.5)
            style = get_series_style(index)
            axes.hlines(positions, low, high, color=style["color"], lw=1)
            (handles[group],) = axes.plot(values, positions, ls="", ms=4, clip_on=False, **style)
        if (disparity := widest[rate]) and disparity.gap.value:
            position = disparity.comparison_index
            axes.axhspan(position - 0.5, position + 0.5, color=_WORST, alpha=0.12, lw=0)
        _label_rows(axes, class_names)
        _format_rate_axis(axes)
        figure.suptitle(_CLASS_TITLES[rate], size=9)
        add_legend(figure, handles)
        return figure

    caption = "Each group's rates by class, with 95% intervals. Shading marks the widest gap."
    rates = [
        rate
        for rate in _CLASS_TITLES
        if any(_has_figure(evaluation, groups, f"{rate}[{name}]") for name in class_names)
    ]
    return render_panels("groups", caption + note, map(draw_panel, rates))


def _plot_distributions(
    evaluation: Evaluation, findings: GroupFindings, wording: RegressionWording
) -> list[Plot]:
    """Plot each group's fraction of predictions over each edge, and mark the widest gap."""
    disparity = findings.comparison.find_widest_disparity("exceedance")
    groups, note = _select_groups(evaluation, [disparity], MAX_SERIES_COUNT)
    if not (groups and evaluation.edges):
        return []
    amounts = wording.target.restore_amounts(np.array(evaluation.edges))
    rates, _ = wording.metrics.compute_compared_rates(findings.comparison.counts.weights, "parity")
    figure = Figure(figsize=(PANEL_WIDTH, 2.8))
    axes, handles = figure.subplots(), {}
    for index, group in enumerate(groups):
        values = rates[:, list(evaluation.group_rates).index(group)]
        style = get_series_style(index)
        style["markevery"] = max(1, len(amounts) // 8)
        (handles[group],) = axes.plot(amounts, values, lw=1.2, ms=3, clip_on=False, **style)
    caption = "The share of each group that is predicted over each amount."
    if disparity and disparity.gap.value:
        amount, ends = amounts[disparity.comparison_index], list(disparity.values.values())
        axes.plot([amount, amount], [min(ends), max(ends)], "k_-", lw=1.5)
        caption += (
            f" The black bar is the widest gap, {100 * disparity.gap.value:.1f} points at "
            f"{wording.format_edge(disparity, evaluation)}."
        )
    axes.set(xlabel=wrap_label(f"predicted {wording.names.target or 'amount'}", 40), ylim=(0, 1))
    axes.set_ylabel("share predicted over it")
    axes.yaxis.set_major_formatter(_format_percentage)
    _format_amount_axis(axes)
    add_legend(figure, handles)
    return [render_plot("distributions", caption + note, figure)]


def _select_groups(
    evaluation: Evaluation, disparities: Iterable[Disparity | None], max_count: int
) -> tuple[list[str], str]:
    """Return the groups of `disparities` and then the largest, and a note on any left out."""
    rates = evaluation.group_rates
    named = {group for disparity in filter(None, disparities) for group in disparity.values}
    present = [group for group in rates if rates[group]["rows"]]
    groups = sorted(present, key=lambda group: (group not in named, -rates[group]["rows"]))
    note = f" Only {max_count} of the {len(present)} groups are shown."
    return groups[:max_count], note if len(present) > max_count else ""


def _list_axis_groups(
    evaluation: Evaluation, findings: GroupFindings, name: str
) -> tuple[list[str], str]:
    """Return groups by their descending figure `name`, with the very small last, and a note."""
    clear = (disparity for disparity in findings.disparities.values() if disparity.is_clear)
    groups, note = _select_groups(evaluation, clear, MAX_GROUP_COUNT)
    small_groups = findings.comparison.small_groups
    groups.sort(key=lambda group: (group in small_groups, -evaluation.group_rates[group][name]))
    return groups, (" Hollow gray points are very small groups." if small_groups else "") + note


def _has_figure(evaluation: Evaluation, groups: Sequence[str], name: str) -> bool:
    return not all(math.isnan(evaluation.group_rates[group][name]) for group in groups)


def _draw_groups(
    evaluation: Evaluation,
    findings: GroupFindings,
    groups: Sequence[str],
    name: str,
    worst_groups: Collection[str] = (),
) -> Figure:
    """Draw the figure `name` of each of `groups` as a point with its interval."""
    figure = Figure(figsize=(PANEL_WIDTH, 1 + 0.2 * len(groups)))
    axes, small_groups = figure.subplots(), findings.comparison.small_groups
    for index, group in enumerate(groups):
        color = _WORST if group in worst_groups else _SMALL if group in small_groups else _OTHER
        rates = evaluation.group_rates[group]
        low, value, high = (rates[name + suffix] for suffix in ("_low", "", "_high"))
        axes.plot([low, high], [index, index], color=color, lw=1.2)
        fill_color = "white" if group in small_groups else color
        marker = "D" if group in worst_groups else "o"
        axes.plot(value, index, marker, color=color, mfc=fill_color, ms=5, clip_on=False)
    _label_rows(axes, groups)
    return figure


def _label_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [shorten_name(name, 20) for name in names], size=8)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _format_rate_axis(axes: Axes) -> None:
    axes.set_xlim(0, min(1, max(0.05, axes.get_xlim()[1])))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(_format_percentage)
    axes.grid(alpha=0.25)


def _format_amount_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter("{x:z,.10g}")
    axes.grid(alpha=0.25)


def _format_percentage(value: float, _position: object) -> str:
    return f"{100 * value:g}%"
