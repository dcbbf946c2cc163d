"""Explanations of several classes and of an amount, against exact enumeration."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fairveil.models.data import Predictions
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.shifts import LinearTerms, ShiftedPredictor
from fairveil.models.goals import PrivacyGoal
from fairveil.models.nn.mlp import build_mlp
from fairveil.models.nn.network import Network
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.config import IN_MEMORY_PATH, DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.explainability import explainer as explainer_module
from fairveil.tasks.explainability.decisions import explain_file
from fairveil.tasks.explainability.embedding import select_features
from fairveil.tasks.explainability.hybrids import (
    AdditiveBatch,
    PredictedBatch,
    create_batch_factory,
)
from fairveil.tasks.explainability.reasons import NO_AMOUNT_REASON
from fairveil.tasks.explainability.shapley import ShapleyExplainer, draw_samples
from fairveil.tasks.inference import predict_frame
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import extract_labels_and_groups
from fairveil.tasks.trial import TrialOptions
from tests.support.shapley import enumerate_shapley_values
from tests.support.trials import derive_splits, run_method

METHODS = {
    "logistic": ("logistic", {}),
    "laftr with a bound": ("laftr", {"max_gap": 0.1, "encoder": "2x16", "epochs": 10}),
    "boosting": ("boosting", {"max_iter": 20}),
    "boosting with a bound": ("boosting", {"max_iter": 10, "max_gap": 0.1}),
}


def generate_wages(row_count):
    rng = np.random.default_rng(0)
    group, age = rng.integers(2, size=row_count), rng.integers(18, 70, row_count)
    job, hours = rng.choice(["care", "law", "farm"], row_count), rng.normal(36 + 4 * group, 5)
    wage = 9_000 + 300 * age + hours * np.where(job == "law", 700, 500)
    table = {"age": age, "job": job, "hours": hours, "noise": rng.random(row_count)}
    return pd.DataFrame(table).assign(group=group, y=rng.normal(wage, 2_000))


@cache
def create_splits(task):
    frame = generate_wages(3_000)
    if task == "multiclass":
        frame["y"] = pd.qcut(frame["y"], 3, ["low", "middle", "high"]).astype(str)
    data = DataConfig(
        path=IN_MEMORY_PATH, target="y", sensitive="group", task=task, validation_share=0.2
    )
    table = extract_labels_and_groups(load_source(data, frames={"path": frame}), data)
    return derive_splits(table, partition_rows(table, data, 0))


def train_model(task, name, directory, *, explain=False):
    kind, settings = METHODS[name]
    result = run_method(create_splits(task), kind, TrialOptions(explain=explain), **settings)
    for file_name, content in result.model_files.items():
        (directory / file_name).write_bytes(content)
    return load_model(directory), result.output.explanation


def enumerate_values(model, rows):
    """Return the Shapley values of the predicted amount, or of the predicted class's score."""
    sizes = [len(column.feature_names) for column in model.metadata.inputs.columns]

    def enumerate_column(name):
        return enumerate_shapley_values(
            lambda x: model.format_predictions(model.predictor.predict(x))[name].to_numpy(),
            rows,
            model.background,
            np.repeat(np.arange(len(sizes)), sizes),
        )

    if not model.metadata.labels:
        return enumerate_column("prediction")
    by_class = np.array([enumerate_column(f"score_{name}") for name in model.metadata.labels])
    return by_class[model.predictor.predict(rows).decisions, np.arange(len(rows))]


@pytest.fixture(autouse=True)
def limit_explained_rows(monkeypatch):
    monkeypatch.setattr(explainer_module, "MAX_ROW_COUNT", 200)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("task", "unit"), [("multiclass", 1), ("regression", 15_000)])
def test_every_method_agrees_with_exact_enumeration(task, unit, name, tmp_path):
    model, explanation = train_model(task, name, tmp_path, explain=True)
    assert isinstance(model.raw_predictor, ShiftedPredictor) == ("bound" in name)
    rows, groups = create_splits(task).test.features[:30], np.zeros(30, int)
    explainer, expected = ShapleyExplainer(model), enumerate_values(model, rows)
    precise = explainer.compute_values(rows[:5], groups[:5])
    np.testing.assert_allclose(precise, expected[:5], atol=0.02 * unit)
    np.testing.assert_allclose(explainer.estimate_values(rows, groups), expected, atol=0.1 * unit)
    np.testing.assert_allclose(explanation.importances, abs(expected).mean(0), atol=0.05 * unit)

    predictions = model.predictor.predict(rows)
    totals = explainer.compute_base_scores(rows[:5], groups[:5]) + precise.sum(axis=1)
    column = "score" if task == "multiclass" else "prediction"
    np.testing.assert_allclose(totals, model.format_predictions(predictions)[column][:5], 1e-4)

    first = explainer.rank_columns(rows, None, predictions.decisions, 2).columns[:, 0]
    support = expected if task == "multiclass" else abs(expected)
    assert np.mean(first == support.argmax(axis=1)) >= 0.85
    assert {explanation.task, *(example.task for example in explanation.examples)} == {task}
    assert ("ks" in explanation.distances) == (model.network is not None)


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize("sizes", [[], [9, 5]])
@pytest.mark.parametrize("output_count", [2, 3, 16])
def test_a_networks_additive_form_equals_its_predictions(output_count, sizes, is_shifted):
    rng, column_ids = np.random.default_rng(0), np.array([0, 1, 1, 1, 2, 3])
    layers = build_mlp([6, *sizes, output_count], generator=torch.manual_seed(0))
    predictor = Network(nn.Sequential(), layers).to_arrays()
    if is_shifted:
        knots = np.linspace(0.1, 0.9, 16) if output_count == 2 else np.empty(0)
        coefficients = rng.normal(0, 0.02, (len(knots) or output_count, 7))
        predictor = ShiftedPredictor(predictor, LinearTerms(), coefficients, knots)
    rows, background = rng.random((2, 37, 6), np.float32)
    classes = None if output_count == 2 else rng.integers(output_count, size=37)
    additive = create_batch_factory(predictor, DecisionRule(), background, column_ids)(
        rows, None, classes
    )
    assert isinstance(additive, AdditiveBatch)
    pairs = np.indices((37, 4)).reshape(2, -1)[:, 3::5]
    actual, expected = (
        batch.compute_differences(*pairs, draw_samples(4, 37, 10))
        for batch in (
            additive,
            PredictedBatch(predictor, background, column_ids, rows, None, classes),
        )
    )
    assert abs(expected).max() > 0.002
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_an_amounts_reasons_have_their_direction(tmp_path):
    model, _ = train_model("regression", "logistic", tmp_path)
    frame = pd.DataFrame({"age": [19, 69], "job": "law", "hours": 38, "noise": 0.5})
    actual = predict_frame(model, frame, "rows", reason_count=5)
    assert actual["reason_1"].tolist() == [
        "age = 19 (lowers the prediction)",
        "age = 69 (raises the prediction)",
    ]
    assert set(actual["reason_2"]) == {"job = law (raises the prediction)"}
    assert actual["reason_5"].isna().all()
    frame.to_csv(tmp_path / "rows.csv", index=False)
    title = explain_file(model, tmp_path / "rows.csv", 2).title
    assert title == f"row 2\nprediction: {actual['prediction'][1]:,.0f}"


def test_noised_averages_of_an_amount_are_in_its_unit(tmp_path):
    """Check that the clipping norm follows the amount's scale. One of 0.5 would leave nothing."""
    model, exact = train_model("regression", "logistic", tmp_path, explain=True)
    splits, policy = create_splits("regression"), DisclosurePolicy(PrivacyGoal(epsilon=20))
    sums = policy.open_budgets(*splits.count_split_rows()).test.reserve()
    noised = explainer_module.explain_model(model, splits, splits.test, 0, sums, policy)
    assert noised.is_noised
    assert abs(exact.averages["1"]).max() > 700
    np.testing.assert_allclose(noised.averages["1"], exact.averages["1"], atol=600)


def test_a_constant_amount_has_no_reasons(tmp_path):
    model, _ = train_model("regression", "boosting", tmp_path)
    model = replace(model, raw_predictor=replace(model.raw_predictor, trees=np.zeros((0, 2), int)))
    actual = predict_frame(model, generate_wages(5), "rows", reason_count=1)
    assert set(actual["reason_1"]) == {NO_AMOUNT_REASON}


def test_classes_without_scores_are_explained_by_the_indicator_of_the_decision(tmp_path):
    model, _ = train_model("multiclass", "logistic", tmp_path)

    class JobRule:
        def predict(self, features, groups):
            return Predictions(model.metadata.inputs.split_by_column(features)[1].argmax(axis=1))

    jobs = JobRule().predict(model.background, None).decisions
    explainer = ShapleyExplainer(replace(model, raw_predictor=JobRule()))
    expected = np.outer(1 - np.bincount(jobs)[jobs[:6]] / len(jobs), np.eye(4)[1])
    actual = explainer.compute_values(model.background[:6], np.zeros(6, int))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_feature_selection_keeps_what_separates_any_class():
    rng = np.random.default_rng(0)
    labels, points = rng.integers(3, size=300), rng.normal(size=(300, 60)).astype(np.float32)
    points[:, 7:10] += 3 * np.eye(3)[labels]
    kept = select_features(points, labels)
    assert {7, 8, 9} <= set(kept)
    assert len(kept) < 50
