"""Calibration curves: each group's rate of the positive label against its mean score."""

from collections.abc import Mapping
from textwrap import fill

from matplotlib.figure import Figure

from fairveil.runner.reporting.style import Plot, get_series_style, render_plot, use_report_style
from fairveil.tasks.output import Evaluation

MAX_PANEL_COUNT = 3


@use_report_style
def plot_calibration(evaluations: Mapping[str, Evaluation]) -> list[Plot]:
    """Plot the calibration of the first `MAX_PANEL_COUNT` models that have probabilities.

    The result has one plot, or none if no model has probabilities.
    """
    shown = [
        (name, evaluation.calibration_curves)
        for name, evaluation in evaluations.items()
        if evaluation.calibration_curves
    ][:MAX_PANEL_COUNT]
    if not shown:
        return []
    column_count = 2 * len(shown)
    figure = Figure(figsize=(2.8 * len(shown) + 0.8, 3.4 + 0.18 * len(shown[0][1]) / column_count))
    figure.set_layout_engine("constrained")
    for axes, (name, curves) in zip(
        figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True
    ):
        for index, (group, curve) in enumerate(curves.items()):
            axes.plot(*curve.T, lw=1, ms=4, label=group, **get_series_style(index))
        limit = 1.05 * max(curve.max() for curve in curves.values()) or 1
        axes.plot([0, limit], [0, limit], color="gray", ls="--", lw=0.8)
        axes.set(xlabel="mean score", xlim=(0, limit), ylim=(0, limit))
        axes.set_title(fill(name, 30), size=9)
    figure.axes[0].set_ylabel("rate of the positive label")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=column_count)
    caption = (
        "Calibration. Each point is a tenth or more of a group's rows. "
        "On the dashed line, a score is the true probability."
    )
    return [render_plot("calibration", caption, figure)]
