"""Attributes, bounds and their intervals, against fairlearn and against simulated coverage."""

import fairlearn.metrics as fair
import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.models.fairness.attributes import compute_attribute_gaps, list_attributes
from fairveil.models.fairness.bounds import BoundCheck, MaxGap, MinRatio, resolve_bounds
from fairveil.models.fairness.metrics.binary import BINARY_METRICS, COUNT_ENCODING
from fairveil.models.goals import FairnessGoal

GROUP_NAMES = [f"{sex} × {race}" for sex in "FM" for race in "abc"]
ATTRIBUTES = list_attributes("sex × race", GROUP_NAMES)
ORACLES = {
    "dp_gap": fair.demographic_parity_difference,
    "tpr_gap": fair.true_positive_rate_difference,
    "fpr_gap": fair.false_positive_rate_difference,
    "eo_gap": fair.equalized_odds_difference,
    "selection_rate_ratio": fair.demographic_parity_ratio,
}


@pytest.fixture(scope="module")
def sample():
    """Return rows, and their confusion matrices."""
    rng = np.random.default_rng(0)
    group_ids, labels = rng.integers(0, 6, 2000), rng.integers(0, 2, 2000)
    decisions = (rng.random(2000) < 0.2 + 0.06 * group_ids + 0.3 * labels).astype(int)
    counts = np.zeros((6, 2, 2))
    np.add.at(counts, (group_ids, labels, decisions), 1)
    rows = {"sex": group_ids // 3, "race": group_ids % 3, "sex × race": group_ids}
    return pd.DataFrame(rows | {"label": labels, "decision": decisions}), counts


def compute_expected(rows, metric, attribute):
    return ORACLES[metric](rows["label"], rows["decision"], sensitive_features=rows[attribute])


def test_each_attributes_gaps_equal_fairlearns(sample):
    rows, counts = sample
    expected = {
        f"{metric}[{name}]": compute_expected(rows, metric, name)
        for metric in ORACLES
        for name in ("sex", "race")
    }
    assert compute_attribute_gaps(counts, ATTRIBUTES, BINARY_METRICS) == pytest.approx(expected)
    with_ungrouped = np.concatenate([counts, np.full((1, 2, 2), 500)])
    assert compute_attribute_gaps(with_ungrouped, ATTRIBUTES, BINARY_METRICS) == pytest.approx(
        expected
    )


def test_groups_merged_across_attributes_give_no_further_attribute():
    assert [a.name for a in list_attributes("sex × race", ["F × a", "others"])] == ["sex × race"]


@pytest.mark.parametrize(
    ("criterion", "gap"), [("parity", "dp_gap"), ("opportunity", "tpr_gap"), ("odds", "eo_gap")]
)
def test_checked_values_equal_fairlearns(sample, criterion, gap):
    rows, counts = sample
    goal = FairnessGoal(criterion=criterion, max_gap={"SEX": 0.1, "race": 0.2}, min_ratio=0.8)
    checks = [bound.check(counts) for bound in resolve_bounds(goal, ATTRIBUTES)]
    assert {check.bound.format_condition(): check.value for check in checks} == pytest.approx(
        {
            f"{gap}[sex] ≤ 0.1": compute_expected(rows, gap, "sex"),
            f"{gap}[race] ≤ 0.2": compute_expected(rows, gap, "race"),
            "selection_rate_ratio ≥ 0.8": compute_expected(
                rows, "selection_rate_ratio", "sex × race"
            ),
        }
    )
    assert all(check.low < check.value < check.high for check in checks)


def test_invalid_attribute_of_a_bound_is_named():
    with pytest.raises(UserError, match=r"'age', which is not a sensitive.*'sex', 'race'"):
        resolve_bounds(FairnessGoal(max_gap={"age": 0.1}), ATTRIBUTES)
    with pytest.raises(UserError, match=r"min_ratio.*'sex', which has only one group"):
        resolve_bounds(
            FairnessGoal(min_ratio={"sex": 0.8}), list_attributes("sex × race", GROUP_NAMES[:3])
        )


@pytest.mark.parametrize(
    ("bound_class", "interval", "expected"),
    [
        (MaxGap, (0.1, 0.5), (True, False)),
        (MaxGap, (0.5, 0.6), (False, False)),
        (MaxGap, (0.51, 0.6), (False, True)),
        (MinRatio, (0.5, 0.9), (True, False)),
        (MinRatio, (0.4, 0.5), (False, False)),
        (MinRatio, (0.4, 0.49), (False, True)),
    ],
)
def test_verdict_needs_the_whole_interval(bound_class, interval, expected):
    check = BoundCheck(bound_class(ATTRIBUTES[0], "parity", 0.5), np.mean(interval), *interval)
    assert (check.is_confirmed, check.is_violated) == expected


@pytest.mark.parametrize("noise_multiplier", [0, 15])
@pytest.mark.parametrize(
    ("bound", "true_value"),
    [
        (MaxGap(ATTRIBUTES[0], "parity", 1), 0.15),
        (MaxGap(ATTRIBUTES[1], "parity", 1), 0.15),
        (MaxGap(ATTRIBUTES[2], "parity", 1), 0),
        (MaxGap(ATTRIBUTES[1], "opportunity", 1), 0.2),
        (MaxGap(ATTRIBUTES[0], "odds", 1), 0.2),
        (MinRatio(ATTRIBUTES[0], "parity", 0), 0.4 / 0.55),
        (MinRatio(ATTRIBUTES[1], "parity", 0), 0.4 / 0.55),
    ],
)
def test_interval_covers_the_true_value(bound, true_value, noise_multiplier):
    rng, rates = np.random.default_rng(0), np.repeat([[0.2, 0.6], [0.3, 0.8]], 3, axis=0)
    probabilities = np.stack([1 - rates, rates], axis=-1).ravel() / 12
    samples = rng.multinomial(3000, probabilities, 400).reshape(-1, 6, 2, 2)
    noise = rng.normal(0, noise_multiplier, samples.shape) @ np.linalg.inv(COUNT_ENCODING)
    checks = [bound.check(counts, noise_multiplier, 0.1) for counts in (samples + noise).clip(0)]
    coverage = np.mean([check.low <= true_value <= check.high for check in checks])
    assert coverage >= 0.87
    if bound.attribute.name == "sex" and bound.criterion == "parity":  # one pair has no correction
        assert coverage <= 0.94
