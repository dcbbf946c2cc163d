"""Plots of explanations. Each is of one model, and is narrow enough for a phone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from fairveil.models.goals import Task
from fairveil.runner.reporting.explanation_wording import WORDINGS, format_change, format_size
from fairveil.runner.reporting.style import (
    COLORS,
    Plot,
    render_plot,
    use_report_style,
    wrap_label,
)
from fairveil.tasks.explainability.summary import (
    HORIZONTAL_REGIONS,
    VERTICAL_REGIONS,
    compute_region_fractions,
    rank_importances,
)
from fairveil.tasks.explainability.value_labels import format_amount
from fairveil.tasks.output import Explanation, LocalExplanation

# In inches. Each figure fits on an A4 page, so that printing does not shrink its labels.
WIDTH, BAR_HEIGHT, LINE_HEIGHT = 3.55, 0.28, 0.16
FONT_SIZE = 8.5
TITLE_WIDTH, LABEL_WIDTH, PANEL_TITLE_WIDTH = 36, 22, 18  # in characters
MAX_COLUMN_COUNT, MAX_EXAMPLE_COLUMN_COUNT, MAX_AVERAGE_COLUMN_COUNT = 10, 5, 4
EXAMPLES_PER_FIGURE, PANELS_PER_FIGURE, GROUPS_PER_TABLE = 3, 8, 16
POSITIVE_COLOR, NEGATIVE_COLOR, RECOMMENDED_COLOR = COLORS[0], COLORS[5], COLORS[0]

IMPORTANCE_CAPTION = (
    "The columns that matter most. A bar is how far a column moves a row's {quantity} on average, "
    "up or down: its mean absolute Shapley value. {scale}"
)
ATTENTION_CAPTION = (
    "Where the model looks, averaged over each group's photos. Each square is the frame of a "
    "photo, cut into nine regions. Brighter parts drove more of the decisions (Grad-CAM), and a "
    "number is a region's share of that attention. To see the map on a photo of your own, run "
    "“fairveil explain MODEL photo.jpg --out map.png”."
)
GROUP_TABLE_CAPTION = (
    "How far the main columns move each group's {quantity} on average: blue up, red down."
)
FRO_CAPTION = (
    "fro is the largest distance between two groups' averages; lower means that the model treats "
    "them more alike. Privacy noise raises it. A group with too few test rows is omitted."
)
EMBEDDING_CAPTION = (
    "The model's inner representation of up to 3,000 test rows, flattened by t-SNE so that "
    "similar rows lie together. Each square shows one group in blue, over all rows in gray. ks is "
    "how far apart the groups lie, from 0 (mixed) to 1."
)

CaptionedFigures = Iterator[tuple[str, Figure]]


@use_report_style
def plot_explanations(
    explanations: Mapping[str, Explanation], recommended: Sequence[str] = ()
) -> list[Plot]:
    """Plot `explanations`, which are keyed by configuration name.

    The plots are ordered by kind, and the later ones of a kind are numbered from 2. Within a kind,
    the `recommended` configurations come first, and are marked.
    """
    plots, counts = [], defaultdict[str, int](int)
    for kind, draw in [
        ("columns", _draw_importances),
        ("decisions", _draw_examples),
        ("averages", _draw_averages),
        ("t-sne", _draw_embeddings),
    ]:
        for name in dict.fromkeys([*recommended, *explanations]):
            for caption, figure in draw(explanations[name]):
                _add_title(figure, name, is_recommended=name in recommended)
                counts[kind] += 1
                suffix = f"-{counts[kind]}" if counts[kind] > 1 else ""
                plots.append(render_plot(kind + suffix, caption, figure))
    return plots


@use_report_style
def plot_decision(example: LocalExplanation) -> Plot:
    figure = Figure(figsize=(4.5, 4.2))
    axes = figure.subplots()
    if example.image is None:
        _draw_contributions(axes, example, MAX_COLUMN_COUNT)
    else:
        _add_attention_scale(figure, _draw_overlay(axes, example, TITLE_WIDTH), [axes])
    return render_plot("decision", example.title, figure)


def _has_mean_row_baseline(explanation: Explanation) -> bool:
    """Tell whether `explanation` has the misleading contributions of format 1 or 2."""
    return bool(explanation.columns) and explanation.importances is None


def _draw_importances(explanation: Explanation) -> CaptionedFigures:
    if (importances := explanation.importances) is None:
        return
    order = rank_importances(importances)[:MAX_COLUMN_COUNT]
    figure = Figure(figsize=(WIDTH, 0.6 + BAR_HEIGHT * max(2, len(order))))
    axes, labels = figure.subplots(), [explanation.columns[index] for index in order]
    labels = [f"{rank}. {name}" for rank, name in enumerate(labels, 1)]
    wording = WORDINGS[explanation.task]
    _draw_bars(axes, labels, importances[order], explanation.task)
    label = f"mean size of the change in {wording.noun}"
    axes.set_xlabel(label if labels else "", size=FONT_SIZE, loc="right")
    yield IMPORTANCE_CAPTION.format(quantity=wording.quantity, scale=wording.scale), figure


def _draw_examples(explanation: Explanation) -> CaptionedFigures:
    if _has_mean_row_baseline(explanation):
        return
    rows, wording = "synthetic rows that describe nobody", WORDINGS[explanation.task]
    if explanation.has_real_examples:
        rows = f"the first public test {wording.examples}"
    caption = f"Single decisions, for {rows}. "
    if not explanation.columns:
        for examples in batched(explanation.examples, PANELS_PER_FIGURE, strict=False):
            figure, panels = _create_panels(len(examples), 2.0)
            for axes, example in zip(panels, examples, strict=True):
                overlay = _draw_overlay(axes, example, PANEL_TITLE_WIDTH + 4)
            _add_attention_scale(figure, overlay, panels)
            yield caption + "Bright areas drove the decision (Grad-CAM).", figure
        return
    caption += (
        f"A bar is how far a column's value moved the {wording.quantity} from the mean "
        f"{wording.noun} of typical rows: {wording.directions}."
    )
    # Two groups' four examples share two figures evenly.
    per_figure = 2 if explanation.has_real_examples else EXAMPLES_PER_FIGURE
    for examples in batched(explanation.examples, per_figure, strict=False):
        height = len(examples) * (0.95 + BAR_HEIGHT * (MAX_EXAMPLE_COLUMN_COUNT + 1))
        figure = Figure(figsize=(WIDTH, height))
        subfigures = figure.subfigures(len(examples), squeeze=False).ravel()
        for subfigure, example in zip(subfigures, examples, strict=True):
            _draw_contributions(subfigure.subplots(), example, MAX_EXAMPLE_COLUMN_COUNT)
        yield caption, figure


def _draw_averages(explanation: Explanation) -> CaptionedFigures:
    if _has_mean_row_baseline(explanation):
        return
    caption, draw = ATTENTION_CAPTION, _draw_attention_maps
    if explanation.columns:
        caption = GROUP_TABLE_CAPTION.format(quantity=WORDINGS[explanation.task].quantity)
        draw = _draw_group_tables
    for figure in draw(explanation):
        _add_footer(figure, "fro", explanation)
        yield f"{caption} {FRO_CAPTION}", figure


def _draw_group_tables(explanation: Explanation) -> Iterator[Figure]:
    assert explanation.importances is not None
    order = rank_importances(explanation.importances)[:MAX_AVERAGE_COLUMN_COUNT]
    if not (len(order) and explanation.averages):
        return
    limit = max(np.abs(mean[order]).max() for mean in explanation.averages.values()) or 1
    key = [f"{rank}. {explanation.columns[index]}" for rank, index in enumerate(order, 1)]
    for groups in batched(explanation.averages, GROUPS_PER_TABLE, strict=False):
        means = np.array([explanation.averages[group][order] for group in groups])
        labels = [wrap_label(group, PANEL_TITLE_WIDTH) for group in groups]
        row_height = 0.3 + 0.06 * max(label.count("\n") for label in labels)
        figure = Figure(figsize=(WIDTH, 0.35 + row_height * len(groups) + LINE_HEIGHT * len(key)))
        axes = figure.subplots()
        # The wider range keeps every cell light enough for black text.
        axes.imshow(means, cmap="RdBu", vmin=-1.8 * limit, vmax=1.8 * limit, aspect="auto")
        for (row, column), mean in np.ndenumerate(means):
            text = format_change(mean, explanation.task)
            axes.text(column, row, text, ha="center", va="center", size=8)
        axes.set_xticks(range(len(order)), [str(rank + 1) for rank in range(len(order))])
        axes.set_yticks(range(len(groups)), labels)
        axes.tick_params(length=0, labelsize=FONT_SIZE, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)
        lines = "\n".join(wrap_label(line, 26, max_line_count=1) for line in key)
        axes.set_xlabel(lines, size=FONT_SIZE, loc="left", multialignment="left")
        yield figure


def _draw_attention_maps(explanation: Explanation) -> Iterator[Figure]:
    peak = max((mean.max() for mean in explanation.averages.values()), default=0)
    peak = peak if peak > 0 else 1
    for groups in batched(explanation.averages, PANELS_PER_FIGURE, strict=False):
        figure, panels = _create_panels(len(groups), 1.8)
        for index, (axes, group) in enumerate(zip(panels, groups, strict=True)):
            mean = explanation.averages[group]
            image = axes.imshow(mean / peak, cmap="inferno", vmin=0, vmax=1, extent=(0, 3, 3, 0))
            for (row, column), fraction in np.ndenumerate(compute_region_fractions(mean)):
                box = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1}
                text = f"{fraction:.0%}"
                axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=8, bbox=box)
            axes.hlines([1, 2], 0, 3, color="white", linewidth=0.8)
            axes.vlines([1, 2], 0, 3, color="white", linewidth=0.8)
            axes.set_xticks([0.5, 1.5, 2.5], HORIZONTAL_REGIONS)
            axes.set_yticks([0.5, 1.5, 2.5], VERTICAL_REGIONS)
            axes.tick_params(length=0, labelsize=8, labelleft=index % 2 == 0)
            axes.set_title(wrap_label(group, PANEL_TITLE_WIDTH), size=FONT_SIZE)
        _add_attention_scale(figure, image, panels)
        yield figure


def _draw_embeddings(explanation: Explanation) -> CaptionedFigures:
    """Draw each group's points in a panel of its own, so that no group covers another."""
    embeddings = {group: points for group, points in explanation.embeddings.items() if len(points)}
    for groups in batched(embeddings, PANELS_PER_FIGURE, strict=False):
        figure, panels = _create_panels(len(groups), 1.9)
        all_points = np.vstack(list(embeddings.values()))
        for axes, group in zip(panels, groups, strict=True):
            points = embeddings[group]
            axes.plot(*all_points.T, ".", markersize=2, markeredgewidth=0, color="#dddddd")
            size = np.clip(100 / np.sqrt(len(points)), 2, 6)
            axes.plot(*points.T, ".", markersize=size, markeredgewidth=0, color=COLORS[0])
            axes.set_title(wrap_label(group, PANEL_TITLE_WIDTH + 4), size=FONT_SIZE)
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color="#bbbbbb")
        _add_footer(figure, "ks", explanation)
        yield EMBEDDING_CAPTION, figure


def _draw_contributions(axes: Axes, example: LocalExplanation, max_count: int) -> None:
    """Draw the `max_count` largest contributions, and the sum of the others."""
    order, others = np.split(rank_importances(np.abs(example.values)), [max_count])
    labels, values = [example.labels[index] for index in order], example.values[order]
    if len(others):
        labels.append(example.labels[others[0]] if len(others) == 1 else "all other columns")
        values = np.append(values, example.values[others].sum())
    _draw_bars(axes, labels, values, example.task, is_signed=True)
    axes.figure.suptitle(_wrap_title(example, TITLE_WIDTH + 4), size=FONT_SIZE)
    assert example.base_score is not None
    is_amount = example.task == "regression"
    base = format_amount(example.base_score) if is_amount else f"{example.base_score:.2f}"
    label = f"change from a typical {WORDINGS[example.task].noun} of {base}"
    axes.set_xlabel(label, size=FONT_SIZE, loc="right")


def _draw_bars(
    axes: Axes, labels: Sequence[str], values: np.ndarray, task: Task, *, is_signed: bool = False
) -> None:
    """Draw a bar for each of `values`, with its label on the left and its number on the right."""
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    if not labels:
        text = f"No column changes the {WORDINGS[task].noun}."
        axes.text(0.5, 0.5, text, ha="center", size=FONT_SIZE)
        return
    positions = range(len(values))
    axes.barh(positions, values, 0.7, color=np.where(values > 0, POSITIVE_COLOR, NEGATIVE_COLOR))
    axes.axvline(0, color="black", linewidth=0.6, clip_on=False)
    axes.set_yticks(
        positions, [wrap_label(label, LABEL_WIDTH, max_line_count=2) for label in labels]
    )
    axes.set_ylim(len(values) - 0.5, -0.5)
    numbers = axes.secondary_yaxis("right")
    format_value = format_change if is_signed else format_size
    numbers.set_yticks(positions, [format_value(value, task) for value in values])
    numbers.spines[:].set_visible(False)
    for labeled in (axes, numbers):
        labeled.tick_params(length=0, labelsize=FONT_SIZE)


def _draw_overlay(axes: Axes, example: LocalExplanation, title_width: int) -> AxesImage:
    assert example.image is not None
    height, width, _ = example.image.shape
    axes.imshow(example.image)
    axes.set(xticks=[], yticks=[])
    axes.set_title(_wrap_title(example, title_width), size=FONT_SIZE)
    overlay = {"cmap": "inferno", "vmin": 0, "vmax": 1, "interpolation": "bilinear"}
    return axes.imshow(example.values, extent=(0, width, height, 0), alpha=0.5, **overlay)  # type: ignore[arg-type]


def _create_panels(count: int, row_height: float) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` axes, two in a row."""
    row_count = -(-count // 2)
    figure = Figure(figsize=(WIDTH, row_height * row_count))
    grid = figure.add_gridspec(row_count, 2)
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def _add_attention_scale(figure: Figure, image: AxesImage, panels: list[Axes]) -> None:
    figure.set_figheight(figure.get_figheight() + 0.45)
    scale = figure.colorbar(image, ax=panels, location="bottom", shrink=0.7, aspect=25, pad=0.02)
    scale.set_ticks([0, 1], labels=["no attention", "the most"], size=FONT_SIZE)


def _add_title(figure: Figure, name: str, *, is_recommended: bool) -> None:
    title = ("★ Recommended\n" if is_recommended else "") + wrap_label(name, TITLE_WIDTH)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * (1.5 + title.count("\n")))
    color = RECOMMENDED_COLOR if is_recommended else "black"
    figure.suptitle(title, size=9, weight="bold", color=color)


def _add_footer(figure: Figure, metric: str, explanation: Explanation) -> None:
    if not np.isnan(distance := explanation.distances[metric]):
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT)
        note = ", with privacy noise" if explanation.is_noised else ""
        text = format_size(distance, explanation.task) if metric == "fro" else f"{distance:.3f}"
        figure.supxlabel(f"{metric} = {text}{note}", size=FONT_SIZE)


def _wrap_title(example: LocalExplanation, width: int) -> str:
    name, _, decision = example.title.rpartition("\n")
    decision = decision.replace("(score ", "(score\N{NO-BREAK SPACE}")
    return "\n".join(wrap_label(text, width, max_line_count=2) for text in (name, decision))
