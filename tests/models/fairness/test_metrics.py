"""Metrics against fairlearn."""

import numpy as np
import pytest
from fairlearn import metrics as oracle
from hypothesis import given, settings
from hypothesis import strategies as st

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.metrics.binary import BINARY_METRICS, compute_confusion_matrices


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(2, 5))
def test_gaps_match_fairlearn(seed, groups):
    rng = np.random.default_rng(seed)
    y, decisions = rng.integers(0, 2, (2, 400))
    group = rng.integers(0, groups, 400)
    actual = BINARY_METRICS.compute_metrics(
        compute_confusion_matrices(decisions, EncodedDataset(None, y, group, groups))
    )
    for name, function in {
        "dp_gap": oracle.demographic_parity_difference,
        "tpr_gap": oracle.true_positive_rate_difference,
        "fpr_gap": oracle.false_positive_rate_difference,
        "eo_gap": oracle.equalized_odds_difference,
    }.items():
        assert actual[name] == pytest.approx(function(y, decisions, sensitive_features=group))
    mean = oracle.equalized_odds_difference(y, decisions, sensitive_features=group, agg="mean")
    assert actual["eo_gap_sum"] == pytest.approx(2 * mean)


@pytest.mark.parametrize(
    ("labels", "decisions", "expected"),
    [(240, 0, True), (240, 20, True), (240, 990, True), (240, 120, False), (20, 10, False)],
)
def test_collapse_detection(labels, decisions, expected):
    rows = EncodedDataset(None, np.arange(1000) < labels, np.zeros(1000, int), 1)
    assert (
        BINARY_METRICS.is_collapsed(compute_confusion_matrices(np.arange(1000) < decisions, rows))
        is expected
    )
