"""Figures that compare configurations."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from fairveil.models.fairness.bounds import RATIO_NAME
from fairveil.models.fairness.metrics.regression import is_amount_metric
from fairveil.runner.analysis.requirements import Recommendation
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.wording import format_metric, shorten_name
from fairveil.runner.config.configurations import format_settings
from fairveil.runner.reporting.style import (
    PANEL_WIDTH,
    Plot,
    add_legend,
    get_series_style,
    ignore_missing_glyphs,
    render_panels,
    use_report_style,
)
from fairveil.runner.storage.records import ConfigurationRecord

MIN_AXIS_SPAN = 0.02  # a score's axis spans at least this, so that near ties look like ties
EPSILON = "method.epsilon"
MAX_SERIES_COUNT = 16
SWEEPS = {"method.max_gap": "≤", "method.fairness_weight": "λ=", EPSILON: "ε="}
# The offsets from a point at which its label is tried, in points.
_LABEL_OFFSETS = [(x, y) for y in (5, -5, 16, -16) for x in (6, -6)]


@use_report_style
def plot_comparisons(results: StudyResults, recommendation: Recommendation) -> list[Plot]:
    """Plot the main score against the gaps and, if the study varies ε, the metrics against ε."""
    plots = plot_frontier(results, recommendation)
    epsilons, series = _list_values(results, EPSILON), _group_into_series(results, EPSILON)
    is_legible = max(len(epsilons), len(series)) <= MAX_SERIES_COUNT
    if EPSILON in results.manifest.configurations[0].varied and is_legible:
        plots += plot_against_epsilon(results, "")
        if f"probe_{results.columns.names.main}" in results.trial_table:
            plots += plot_against_epsilon(results, "probe_")
    return plots


def plot_frontier(results: StudyResults, recommendation: Recommendation) -> list[Plot]:
    """Plot the main score against each gap, with a line through the values of the bound, λ or ε."""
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
    gaps = ["dp_gap", "tpr_gap" if recommendation.gap == "tpr_gap" else results.columns.second_gap]
    if (bounds := recommendation.limits).keys() - {recommendation.gap}:
        gaps = [*bounds] if len(bounds) > 1 else [recommendation.gap, *bounds]

    def draw_panel(gap: str) -> Figure:
        figure = Figure(figsize=(PANEL_WIDTH, 3))
        axes, labels = figure.subplots(), []
        handles: dict[str, object] = {}
        marks: dict[str, object] = {}  # these follow the series in the legend
        for index, (name, members) in enumerate(lines.items()):
            (x, x_error), (y, y_error) = (
                _get_means(results, members, metric) for metric in (gap, recommendation.metric)
            )
            style = {"ls": line_style, "lw": 1, "elinewidth": 0.6, **get_series_style(index)}
            handles[name] = axes.errorbar(x, y, y_error, x_error, ms=5, **style)
            for member, *point in zip(members, x, y, strict=True):
                if member.name == recommendation.name:
                    (marks["recommended"],) = axes.plot(*point, "ko", ms=13, mfc="none")
                value, words = member.varied.get(sweep), []
                if value is not None and len(lines) < 5:
                    words.append(f"{SWEEPS[sweep]}{value:g}")
                if member.name in collapsed and line_style == "-":
                    words.append("collapsed")
                labels.append((" ".join(words), tuple(point)))
        if bound := bounds.get(gap):
            marks["the limit"] = axes.axvline(bound, color="black", ls="--", lw=1)
        _format_frontier_axes(
            axes, gap, recommendation.metric, results.trials[0].wording.axis_names
        )
        add_legend(figure, handles | marks)
        _label_points(figure, labels, bound)
        return figure

    has_repeats = results.manifest.repeats > 1
    interval_note = ", and its bars are 95% intervals over the repeats" if has_repeats else ""
    caption = (
        "Up is more accurate, and left is fairer. Each point is a configuration's mean on the test "
        f"rows{interval_note}."
    )
    return render_panels("accuracy-against-gap", caption, map(draw_panel, gaps))


def _format_frontier_axes(
    axes: Axes, gap: str, score_metric: str, axis_names: Mapping[str, str]
) -> None:
    axes.margins(0.15)
    metric, _, attribute = gap.removesuffix("]").partition("[")
    suffix = f"\nby {shorten_name(attribute, 36)}" if attribute else ""
    if metric == RATIO_NAME:
        axes.set(
            xlabel=f"ratio of selection rates{suffix}", xlim=(1.02, min(axes.get_xlim()[0], 0.7))
        )
    else:
        min_span = 1e-12 if is_amount_metric(metric) else MIN_AXIS_SPAN
        axes.set(
            xlabel=axis_names[metric] + suffix, xlim=(0, max(min_span, 1.12 * axes.dataLim.x1))
        )
    low, high = axes.get_ylim()
    padding = max(0, MIN_AXIS_SPAN - (high - low)) / 2
    axes.set(ylim=(low - padding, high + padding), ylabel=format_metric(score_metric))
    axes.locator_params(nbins=5)
    axes.grid(alpha=0.25)


def _label_points(
    figure: Figure, labels: list[tuple[str, tuple[float, ...]]], limit: float | None
) -> None:
    """Write each label beside its point, clear of the points, the labels and the line at `limit`.

    A label that fits at none of `_LABEL_OFFSETS` is left out.
    """
    labels = [(text, point) for text, point in labels if np.isfinite(point).all()]
    if not any(text for text, _ in labels):
        return
    (axes,) = figure.axes
    with ignore_missing_glyphs():
        figure.draw_without_rendering()
    centers = axes.transData.transform([point for _, point in labels])
    obstacles = [Bbox([center - 3, center + 3]) for center in centers]
    if limit:
        x = axes.transData.transform((limit, 0))[0]
        obstacles.append(Bbox([[x - 1, axes.bbox.y0], [x + 1, axes.bbox.y1]]))
    for text, (x, y) in filter(lambda label: label[0], labels):
        for offset in _LABEL_OFFSETS:
            alignment: dict[str, Any] = {
                "ha": "left" if offset[0] > 0 else "right",
                "va": "bottom" if offset[1] > 0 else "top",
            }
            label = axes.annotate(
                text, (x, y), offset, textcoords="offset points", size=8, **alignment
            )
            box = label.get_window_extent()
            is_inside = axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
            if is_inside and not box.count_overlaps(obstacles):
                obstacles.append(box)
                break
            label.remove()


def plot_against_epsilon(results: StudyResults, prefix: str) -> list[Plot]:
    """Plot each metric at each ε.

    With an empty `prefix`, the metrics are those of the saved model. With "probe_", they are those
    of a probe on its latent representation.
    """
    series = _group_into_series(results, EPSILON)
    baselines = {
        label: series.pop(label)
        for label, (first, *_) in [*series.items()]
        if first.tags.role == "baseline"
    }
    levels = sorted(
        {member.varied[EPSILON] or np.inf for members in series.values() for member in members}
    )
    wording, columns = results.trials[0].wording, results.columns
    metrics = [metric for metric in columns.by_epsilon if prefix + metric in results.trial_table]
    width = 0.8 / max(1, len(series))

    def draw_panel(metric: str) -> Figure:
        figure = Figure(figsize=(PANEL_WIDTH, 2.2))
        axes, drawn_means = figure.subplots(), []
        handles: dict[str, object] = {}
        for index, (label, members) in enumerate(series.items()):
            positions = np.searchsorted(
                levels, [member.varied[EPSILON] or np.inf for member in members]
            )
            means, errors = _get_means(results, members, prefix + metric)
            drawn_means += list(means)
            style = {
                "color": get_series_style(index)["color"],
                "error_kw": {"lw": 0.7, "ecolor": "grey"},
            }
            handles[label] = axes.bar(
                positions - 0.4 + width * (index + 0.5),
                means,
                width,
                yerr=errors,
                **style,
            )
        for label, members in baselines.items():
            (mean, *_), _ = _get_means(results, members, metric)
            handles[f"{label} (baseline)"] = axes.axhline(mean, color="black", ls="--", lw=1)
        heights = pd.Series(drawn_means, dtype=float)
        if (metric == columns.names.main or "acc" in metric) and heights.count():
            axes.set_ylim(heights.min() - 0.03, axes.dataLim.y1 + 0.01)
        else:
            axes.set_ylim(bottom=0)
        axes.set_title(wording.axis_names[metric] + (", of the probe" if prefix else ""), size=9)
        ticks = [f"{level:g}" if level < np.inf else "none" for level in levels]
        axes.set_xticks(range(len(levels)), ticks, rotation=90 if len(levels) > 7 else 0)
        axes.set_xlabel("ε")
        add_legend(figure, handles)
        return figure

    subject = f"a {wording.linear_model_name} on the latent" if prefix else "the saved model"
    intervals = ", with 95% intervals over the repeats" if results.manifest.repeats > 1 else ""
    caption = (
        f"Scores of {subject} against the privacy budget{intervals}. A "
        f"smaller ε is more private. The {format_metric(columns.names.main)} axes do not start at "
        "zero."
    )
    name = f"{prefix.replace('_', '-')}scores-against-epsilon"
    return render_panels(name, caption, map(draw_panel, metrics))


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
            series[_name_series(configuration, other_settings, results)].append(configuration)
    for members in series.values():
        members.sort(
            key=lambda member: np.inf if member.varied.get(sweep) is None else member.varied[sweep]
        )
    return series


def _name_series(
    configuration: ConfigurationRecord, settings: dict[str, Any], results: StudyResults
) -> str:
    """Name a series by its kind and `settings`. It says so if it lacks an ε that others have."""
    name = format_settings({"method.kind": configuration.kind} | settings)
    has_private_series = EPSILON in settings and _list_values(results, EPSILON)
    lacks_epsilon = "epsilon" in configuration.method and settings.get(EPSILON) is None
    return f"{name}, no ε" if has_private_series and lacks_epsilon else name


def _get_means(
    results: StudyResults, members: list[ConfigurationRecord], metric: str
) -> tuple[pd.Series, pd.Series]:
    """Return each member's mean of `metric`, and the half-width of its confidence interval."""
    rows = results.summary[results.summary["metric"] == metric].set_index("configuration")
    rows = rows.reindex([member.name for member in members])
    return rows["mean"], (rows["ci_high"] - rows["mean"]).fillna(0)
