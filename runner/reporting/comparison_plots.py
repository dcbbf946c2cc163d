"""Figures that compare configurations."""

from collections import defaultdict
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fairveil.models.fairness.bounds import RATIO_NAME
from fairveil.runner.analysis.requirements import Recommendation
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.config.configurations import format_settings
from fairveil.runner.reporting.style import Plot, get_series_style, render_plot, use_report_style
from fairveil.runner.storage.records import ConfigurationRecord

AXIS_NAMES = {
    "accuracy": "accuracy",
    "dp_gap": "parity gap (dp_gap, ΔDP)",
    "tpr_gap": "opportunity gap (tpr_gap)",
    "eo_gap": "odds gap (eo_gap)",
    "eo_gap_sum": "TPR gap + FPR gap (ΔEOD)",
    "acc_fair_dp": "accuracy / (1 + ΔDP)",
    "acc_fair_eo": "accuracy / (1 + ΔEOD)",
}
MIN_AXIS_SPAN = 0.02  # the accuracy axis spans at least this, so that near ties look like ties
EPSILON = "method.epsilon"
MAX_SERIES_COUNT = 16
SWEEPS = {"method.max_gap": "≤", "method.fairness_weight": "λ=", EPSILON: "ε="}


@use_report_style
def plot_comparisons(results: StudyResults, recommendation: Recommendation) -> list[Plot]:
    plots = [plot_frontier(results, recommendation)]
    is_legible = (
        len(_list_values(results, EPSILON))
        <= MAX_SERIES_COUNT
        >= len(_group_into_series(results, EPSILON))
    )
    if EPSILON in results.manifest.configurations[0].varied and is_legible:
        plots.append(plot_against_epsilon(results, ""))
        if "probe_accuracy" in results.trial_table:
            plots.append(plot_against_epsilon(results, "probe_"))
    return plots


def plot_frontier(results: StudyResults, recommendation: Recommendation) -> Plot:
    """Plot accuracy against each gap, with a line through the values of the bound, λ or ε."""
    sweep = next((key for key in SWEEPS if len(_list_values(results, key)) > 1), EPSILON)
    lines, line_style = _group_into_series(results, sweep), "-"
    if len(lines) > MAX_SERIES_COUNT:  # as in a search: one series of points for each kind
        members = [member for series in lines.values() for member in series]
        lines = {
            kind: [member for member in members if member.kind == kind]
            for kind in dict.fromkeys(member.kind for member in members)
        }
        sweep, line_style = "", "none"
    collapsed = set(
        results.trial_table.loc[results.trial_table["collapsed"].eq(True), "configuration"]
    )
    gaps = ["dp_gap", "tpr_gap" if recommendation.gap == "tpr_gap" else "eo_gap"]
    if (bounds := recommendation.limits).keys() - {recommendation.gap}:
        gaps = [*bounds] if len(bounds) > 1 else [recommendation.gap, *bounds]
    figure = Figure(figsize=(7.5, 4 + 0.1 * len(lines)))
    for axes, gap in zip(figure.subplots(1, len(gaps), sharey=True), gaps, strict=True):
        for index, (label, members) in enumerate(lines.items()):
            (x, x_error), (y, y_error) = (
                _get_means(results, members, metric) for metric in (gap, recommendation.metric)
            )
            axes.errorbar(
                x,
                y,
                y_error,
                x_error,
                label=label,
                ls=line_style,
                lw=1,
                elinewidth=0.6,
                **get_series_style(index),
            )
            for member, *point in zip(members, x, y, strict=True):
                if member.name == recommendation.name:
                    axes.plot(*point, "o", ms=16, mfc="none", mec="black", label="recommended")
                value = member.varied.get(sweep)
                annotations = (
                    [f"{SWEEPS[sweep]}{value:g}"] if value is not None and len(lines) < 5 else []
                )
                if member.name in collapsed and line_style == "-":
                    annotations.append("collapsed")
                if not annotations:
                    continue
                axes.annotate(
                    " ".join(annotations), point, (5, 5), textcoords="offset points", size=8
                )
        if bound := bounds.get(gap):
            axes.axvline(bound, color="black", ls="--", lw=1, label="the bound")
        axes.margins(0.12)
        metric, _, attribute = gap.removesuffix("]").partition("[")
        suffix = f", by {attribute}" if attribute else ""
        if metric == RATIO_NAME:
            axes.set(
                xlabel=f"ratio of selection rates{suffix}",
                xlim=(1.02, min(axes.get_xlim()[0], 0.7)),
            )
        else:
            axes.set(xlabel=AXIS_NAMES[metric] + suffix, xlim=(0, None))
        axes.grid(alpha=0.25)
    low, high = figure.axes[0].get_ylim()
    padding = max(0, MIN_AXIS_SPAN - (high - low)) / 2
    figure.axes[0].set_ylim(low - padding, high + padding)
    figure.axes[0].set_ylabel(recommendation.metric.replace("_", " "))
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handles.values(),
        [fill(label, 48) for label in handles],
        loc="outside lower center",
        ncols=2,
    )
    has_repeats = results.manifest.repeats > 1
    interval_note = ", and its bars are 95% intervals over the repeats" if has_repeats else ""
    caption = (
        "Up is more accurate, and left is fairer. Each point is a configuration's mean on the test "
        f"rows{interval_note}."
    )
    return render_plot("accuracy-against-gap", caption, figure)


def plot_against_epsilon(results: StudyResults, prefix: str) -> Plot:
    """Plot each metric at each ε.

    With an empty `prefix`, the metrics are those of the saved model. With "probe_", they are those
    of a logistic regression on its latent representation.
    """
    series = _group_into_series(results, EPSILON)
    baselines = [
        series.pop(label)
        for label, (first, *_) in [*series.items()]
        if first.tags.role == "baseline"
    ]
    levels = sorted(
        {member.varied[EPSILON] or np.inf for members in series.values() for member in members}
    )
    metrics = [metric for metric in AXIS_NAMES if metric not in ("eo_gap", "tpr_gap")]
    figure, width = Figure(figsize=(7.5, 8.5 + 0.1 * len(series))), 0.8 / max(1, len(series))
    for axes, metric in zip(figure.subplots(len(metrics), sharex=True), metrics, strict=True):
        for index, (label, members) in enumerate(series.items()):
            positions = np.searchsorted(
                levels, [member.varied[EPSILON] or np.inf for member in members]
            )
            means, errors = _get_means(results, members, prefix + metric)
            style = {
                "color": get_series_style(index)["color"],
                "error_kw": {"lw": 0.7, "ecolor": "grey"},
            }
            axes.bar(
                positions - 0.4 + width * (index + 0.5),
                means,
                width,
                yerr=errors,
                label=label,
                **style,
            )
        for members in baselines:
            (mean, *_), _ = _get_means(results, members, metric)
            axes.axhline(mean, color="black", ls="--", lw=1, label="unfair baseline")
        heights = pd.Series([bar.get_height() for bar in axes.patches], dtype=float)
        if metric.startswith("acc") and heights.count():
            axes.set_ylim(heights.min() - 0.03, axes.dataLim.y1 + 0.01)
        else:
            axes.set_ylim(bottom=0)
        axes.set_ylabel(AXIS_NAMES[metric])
    axes.set_xticks(
        range(len(levels)),
        [f"ε = {level:g}" if level < np.inf else "no privacy" for level in levels],
    )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    subject = "a logistic regression on the latent" if prefix else "the saved model"
    figure.suptitle(f"Scores of {subject}, on {results.trials[0].dataset.name}")
    caption = (
        f"Scores of {subject} against the privacy budget, with 95% intervals over the repeats. A "
        "smaller ε is more private. The accuracy axes do not start at zero."
    )
    return render_plot(f"{prefix.replace('_', '-')}scores-against-epsilon", caption, figure)


def _list_values(results: StudyResults, key: str) -> set[float]:
    """Return the values that the study gives `key`, or none if one is a mapping of bounds."""
    values = [record.varied.get(key) for record in results.manifest.configurations]
    has_mapping = any(isinstance(value, dict) for value in values)
    return set() if has_mapping else {value for value in values if value is not None}


def _group_into_series(results: StudyResults, sweep: str) -> dict[str, list[ConfigurationRecord]]:
    """Group the configurations that have results by all varied keys except `sweep`."""
    series, finished = defaultdict(list), set(results.summary["configuration"])
    for configuration in results.manifest.configurations:
        if configuration.name in finished:
            other_settings = {
                key: value for key, value in configuration.varied.items() if key != sweep
            }
            series[format_settings(other_settings) or configuration.kind].append(configuration)
    for members in series.values():
        members.sort(
            key=lambda member: np.inf if member.varied.get(sweep) is None else member.varied[sweep]
        )
    return series


def _get_means(
    results: StudyResults, members: list[ConfigurationRecord], metric: str
) -> tuple[pd.Series, pd.Series]:
    """Return each member's mean of `metric`, and the half-width of its confidence interval."""
    rows = results.summary[results.summary["metric"] == metric].set_index("configuration")
    rows = rows.reindex([member.name for member in members])
    return rows["mean"], (rows["ci_high"] - rows["mean"]).fillna(0)
