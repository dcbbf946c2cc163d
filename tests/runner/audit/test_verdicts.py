"""The false-alarm rate and the power of an audit's checks, by simulation."""

import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.bounds import MaxGap, MinRatio
from fairveil.models.fairness.checks import WeightedCounts, check_bound
from fairveil.runner.audit.verdicts import check_bounds

(SEX,) = list_attributes("sex", ["F", "M"])


def build_counts(positives, sizes, weights=(1, 1)):
    counts = np.zeros((2, 3, 2))
    counts[:, 2] = np.column_stack([np.subtract(sizes, positives), positives])
    weights = np.reshape(weights, (2, 1, 1))
    return WeightedCounts(counts * weights, counts * weights**2)


def simulate_alarm_rate(bound, sizes, rates, weights=(1, 1), audit_count=200):
    """Return the fraction of 24-month audits that find `bound` violated."""
    rng, verdicts = np.random.default_rng(0), []
    for positives in rng.binomial(sizes, rates, (audit_count, 24, 2)):
        periods = {str(i): build_counts(row, sizes, weights) for i, row in enumerate(positives)}
        overall = build_counts(positives.sum(axis=0), np.multiply(sizes, 24), weights)
        verdicts.append(check_bounds([bound], overall, periods)[0].verdict)
    return np.mean(np.array(verdicts) == "violated")


@pytest.mark.parametrize(
    ("bound", "sizes", "rates", "weights"),
    [
        (MaxGap(SEX, "parity", 0.05), (2000, 2000), (0.3, 0.35), (1, 1)),
        (MinRatio(SEX, "parity", 0.8), (2000, 2000), (0.4, 0.5), (1, 1)),
        (MaxGap(SEX, "parity", 0.05), (7, 3000), (0.5, 0.5), (1, 1)),
        (MinRatio(SEX, "parity", 0.8), (20, 5000), (0.02, 0.02), (1, 1)),
        (MaxGap(SEX, "parity", 0.05), (100, 5000), (0.3, 0.35), (10, 1)),
    ],
    ids=["gap-at-bound", "ratio-at-bound", "small-group", "rare-decision", "weighted-group"],
)
def test_model_within_its_bound_has_few_false_alarms(bound, sizes, rates, weights):
    assert simulate_alarm_rate(bound, sizes, rates, weights) <= 0.07  # 5%, plus sampling error


@pytest.mark.parametrize("bound", [MaxGap(SEX, "parity", 0.05), MinRatio(SEX, "parity", 0.8)])
def test_drift_in_one_period_is_detected(bound):
    rates = np.vstack([np.full((23, 2), 0.4), [0.24, 0.4]])
    assert simulate_alarm_rate(bound, (2000, 2000), rates, audit_count=20) >= 0.9


def test_every_bound_and_period_shares_the_error_rate():
    counts, bounds = build_counts((5, 5), (10, 10)), [MaxGap(SEX, "parity", 0.1)] * 2
    assert check_bounds(bounds, counts, dict.fromkeys("abcd", counts))[0].confidence == 0.995
    assert check_bounds(bounds, counts, {"a": counts})[0].confidence == 0.975


def test_small_group_beside_a_huge_one_gets_its_exact_limit():
    counts = build_counts((7, 1e9), (8, 1e10))
    low, _ = proportion_confint(7, 8, 0.002, method="beta")
    gap, ratio = (check_bound(cls(SEX, "parity", 0.5), counts, 0.002) for cls in (MaxGap, MinRatio))
    assert (gap.low, ratio.high) == pytest.approx((low - 0.1, 0.1 / low), rel=1e-3)
