"""`max_gap`, on generated rows that are many enough for the test gap to be precise."""

import re
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.adjustment import solve_multipliers
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.bounds import resolve_bounds
from fairveil.models.fairness.candidates import Candidate
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.models.fairness.confidence import BoundSystem
from fairveil.models.fairness.counters import DecisionCounts
from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.fairness.intervals import compute_gap_interval
from fairveil.models.goals import FairnessGoal
from fairveil.models.nn.network import Network
from fairveil.models.preprocessing.fitting import SchemaCost
from fairveil.models.preprocessing.schema import Schema, declare_numeric
from fairveil.tasks.evaluation.constraint import evaluate_constraint
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.splits.table import DatasetMetadata
from tests.support.trials import run_method

TAGS = FairnessGoal(criterion="parity", max_gap=0.05)
LAYERS = {"encoder": ["linear", "square"], "classifier": ["linear"]}


def generate_splits(groups, rows=60_000):
    """Generate splits in which each later group has less merit and a feature that reveals it."""
    rng = np.random.default_rng(0)
    group = rng.integers(groups, size=rows)
    merit = rng.normal(size=rows) - 0.7 * group / (groups - 1)
    hints = np.eye(groups)[group] + rng.normal(0, 0.3, (rows, groups))
    x = np.column_stack([merit / 8 + 0.5, hints / 3 + 1 / 3]).clip(0, 1).astype(np.float32)
    table = EncodedDataset(x, (merit + rng.normal(0, 0.6, rows) > -0.3).astype(int), group, groups)
    schema = Schema(columns=tuple(declare_numeric(f"x{n}", 0, 1) for n in range(x.shape[1])))
    parts = (table[part] for part in np.split(np.arange(rows), [rows // 5, rows // 2]))
    return DatasetSplits(
        DatasetMetadata("generated", ("no", "yes"), tuple("abc"[:groups])),
        schema,
        *parts,
        schema_cost=SchemaCost(),
    )


def create_candidate(counts, margin, unadjusted_margin=0.3, supported=0.98, target=1):
    system = BoundSystem(resolve_bounds(TAGS, list_attributes("group", "ab")), 0.9)
    candidate = Candidate(
        None,
        DecisionCounts(counts, counts),
        system,
        0.5,
        supported,
        (supported,),
        target,
        margin,
        None,
    )
    return replace(candidate, unadjusted=replace(candidate, baseline_margin=unadjusted_margin))


def fit_method(splits, kind="encrypted", **settings):
    plaintext = {"encryption": "none"} if kind == "encrypted" else {}
    return run_method(splits, kind, **plaintext, **settings)


@pytest.mark.parametrize("criterion", GAP_NAMES)
@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("kind", ["encrypted", "boosting"])
def test_bound_is_met_at_little_cost(kind, criterion, groups):
    splits, gap = generate_splits(groups), GAP_NAMES[criterion]
    plain = fit_method(splits, fairness_weight=0).output.metrics
    actual = fit_method(splits, kind, fairness=criterion, max_gap=0.04).output.metrics
    assert plain[gap] > 0.08
    assert 0.01 < actual[gap] < 0.055
    assert actual["accuracy"] > plain["accuracy"] - 0.04
    assert actual["gap_low"] <= actual[gap] <= actual["gap_high"]


@pytest.mark.parametrize(
    "settings", [{"kind": "laftr"}, {"kind": "laftr", "epsilon": 3}, {"epsilon": 3}], ids=str
)
def test_bound_is_met_by_laftr_and_under_privacy(settings):
    actual = fit_method(generate_splits(2), max_gap=0.05, **settings)
    assert actual.output.metrics["dp_gap"] < 0.075
    assert actual.output.metrics["accuracy"] > 0.72
    assert bool(actual.progress.ledger and actual.progress.ledger.validation) == (
        "epsilon" in settings
    )


def test_loose_bound_and_test_rows_do_not_change_the_model():
    splits = generate_splits(2, 6000)
    flipped = replace(
        splits,
        test=replace(splits.test, sensitive_features=1 - splits.test.sensitive_features)[:500],
    )
    models = [
        fit_method(rows, **settings).model_files["weights.safetensors"]
        for rows, settings in [
            (splits, {"fairness_weight": 0}),
            (splits, {"max_gap": 0.9}),
            (splits, {"max_gap": 0.05}),
            (flipped, {"max_gap": 0.05}),
        ]
    ]
    plain, loose = (
        Network.from_state(LAYERS, safetensors.torch.load(model))
        .predict(splits.test.features)
        .scores
        for model in models[:2]
    )
    np.testing.assert_allclose(plain, loose, atol=1e-9)
    assert models[1] != models[2] == models[3]


def test_bound_that_only_a_trivial_model_meets_is_missed():
    splits = generate_splits(2, 6000)
    parts = {name: getattr(splits, name) for name in ("train", "validation", "test")}
    infeasible = replace(
        splits, **{name: replace(p, sensitive_features=p.labels) for name, p in parts.items()}
    )
    output = fit_method(infeasible, max_gap=0.01).output
    assert output.constraint_status == "missed"
    assert output.metrics["supported_dp_gap"] > 0.01 or not output.metrics["validation_useful"]


def test_verdict_says_when_the_bound_leaves_no_useful_model():
    counts = np.array([[[3000, 2200], [2200, 2600]]] * 2)
    status, reason = evaluate_constraint(
        create_candidate(counts, 0.04, 0.15), WeightedCounts(counts, counts), TAGS
    )
    assert status == "missed"
    assert re.search("without reading the group.* 0.560, against 0.520 .* 0.670", reason)


def test_rule_is_as_accurate_as_the_best_thresholds_that_read_the_group():
    splits = generate_splits(2)
    actual, test = fit_method(splits, "boosting", max_gap=0.03).output.metrics, splits.test
    rates = np.linspace(0.2, 0.8, 61)[:, None] + np.array([0.5, -0.5]) * actual["dp_gap"]
    merit = test.features[:, 0]
    thresholds = np.array(
        [np.quantile(merit[test.sensitive_features == g], 1 - rates[:, g]) for g in (0, 1)]
    )
    best = (
        ((merit[:, None] > thresholds[test.sensitive_features]) == test.labels[:, None])
        .mean(axis=0)
        .max()
    )
    assert actual["accuracy"] > best - 0.01


@given(st.lists(st.floats(0, 1), min_size=2, max_size=6), st.floats(0.01, 0.5))
def test_multipliers_reduce_independent_rates_to_the_bound(rates, bound):
    rates, family_ids = np.array(rates), np.zeros(len(rates), int)
    moved = rates - solve_multipliers(rates, np.eye(rates.size), 0 * rates + bound / 2, family_ids)
    assert np.ptp(moved) == pytest.approx(min(bound, np.ptp(rates)), abs=3e-3)


def test_interval_covers_the_true_gap():
    rng, rates = np.random.default_rng(0), np.array([0.2, 0.3, 0.25])
    covered = 0
    for positives in rng.binomial(200, rates, (400, 3)):
        counts = np.stack([np.column_stack([200 - positives, positives]), np.zeros((3, 2))], axis=1)
        low, high = compute_gap_interval(counts, "parity")
        covered += low <= 0.1 <= high
    assert 380 <= covered < 400


@pytest.mark.parametrize(
    ("rates", "factors", "expected"),
    [
        ((0.3, 0.31), (0.98, 1), "met: it holds on new rows with 90% confidence"),
        ((0.3, 0.355), (0.98, 1), "unclear: .* past it within the error"),
        ((0.3, 0.5), (0.98, 1), "missed: the test rows contradict it"),
        ((0.3, 0.31), (1.5, 1.6), "unclear: the rows are too few .* is dp_gap ≤ 0.075"),
        ((0.3, 0.5), (1.5, 1.6), "missed: the rows are too few"),
        ((0, 0), (0.98, 1), "missed: nearly everyone"),
        ((0.1, 0.1), (0.98, 1), "missed: it does no better"),
    ],
)
def test_constraint_status(rates, factors, expected):
    skill = 0.2 * (rates[0] > 0.2)
    by_label = [[[1 - rate - s, rate + s] for s in (-skill, skill)] for rate in rates]
    candidate = create_candidate(np.array([[[8, 2], [2, 8]]] * 2), 0.3, 0.3, *factors)
    counts = 5000 * np.array(by_label)
    actual = evaluate_constraint(candidate, WeightedCounts(counts, counts), TAGS)
    assert re.match(expected, ": ".join(actual))
