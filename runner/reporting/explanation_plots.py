"""Plots of explanations, with the configurations side by side."""

from collections.abc import Mapping, Sequence
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fairveil.runner.reporting.style import (
    COLORS,
    Plot,
    get_series_style,
    render_plot,
    use_report_style,
)
from fairveil.tasks.output import Explanation, LocalExplanation

PANELS_PER_PLOT = 3
MAX_COLUMN_COUNT = 10


@use_report_style
def plot_explanations(explanations: Mapping[str, Explanation]) -> list[Plot]:
    """Plot `explanations`, which are keyed by configuration name.

    Every `PANELS_PER_PLOT` configurations share up to three plots: decisions, averages and t-SNE.
    """
    names, plots = list(explanations), []
    for page, first in enumerate(range(0, len(names), PANELS_PER_PLOT), 1):
        shown = {
            fill(name, 30): explanations[name] for name in names[first : first + PANELS_PER_PLOT]
        }
        suffix = f"-{page}" if page > 1 else ""
        for title, field, draw in [
            ("decisions", "examples", _draw_decisions),
            ("averages", "averages", _draw_averages),
            ("t-sne", "embeddings", _draw_embeddings),
        ]:
            if present := {
                name: explanation
                for name, explanation in shown.items()
                if getattr(explanation, field)
            }:
                plots.append(render_plot(title + suffix, *draw(present)))
    return plots


@use_report_style
def plot_decision(example: LocalExplanation, columns: Sequence[str]) -> Plot:
    figure = Figure(figsize=(4.5, 4))
    _draw_example(figure.subplots(), example, columns)
    return render_plot("decision", example.title, figure)


def _draw_example(axes: Axes, example: LocalExplanation, columns: Sequence[str]) -> None:
    axes.set_title(example.title, size=8)
    if example.image is None:
        order = _rank_columns(example.values)[-6:]
        colors = [COLORS[0] if value > 0 else COLORS[5] for value in example.values[order]]
        axes.barh(range(len(order)), example.values[order], color=colors)
        _label_columns(axes, columns, order)
        return
    height, width, _ = example.image.shape
    axes.imshow(example.image)
    overlay = {"cmap": "inferno", "vmin": 0, "vmax": 1, "interpolation": "bilinear"}
    axes.imshow(example.values, extent=(0, width, height, 0), alpha=0.5, **overlay)  # type: ignore[arg-type]
    axes.set(xticks=[], yticks=[])


def _draw_decisions(shown: Mapping[str, Explanation]) -> tuple[str, Figure]:
    count = max(len(explanation.examples) for explanation in shown.values())
    figure = Figure(figsize=(2.7 * len(shown) + 0.5, 2.3 * count + 0.4))
    for panel, (name, explanation) in zip(
        _create_panels(figure, shown), shown.items(), strict=True
    ):
        panel.suptitle(name, size=9, weight="bold")
        grid = panel.subplots(count, 1, squeeze=False)[:, 0]
        for axes, example in zip(grid, explanation.examples, strict=False):
            _draw_example(axes, example, explanation.columns)
    rows = "synthetic rows that describe nobody"
    if any(explanation.has_real_examples for explanation in shown.values()):
        rows = "the first public test row of each group and true label"
    reading = "Bright areas drove the decision (Grad-CAM)."
    if any(explanation.columns for explanation in shown.values()):
        reading = (
            "A bar is how far one of the six strongest columns moved the score from a typical "
            "row's: right toward the positive label, left away from it."
        )
    return f"Single decisions, for {rows}. {reading}", figure


def _draw_averages(shown: Mapping[str, Explanation]) -> tuple[str, Figure]:
    row_count = max(
        1 if explanation.columns else len(explanation.averages) for explanation in shown.values()
    )
    figure = Figure(figsize=(2.7 * len(shown) + 1, max(4, 2.2 * row_count + 0.8)))
    peak = max(
        mean.max() for explanation in shown.values() for mean in explanation.averages.values()
    )
    for panel, (name, explanation) in zip(
        _create_panels(figure, shown), shown.items(), strict=True
    ):
        panel.suptitle(f"{name}\nfro = {explanation.distances['fro']:.3f}", size=9, weight="bold")
        averages = explanation.averages
        if explanation.columns:
            axes, height = panel.subplots(), 0.8 / len(averages)
            order = _rank_columns(np.abs(list(averages.values())).max(axis=0))
            for index, (group, mean) in enumerate(averages.items()):
                positions = np.arange(len(order)) + 0.4 - height * (index + 0.5)
                axes.barh(
                    positions,
                    mean[order],
                    height,
                    color=get_series_style(index)["color"],
                    label=group,
                )
            _label_columns(axes, explanation.columns, order)
            panel.legend(fontsize=7, loc="outside lower center", ncols=2)
            continue
        grid = panel.subplots(len(averages), 1, squeeze=False)[:, 0]
        for axes, (group, mean) in zip(grid, averages.items(), strict=True):
            drawn = axes.imshow(mean, cmap="inferno", vmin=0, vmax=peak)
            axes.set(title=group, xticks=[], yticks=[])
        panel.colorbar(drawn, ax=grid, shrink=0.5)
    caption = (
        "Each group's average explanation: where the model looks, or how far each "
        "column moves the score. fro is the largest distance between two groups' averages; lower "
        "means that the model treats them more alike. A group with too few test rows is omitted."
    )
    if any(explanation.is_noised for explanation in shown.values()):
        caption += " Under ε, the averages carry privacy noise, which raises fro."
    return caption, figure


def _draw_embeddings(shown: Mapping[str, Explanation]) -> tuple[str, Figure]:
    figure = Figure(figsize=(3 * len(shown) + 0.5, 3.9))
    grid = figure.subplots(1, len(shown), squeeze=False)[0]
    for axes, (name, explanation) in zip(grid, shown.items(), strict=True):
        for index, (group, points) in enumerate(explanation.embeddings.items()):
            axes.scatter(
                *points.T, s=4, alpha=0.5, linewidths=0, label=group, **get_series_style(index)
            )
        axes.set_title(f"{name}\nks = {explanation.distances['ks']:.3f}", size=9, weight="bold")
        axes.set(xticks=[], yticks=[])
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=4, markerscale=4)
    return (
        "The model's inner representation of up to 3,000 test rows, flattened by t-SNE so that "
        "similar rows lie together. ks is how far apart the groups lie, from 0 (mixed) to 1."
    ), figure


def _create_panels(figure: Figure, shown: Mapping[str, Explanation]) -> np.ndarray:
    return figure.subfigures(1, len(shown), squeeze=False)[0]


def _rank_columns(values: np.ndarray) -> np.ndarray:
    return np.argsort(np.abs(values))[-MAX_COLUMN_COUNT:]


def _label_columns(axes: Axes, columns: Sequence[str], order: np.ndarray) -> None:
    axes.set_yticks(range(len(order)), [columns[index][:22] for index in order], size=7)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.tick_params(axis="x", labelsize=7)
    axes.locator_params(axis="x", nbins=4)
    axes.set_xlabel("change in score", size=7)
