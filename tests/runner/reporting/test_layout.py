"""Reports of awkward input are legible on a laptop, on a phone and in print."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import fairveil
from fairveil.runner.reporting.comparison_plots import _label_points
from fairveil.runner.reporting.style import PRINT_SIZE, render_plot
from tests.support.browser import assert_legible, launch_chromium

NAMES = ["長い名前" * 20, "مجموعة 12", "x" * 90, "<script>alert(1)</script> $a_$"]
GROUPS = [*NAMES, *(f"group {index}" for index in range(28))]
DATA = {"target": "y", "sensitive": "g"}


@pytest.fixture(scope="module")
def page():
    with launch_chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, group_ids = np.random.default_rng(0), np.arange(6400) % len(GROUPS)
    scores = rng.random(6400) * np.where(group_ids < 2, 0.6, 1)
    labels = (rng.random(6400) < scores).astype(int)
    return pd.DataFrame({"g": np.take(GROUPS, group_ids), "x": scores, "y": labels})


@pytest.mark.browser
def test_audit_of_32_groups_with_long_names_is_legible(table, page, tmp_path):
    fairveil.audit(table, **DATA, score="x", max_gap=0.1, out="out")
    assert_legible(page, tmp_path / "out/report.html")
    assert page.get_by_text(NAMES[-1], exact=True).is_visible()
    assert page.locator(".answer").bounding_box()["height"] < 650


@pytest.mark.browser
def test_study_of_a_constant_model_is_legible(table, page, tmp_path):
    study = {"data": DATA, "method": {"kind": "logistic", "threshold": 0.99}, "explain": False}
    fairveil.run(table, study, out="out")
    assert_legible(page, tmp_path / "out/report.html")
    assert "It selects 0.0% of rows" in page.locator(".answer").inner_text()


@pytest.mark.browser
def test_study_in_which_every_trial_failed_has_a_report(table, page, tmp_path):
    method = {"kind": "encrypted", "encryption": "none", "learning_rate": 10, "epochs": 4}
    with pytest.raises(fairveil.StudyError, match="diverged"):
        fairveil.run(table, {"data": DATA, "method": method}, out="out")
    assert_legible(page, tmp_path / "out/report.html")
    answer = page.locator(".answer").inner_text()
    assert ("Every trial failed." in answer, "learning_rate" in answer) == (True, True)


@pytest.mark.parametrize("size", [(3, 3), (12, 3), (3, 14)])
def test_text_of_any_figure_prints_at_8_points_or_more(size):
    figure = Figure(figsize=size)
    figure.subplots().set_xlabel("small", size=5)
    render_plot("name", "", figure)
    scale = min(1, *np.divide(PRINT_SIZE, size))
    assert min(text.get_fontsize() for text in figure.findobj(Text)) * scale >= 8 - 1e-9


def test_labels_of_the_frontier_avoid_the_limit_and_each_other():
    figure = Figure(figsize=(3.5, 3))
    axes = figure.subplots()
    _label_points(figure, [("λ=0.3", (0.47, 0.5)), ("λ=1", (0.46, 0.5))], 0.5)
    first, second = (label.get_window_extent() for label in axes.texts)
    assert max(first.x1, second.x1) < axes.transData.transform((0.5, 0))[0]
    assert not first.overlaps(second)
