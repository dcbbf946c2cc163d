"""Plug-ins and the user's own model, in studies of several classes and of an amount."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import GammaRegressor, LinearRegression, LogisticRegression
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score, root_mean_squared_error

from fairveil import FairRegressor, FitResult, Predictions
from fairveil.core.errors import UserError
from fairveil.models.external import ExternalPredictor
from fairveil.runner.config.study import create_study
from fairveil.runner.execution.sources import TableSource
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.config import IN_MEMORY_PATH, DataConfig
from fairveil.tasks.existing_model import evaluate_existing_model
from fairveil.tasks.explainability import explainer
from fairveil.tasks.inference import predict_frame
from fairveil.tasks.methods import create_method
from fairveil.tasks.plugins import PluginLoader
from fairveil.tasks.splits.table import load_labeled_table
from fairveil.tasks.trial import TrialOptions, run_trial
from tests.support.populations import generate_earnings, measure_prediction_gap

TARGETS, NUMBERS = {"multiclass": "grade", "regression": "wage"}, ["income", "debt", "hobby"]
CLASSES = ["high", "low", "middle"]
SCORES = {"multiclass": ["p0", "p1", "p2"], "regression": "estimate"}


@cache
def create_frame(task, row_count=5_000, seed=0):
    """Return people with the outputs of a model that was fitted to others."""
    frame, others = generate_earnings(row_count, seed), generate_earnings(1_000, 9)
    frame = frame[[*NUMBERS, "sex", TARGETS[task]]]
    if task == "regression":
        model = LinearRegression().fit(others[NUMBERS], others["wage"])
        return frame.assign(estimate=model.predict(frame[NUMBERS]))
    model = LogisticRegression().fit(others[NUMBERS], others["grade"])
    scores = pd.DataFrame(model.predict_proba(frame[NUMBERS]), columns=SCORES[task])
    return frame.join(scores).assign(estimate=model.predict(frame[NUMBERS]))


def open_source(task, frame=None, **settings):
    frame = create_frame(task) if frame is None else frame
    unused = [name for name in ("estimate", "p0", "p1", "p2") if name in frame]
    common = {"target": TARGETS[task], "sensitive": "sex", "validation_share": 0.25, "drop": unused}
    data = DataConfig(path=IN_MEMORY_PATH, task=task, **common | settings)
    return TableSource(data, load_labeled_table(data, frames={"path": frame}))


def run_method(source, kind, *, explain=False, **settings):
    """Return a trial's result, its splits and the indices of its test rows, as in a study."""
    method = create_method({"kind": kind, **settings}, PluginLoader())
    source.validate_method(method)
    partition = source.partition(method, 0)
    splits = source.encode(partition, source.fit_schema(partition, method), method, 0)
    evaluate = evaluate_existing_model if kind == "existing" else run_trial
    return evaluate(method, splits, TrialOptions(explain=explain)), splits, partition.test


def reload_model(result, directory):
    for name, content in result.model_files.items():
        (directory / name).write_bytes(content)
    return load_model(directory, [__name__] if "Mean" in str(result.output.settings) else [])


def assert_bound_holds(model, task, limit):
    fresh = create_frame(task, 10_000, 1)
    predictions = predict_frame(model, fresh, "rows")["prediction"]
    assert measure_prediction_gap(predictions, fresh["sex"]) < limit
    compute_metric = r2_score if task == "regression" else accuracy_score
    assert compute_metric(fresh[TARGETS[task]], predictions) > 0.65


@pytest.fixture(autouse=True)
def limit_explained_rows(monkeypatch):
    for name in ("MAX_ROW_COUNT", "MAX_PLUGIN_ROW_COUNT", "MAX_NOISED_ROW_COUNT"):
        monkeypatch.setattr(explainer, name, 100)


@pytest.mark.parametrize(
    ("task", "model"), [("multiclass", LogisticRegression()), ("regression", GammaRegressor())]
)
def test_a_reloaded_plugin_predicts_as_scikit_learn_does(task, model, tmp_path):
    """Gamma regression depends on the amount's unit, and refuses the fraction 0."""
    kind, frame = f"sklearn.linear_model:{type(model).__name__}", create_frame(task)
    result, splits, test = run_method(open_source(task), kind, explain=True)
    y = splits.train.amounts if task == "regression" else np.take(CLASSES, splits.train.labels)
    model.fit(splits.train.features.astype(float), y)
    expected = model.predict(splits.test.features.astype(float))
    actual = predict_frame(reload_model(result, tmp_path), frame.iloc[test], "rows")["prediction"]
    assert list(actual) == (pytest.approx(expected) if task == "regression" else list(expected))
    assert result.output.explanation.importances.argmax() == 0


@pytest.mark.parametrize(
    ("task", "name"), [("multiclass", "LogisticRegression"), ("regression", "Ridge")]
)
def test_a_plugin_meets_a_bound(task, name, tmp_path):
    result, *_ = run_method(open_source(task), f"sklearn.linear_model:{name}", max_gap=0.08)
    assert_bound_holds(reload_model(result, tmp_path), task, 0.09)


def test_a_classifier_without_scores_takes_several_classes_but_no_bound(tmp_path):
    source, kind = open_source("multiclass"), "sklearn.svm:LinearSVC"
    assert_bound_holds(reload_model(run_method(source, kind)[0], tmp_path), "multiclass", 1)
    for refused in (kind, f"{__name__}:Untagged"):
        with pytest.raises(UserError, match="max_gap needs scores"):
            run_method(source, refused, max_gap=0.1)


class Untagged:
    """An estimator that inherits nothing, and predicts one training row's label or amount."""

    def fit(self, X, y):
        self.value_ = y[0]

    def predict(self, X):
        return np.full(len(X), self.value_)


@dataclass
class MeanPredictor:
    fraction: float

    def predict(self, features, sensitive_features=None):
        return Predictions(np.zeros(len(features), int), np.full(len(features), self.fraction))


class MeanRegressor(FairRegressor):
    def fit_predictor(self, config, train, context):
        return FitResult(MeanPredictor(float(train.labels.mean())))


@pytest.mark.parametrize("task", TARGETS)
def test_an_estimator_without_tags_takes_any_task(task):
    assert run_method(open_source(task), f"{__name__}:Untagged")[0].output.metrics["dp_gap"] == 0


def test_a_subclass_of_fair_regressor_is_a_plugin(tmp_path):
    result, splits, _ = run_method(open_source("regression"), f"{__name__}:MeanRegressor")
    actual = predict_frame(reload_model(result, tmp_path), create_frame("regression")[:2], "rows")
    np.testing.assert_allclose(actual["prediction"], splits.train.amounts.mean())


def test_a_class_that_a_fold_lacks_gets_no_probability():
    x = np.arange(4.0)[:, None]
    scores = (
        ExternalPredictor(LogisticRegression().fit(x, [0, 0, 2, 2]), 0, (), 3).predict(x).scores
    )
    assert scores.any(axis=0).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("task", "kind", "expected"),
    [
        ("regression", "sklearn.svm:LinearSVC", "is a classifier, and the target has amounts"),
        ("multiclass", "sklearn.svm:SVR", "is a regressor, and the target has several classes"),
        ("multiclass", f"{__name__}:MeanRegressor", "this method needs amounts"),
    ],
)
def test_a_plugin_of_another_task_is_refused(task, kind, expected):
    with pytest.raises(UserError, match=expected):
        run_method(open_source(task), kind)


@pytest.mark.parametrize("key", ["baseline_score", "baseline_prediction"])
def test_an_existing_models_amounts_are_measured_without_clipping(key):
    frame = create_frame("regression")
    frame = frame.assign(estimate=frame["estimate"].mask(frame.index % 50 == 0, 200_000))
    result, _, test = run_method(open_source("regression", frame, **{key: "estimate"}), "existing")
    rows, metrics = frame.iloc[test], result.output.metrics
    assert metrics["rmse"] == pytest.approx(root_mean_squared_error(rows["wage"], rows["estimate"]))
    assert metrics["dp_gap"] == pytest.approx(measure_prediction_gap(rows["estimate"], rows["sex"]))


def test_under_epsilon_an_existing_models_range_is_estimated_and_charged():
    source = open_source("regression", baseline_score="estimate")
    result, splits, _ = run_method(source, "existing", epsilon=8)
    assert splits.schema.target.high not in source.table.labels
    assert splits.schema_cost.column_count == 1
    assert result.progress.ledger.epsilon <= 8
    assert result.output.metrics["r2"] == pytest.approx(0.83, abs=0.15)


def test_under_epsilon_a_perfect_model_has_no_error_beyond_the_range():
    frame = create_frame("regression").assign(estimate=lambda rows: rows["wage"])
    bounds = {"wage": (35_000, 40_000)}
    source = open_source("regression", frame, baseline_score="estimate", bounds=bounds)
    assert run_method(source, "existing", epsilon=8)[0].output.metrics["r2"] > 0.9


@pytest.mark.parametrize(
    "settings",
    [
        {"baseline_prediction": "estimate"},
        {"baseline_score": ["p0", "p1", "p2"]},
        {"baseline_score": {"low": "p1", "middle": "p2", "high": "p0"}},
        {"baseline_score": ["p_low", "p_middle", "p_high"], "baseline_prediction": "estimate"},
    ],
    ids=["classes", "sorted list", "mapping", "named list"],
)
def test_an_existing_models_classes_are_measured_as_by_scikit_learn(settings):
    frame = create_frame("multiclass")
    frame = frame.assign(p_high=frame["p0"], p_low=frame["p1"], p_middle=frame["p2"])
    result, _, test = run_method(open_source("multiclass", frame, **settings), "existing")
    rows, metrics = frame.iloc[test], result.output.metrics
    assert metrics["accuracy"] == pytest.approx(accuracy_score(rows["grade"], rows["estimate"]))
    assert metrics["dp_gap"] == pytest.approx(measure_prediction_gap(rows["estimate"], rows["sex"]))
    auc = roc_auc_score(rows["grade"], rows[SCORES["multiclass"]], multi_class="ovr")
    assert metrics["auc"] == pytest.approx(
        auc if "baseline_score" in settings else np.nan, nan_ok=True
    )


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        ("multiclass", {"baseline_score": "p0"}, "one column for each class"),
        ("multiclass", {"baseline_score": ["p0", "p1"]}, "needs one column of its own"),
        ("multiclass", {"baseline_score": ["p0", "p1", "p1"]}, "needs one column of its own"),
        ("multiclass", {"baseline_score": {1: "p0", 2: "p1", 3: "p2"}}, "needs one column"),
        ("multiclass", {"baseline_score": ["p1", "p2", "p0"]}, "Write a mapping"),
        ("multiclass", {"baseline_prediction": "sex"}, "the known values are 'high'"),
        ("regression", {"baseline_score": ["estimate"]}, "must be one column"),
        ("regression", {"baseline_score": "sex"}, "must be a number"),
        ("regression", {"baseline_score": "debt", "baseline_prediction": "hobby"}, "Remove one"),
    ],
)
def test_invalid_outputs_are_refused(task, settings, expected):
    with pytest.raises(ValueError, match=expected):
        open_source(task, **settings)


@pytest.mark.parametrize("task", TARGETS)
def test_a_study_gives_an_existing_models_predictions_no_threshold(task, tmp_path):
    data = {"path": "a.csv", "task": task, "baseline_prediction": "estimate"}
    study = create_study({"name": "a", "data": data, "method": {"kind": "boosting"}}, {}, tmp_path)
    (existing,) = (c.method for c in study.configurations if c.method.kind == "existing")
    existing.validate_task(task)


@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.parametrize("task", TARGETS)
def test_postprocess_meets_a_bound_and_is_explained(task, epsilon, tmp_path):
    source = open_source(task, baseline_score=SCORES[task])
    result, *_ = run_method(source, "postprocess", explain=True, max_gap=0.08, epsilon=epsilon)
    assert_bound_holds(reload_model(result, tmp_path), task, 0.13 if epsilon else 0.09)
    explanation = result.output.explanation
    assert explanation.importances[len(NUMBERS) :].sum() > 2 * explanation.importances[0]
