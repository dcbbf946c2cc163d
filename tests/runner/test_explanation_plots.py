"""The figures and the sentence that explain a model."""

import numpy as np
import pytest
from matplotlib.text import Text

from fairveil.runner.reporting import explanation_plots
from fairveil.runner.reporting.explanation_wording import format_contributions
from fairveil.tasks.explainability.summary import compute_region_fractions, describe_main_inputs
from fairveil.tasks.output import Explanation, LocalExplanation

LONG_NAMES = [
    "非常に長いグループの名前がここに入ります",
    "American Indian or Alaska Native & Female & 60+",
]


def create_explanation(importances, groups=("a", "b"), columns=("age", "debt", "job", "town")):
    rng, values = np.random.default_rng(0), np.array(importances, float)
    labels = [f"{column} = 39" for column in columns]
    example = LocalExplanation(
        title="row\ndecision: no", values=-values, labels=labels, base_score=0.3
    )
    return Explanation(
        columns=columns,
        examples=[example] * 3,
        has_real_examples=False,
        is_noised=False,
        importances=values,
        averages=dict.fromkeys(groups, values),
        embeddings={group: rng.normal(size=(20, 2)) for group in groups},
        distances={"fro": 0.1, "ks": 0.2},
    )


def create_image_explanation(groups=("a", "b")):
    attention = np.zeros((7, 7))
    attention[0, 6] = 1
    update = {"columns": [], "examples": [], "importances": None, "embeddings": {}}
    averages = dict.fromkeys(groups, attention)
    return create_explanation([0] * 4).model_copy(update=update | {"averages": averages})


@pytest.fixture
def figures(monkeypatch):
    """Collect the rendered figures, by name."""
    collected, render = {}, explanation_plots.render_plot

    def record_figure(name, caption, figure):
        collected[name] = figure
        return render(name, caption, figure)

    monkeypatch.setattr(explanation_plots, "render_plot", record_figure)
    return collected


def list_texts(figure):
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]


@pytest.mark.parametrize(
    ("importances", "expected"),
    [
        ([0.1, 0.3, 0.05, 0.2], "depend most on “debt”, “town” and “age”, in that order."),
        ([0.001, 0.3, 0, 0], "depend most on “debt”."),
        ([0, 0, 0, 0], "it gives every row the same one."),
    ],
)
def test_sentence_names_the_main_columns(importances, expected):
    assert describe_main_inputs(create_explanation(importances)).endswith(expected)


def test_regions_divide_a_map_by_area():
    np.testing.assert_allclose(compute_region_fractions(np.ones((7, 4))), 1 / 9)
    assert "top right of a photo" in describe_main_inputs(create_image_explanation())


def test_recommended_model_comes_first_and_examples_show_values(figures):
    explanations = {
        "constant": create_explanation([0] * 4),
        "best": create_explanation([1, 3, 0, 2]),
    }
    explanation_plots.plot_explanations(explanations, ["best"])
    texts = {name: [text.get_text() for text in list_texts(f)] for name, f in figures.items()}
    assert {"★ Recommended\nbest", "1. debt", "2. town", "3. age"} <= set(texts["columns"])
    assert {"constant", "No column changes the score."} <= set(texts["columns-2"])
    assert "debt = 39" in texts["decisions"]
    assert [axes.get_title() for axes in figures["t-sne"].axes] == ["a", "b"]


def test_contributions_that_an_earlier_release_stored_are_not_drawn():
    stored = create_explanation([1] * 4).model_copy(update={"importances": None})
    assert [plot.name for plot in explanation_plots.plot_explanations({"a": stored})] == ["t-sne"]
    assert not describe_main_inputs(stored)


@pytest.mark.parametrize("reads_images", [False, True])
def test_long_names_and_32_groups_fit_a_phone_and_a_page(figures, reads_images):
    names = [f"{LONG_NAMES[number % 2]} {number}" for number in range(32)]
    explanation = create_explanation([0.1, 0.2, 0.3, 0.4], names, names[:4])
    explanation = create_image_explanation(names) if reads_images else explanation
    plots = explanation_plots.plot_explanations({names[1] * 3: explanation}, [names[1] * 3])
    assert max(plot.width for plot in plots) <= 358  # a phone of 390 px, less the page's margins
    for name, figure in figures.items():
        assert min(text.get_fontsize() for text in list_texts(figure)) >= 8
        width, height = figure.get_size_inches()
        figure.draw_without_rendering()  # lays it out at the resolution of the next line
        content = figure.get_tightbbox()
        assert -0.01 < content.x0 < content.x1 < width + 0.01, name
        assert -0.01 < content.y0 < content.y1 < height + 0.01 < 9.3


@pytest.mark.parametrize(
    ("task", "scale", "phrase", "expected"),
    [
        ("multiclass", 0.1, "score for the predicted class", {"0.300", "−0.300"}),
        ("regression", 4_000, "predicted amount", {"12,000", "−12,000", "+12,000"}),
    ],
)
def test_plots_say_what_is_explained_in_its_unit(figures, task, scale, phrase, expected):
    explanation = create_explanation(scale * np.array([1, 3, 0, 2]))
    examples = [explanation.examples[0].model_copy(update={"task": task})]
    update = {"task": task, "examples": examples, "embeddings": {}}
    plots = explanation_plots.plot_explanations({"a": explanation.model_copy(update=update)})
    assert all(phrase in plot.caption and "positive" not in plot.caption for plot in plots)
    assert phrase in format_contributions(examples[0])[0]
    assert expected <= {text.get_text() for f in figures.values() for text in list_texts(f)}
