"""An audit's main chart: each group's rates of positive decisions, with their intervals."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fairveil.runner.analysis.findings import GroupFindings
from fairveil.runner.analysis.wording import RATE_TITLES, RateName, shorten_name
from fairveil.runner.reporting.style import (
    PANEL_WIDTH,
    Plot,
    render_plot,
    use_report_style,
    wrap_label,
)
from fairveil.tasks.output import Evaluation

MAX_GROUP_COUNT = 40
_WORST, _OTHER, _SMALL = "#D55E00", "#0072B2", "#777777"


@use_report_style
def plot_group_rates(evaluation: Evaluation, findings: GroupFindings) -> list[Plot]:
    """Return a panel for each rate that some group has. The very small groups come last."""
    rates, small_groups = evaluation.group_rates, findings.comparison.small_groups
    clear = [disparity for disparity in findings.disparities.values() if disparity.is_clear]
    named = {group for disparity in clear for group in disparity.values}
    present = [group for group in rates if rates[group]["rows"]]
    groups = sorted(present, key=lambda group: (group not in named, -rates[group]["rows"]))
    groups = sorted(
        groups[:MAX_GROUP_COUNT], key=lambda g: (g in small_groups, -rates[g]["positive_rate"])
    )
    caption = "Each group's rates, with 95% intervals."
    if clear:
        caption += " An orange diamond marks the group that is worst off."
    if small_groups:
        caption += " Hollow gray points are very small groups."
    if len(present) > len(groups):
        caption += f" Only {len(groups)} of the {len(present)} groups are shown."

    def plot_rate(rate: RateName) -> Plot:
        figure = Figure(figsize=(PANEL_WIDTH, 1 + 0.2 * len(groups)))
        axes = figure.subplots()
        worst_groups = {disparity.worst_group for disparity in clear if disparity.rate == rate}
        for index, group in enumerate(groups):
            color = _WORST if group in worst_groups else _SMALL if group in small_groups else _OTHER
            low, value, high = (rates[group][rate + suffix] for suffix in ("_low", "", "_high"))
            axes.plot([low, high], [index, index], color=color, lw=1.2)
            fill_color = "white" if group in small_groups else color
            marker = "D" if group in worst_groups else "o"
            axes.plot(value, index, marker, color=color, mfc=fill_color, ms=5, clip_on=False)
        axes.set_yticks(range(len(groups)), [shorten_name(group, 20) for group in groups], size=8)
        axes.set(xlim=(0, min(1, max(0.05, axes.get_xlim()[1]))), ylim=(len(groups) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        axes.grid(alpha=0.25)
        rows = wrap_label(f"of {findings.names.describe_rows(rate)}", 48)
        figure.suptitle(f"{RATE_TITLES[rate]},\n{rows}", size=9)
        return render_plot(f"{rate} by group", caption, figure)

    return [
        plot_rate(rate)
        for rate in RATE_TITLES
        if not all(math.isnan(rates[group][rate]) for group in groups)
    ]
