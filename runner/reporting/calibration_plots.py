"""Calibration curves: each group's rate of the positive label against its mean score."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from fairveil.runner.reporting.style import (
    PANEL_WIDTH,
    Plot,
    add_legend,
    get_series_style,
    render_panels,
    use_report_style,
    wrap_label,
)
from fairveil.tasks.output import Evaluation

MAX_PANEL_COUNT, MAX_GROUP_COUNT = 3, 6


@use_report_style
def plot_calibration(evaluations: Mapping[str, Evaluation]) -> list[Plot]:
    """Return a panel for each of the first `MAX_PANEL_COUNT` models that have probabilities."""
    shown = [pair for pair in evaluations.items() if pair[1].calibration_curves][:MAX_PANEL_COUNT]
    caption = (
        "Calibration. Each point is a tenth or more of a group's rows. "
        "On the dashed line, a score is the true probability."
    )
    if any(len(evaluation.calibration_curves) > MAX_GROUP_COUNT for _, evaluation in shown):
        caption += f" Only the {MAX_GROUP_COUNT} largest groups are shown."
    return render_panels("calibration", caption, [_draw_curves(*pair) for pair in shown])


def _draw_curves(name: str, evaluation: Evaluation) -> Figure:
    curves = evaluation.calibration_curves
    largest = sorted(curves, key=lambda group: -evaluation.group_rates[group]["rows"])
    groups = [group for group in curves if group in largest[:MAX_GROUP_COUNT]]
    figure = Figure(figsize=(PANEL_WIDTH, 2.9))
    axes = figure.subplots()
    for index, group in enumerate(groups):
        axes.plot(*curves[group].T, lw=1, ms=4, **get_series_style(index))
    add_legend(figure, dict(zip(groups, axes.lines, strict=True)))
    limit = 1.05 * max(curves[group].max() for group in groups) or 1
    axes.plot([0, limit], [0, limit], color="gray", ls="--", lw=0.8)
    axes.set(xlabel="mean score", ylabel="rate of the positive label")
    axes.set(xlim=(0, limit), ylim=(0, limit))
    axes.set_title(wrap_label(name, 36), size=9)
    return figure
