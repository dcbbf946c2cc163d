"""A release has the noise that it is charged for, and its low bits leak nothing."""

import numpy as np
import pytest
from scipy import stats

from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.recorder import StepRecorder


def release_many(total, noise_multiplier, sensitivity=1.0, count=200_000):
    mechanism = GaussianMechanism(GaussianDpEvent(noise_multiplier, 1, 1), row_count=1)
    return mechanism.release(np.full(count, total), sensitivity=sensitivity)


@pytest.mark.parametrize("total", [0, 1, 0.3, -1e-9, 1e7 + 0.1])
@pytest.mark.parametrize(("multiplier", "sensitivity"), [(0.3, 1e-4), (307.0, 3.7)])
def test_release_is_gaussian_on_a_grid_that_is_the_same_for_every_total(
    total, multiplier, sensitivity
):
    noised, std = release_many(total, multiplier, sensitivity), multiplier * sensitivity
    assert stats.kstest((noised - total) / std, "norm").pvalue > 1e-3
    spacing = np.diff(np.unique(noised)).min()
    assert std / 2**13 < spacing < std / 2**11
    assert np.log2(spacing) % 1 == 0
    assert not (noised % spacing).any()
    assert not np.signbit(noised[noised == 0]).any()


def test_no_release_of_a_count_of_one_is_impossible_for_a_count_of_zero():
    """Check the rounding: without it, two samples of doubles would have no value in common."""
    absent, present = release_many(0, 307.0, count=2_000_000), release_many(1, 307.0, count=20_000)
    assert np.isin(present[np.abs(present) < 307], absent).all()


def test_included_rows_are_counted_with_noise_and_within_the_budget():
    estimates = []
    for _ in range(200):
        budget = PrivacyBudget(epsilon=1, delta=1e-5, row_count=10_000)
        budget.estimate_included_rows(6_000, StepRecorder())
        estimates.append(budget.reserve().row_count)
    assert np.mean(estimates) == pytest.approx(6_000, abs=6)
    assert np.std(estimates) == pytest.approx(budget.events[0].noise_multiplier, rel=0.2)
    assert budget.epsilon_spent == pytest.approx(1, abs=0.01)
