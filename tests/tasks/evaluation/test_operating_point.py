"""Thresholds, selection rates, the ratio bound, calibration and weights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.operating_point import QUANTILE_STEP_COUNT, fit_selection_threshold
from fairveil.models.preprocessing.fitting import SchemaCost
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.inference import predict_table
from tests.support.tables import generate_defaults
from tests.support.trials import load_splits, run_method

HEAD = {"kind": "encrypted", "encryption": "none"}
METHODS = [HEAD, {"kind": "laftr"}, {"kind": "boosting"}, HEAD | {"epsilon": 3}]


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    path = tmp_path_factory.mktemp("defaults") / "t.parquet"
    generate_defaults(40_000).to_parquet(path)
    data = {"target": "defaulted", "sensitive": "group", "drop": ["old_score"]}
    loaded = load_splits(path=path, segments=4, validation_share=0.25, **data)
    return replace(loaded, schema_cost=SchemaCost())


def save_and_load(result, directory):
    for name, content in result.model_files.items():
        (directory / name).write_bytes(content)
    return load_model(directory)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_rare_label_gets_a_balanced_threshold_and_calibrated_scores(splits, method, tmp_path):
    unfair = {} if method["kind"] == "boosting" else {"fairness_weight": 0}
    result = run_method(splits, **method, **unfair)
    metrics = result.output.metrics
    assert metrics["threshold"] == pytest.approx(splits.train.labels.mean(), abs=0.005)
    assert metrics["balanced_accuracy"] > 0.68
    decisions, scores = save_and_load(result, tmp_path).predictor.predict(splits.test.features)
    np.testing.assert_array_equal(decisions, scores > metrics["threshold"])
    assert scores.mean() == pytest.approx(splits.test.labels.mean(), abs=0.01)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_ratio_holds_at_the_selection_rate(splits, method):
    free = run_method(splits, "boosting", selection_rate=0.1).output.metrics
    bounded = run_method(splits, **method, selection_rate=0.1, min_ratio=0.8).output.metrics
    assert free["selection_rate_ratio"] < 0.6
    assert bounded["selection_rate_ratio"] > 0.7
    assert [free["positive_rate"], bounded["positive_rate"]] == pytest.approx([0.1, 0.1], abs=0.015)


def test_threshold_and_selection_rate_exclude_each_other(splits):
    with pytest.raises(UserError, match="Remove one"):
        run_method(splits, "logistic", threshold=0.2, selection_rate=0.1)


@pytest.mark.parametrize("kind", ["logistic", "boosting", "laftr"])
def test_weights_move_the_fit(splits, kind):
    weighted = replace(splits, train=replace(splits.train, weights=1 + 9.0 * splits.train.labels))
    plain, heavy = (
        run_method(dataset, kind, threshold=0.3).output.metrics["positive_rate"]
        for dataset in (splits, weighted)
    )
    assert heavy > 5 * plain


@pytest.mark.parametrize("kind", ["logistic", "boosting"])
def test_reasons_name_the_rows_own_decisive_value(splits, kind, tmp_path):
    model = save_and_load(run_method(splits, kind), tmp_path)
    typical = generate_defaults(500).median(numeric_only=True).to_dict() | {
        "sector": "care",
        "owns_home": "yes",
    }
    rows = pd.DataFrame([typical | {"debt_ratio": 0.9}, typical | {"income": 9000}])
    actual = predict_table(model, model.normalize_frame(rows, "t"), "t", reason_count=2, warn=print)
    assert list(actual["prediction"]) == ["1", "1"]
    assert [reason.removesuffix(".0") for reason in actual["reason_1"]] == [
        "debt_ratio = 0.9",
        "income = 9000",
    ]


@pytest.mark.parametrize(("mean", "std"), [(0.03, 0.003), (0.5, 0.02), (0.5, 0.15)])
def test_private_selection_rate_is_precise_for_any_spread_of_scores(mean, std):
    scores, rates = np.random.default_rng(0).normal(mean, std, 2000), []
    for _ in range(100):
        mechanism = GaussianMechanism(GaussianDpEvent(8, 1, QUANTILE_STEP_COUNT), len(scores))
        rule, _ = fit_selection_threshold(DecisionRule(), scores, None, 0.1, mechanism)
        rates.append(np.mean(scores > rule.raw_threshold))
    assert np.mean(np.abs(np.array(rates) - 0.1)) < 0.013
