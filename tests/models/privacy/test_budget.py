import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy import optimize, stats

from fairveil.models.privacy.accounting import GaussianDpEvent, compute_epsilon
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.models.privacy.mechanisms import GaussianMechanism, SecureRandom


def test_noise_is_standard_normal_and_independent():
    noise = SecureRandom().sample_normal(400_001)
    assert len(noise) == 400_001
    assert stats.kstest(noise, "norm").pvalue > 1e-7
    assert 700 < (abs(noise) > 3).sum() < 1500
    # Two values share each pair of uniforms, at a distance that depends on the rejections.
    spectrum = np.fft.rfft(noise**2 - 1, 2 * len(noise))
    autocovariance = np.fft.irfft(abs(spectrum) ** 2)[: len(noise)]
    assert abs(autocovariance[1:]).max() < 0.02 * autocovariance[0]


def test_small_samples_are_standard_normal():
    stream = SecureRandom()
    samples = [stream.sample_normal(size % 40) for size in range(4000)]
    assert [len(sample) for sample in samples] == [size % 40 for size in range(4000)]
    assert stats.kstest(np.concatenate(samples), "norm").pvalue > 1e-7


def test_stream_ignores_seeds_and_cannot_be_pickled(monkeypatch):
    monkeypatch.undo()  # restores the operating system's keys

    def draw_samples():
        torch.manual_seed(0)
        np.random.seed(0)
        stream = SecureRandom()
        return stream.sample_normal(8), stream.sample_normal(8), stream.sample_poisson(500, 0.5)

    first, second = draw_samples(), draw_samples()
    assert not any(map(np.array_equal, first, second))
    assert not np.array_equal(first[0], first[1])
    with pytest.raises(TypeError):
        pickle.dumps(SecureRandom())


def test_poisson_samples_are_binomial_and_uniform():
    stream = SecureRandom()
    samples = [stream.sample_poisson(200, 0.1) for _ in range(4000)]
    sizes = [len(sample) for sample in samples]
    assert np.mean(sizes) == pytest.approx(20, abs=0.5)
    assert np.var(sizes) == pytest.approx(18, abs=3)
    assert stats.chisquare(np.bincount(np.concatenate(samples), minlength=200)).pvalue > 1e-7
    assert stream.sample_poisson(3, 1.0).tolist() == [0, 1, 2]


def test_release_has_the_reserved_noise_and_step_count():
    mechanism = GaussianMechanism(GaussianDpEvent(2.0, 1.0, 1), row_count=1)
    noised = mechanism.release(np.full(100_000, 5.0), sensitivity=3)
    assert (noised.mean(), noised.std()) == pytest.approx((5, 6), abs=0.15)
    with pytest.raises(RuntimeError, match="more than steps=1"):
        mechanism.release(np.zeros(1), sensitivity=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("epsilon", [1, 10])
def test_prv_accountant_confirms_the_composed_budget(epsilon):
    budget = PrivacyBudget(epsilon=epsilon, delta=1e-5, row_count=30_000)
    budget.reserve(fraction=0.3, steps=20)
    assert budget.epsilon_spent == pytest.approx(epsilon * math.sqrt(0.3), rel=0.12)
    budget.reserve(sample_rate=0.06, steps=400)
    assert 0.99 * epsilon < budget.epsilon_spent <= epsilon
    accountant = PRVAccountant()
    accountant.history = [(c.noise_multiplier, c.sample_rate, c.steps) for c in budget.events]
    assert 0.97 * epsilon < accountant.get_epsilon(1e-5, eps_error=0.005 * epsilon) <= epsilon
    with pytest.raises(RuntimeError, match="exhausted"):
        budget.reserve(fraction=0.1)


def test_composed_epsilon_is_exact_without_sampling():
    mu = math.sqrt(25 * 4) / 20

    def compute_delta(epsilon):  # Balle and Wang (2018), Theorem 8
        above, below = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return above - math.exp(epsilon) * below

    exact = optimize.brentq(lambda epsilon: compute_delta(epsilon) - 1e-5, 0, 20)
    assert compute_epsilon([GaussianDpEvent(20, 1, 4)] * 25, delta=1e-5) == pytest.approx(exact)
    assert compute_epsilon([], delta=1e-5) == 0


@settings(max_examples=12)
@given(epsilon=st.floats(0.1, 20), sample_rate=st.floats(0.01, 0.4), steps=st.integers(20, 400))
@pytest.mark.filterwarnings("ignore")
def test_calibration_is_tight_by_opacus_own_accountant(epsilon, sample_rate, steps):
    event = (
        PrivacyBudget(epsilon=epsilon, delta=1e-5, row_count=1000)
        .reserve(sample_rate=sample_rate, steps=steps)
        .event
    )
    accountant = PRVAccountant()
    accountant.history = [(event.noise_multiplier, sample_rate, steps)]
    actual = accountant.get_epsilon(1e-5, eps_error=0.01 * epsilon)
    assert actual <= 1.001 * epsilon
    assert actual > 0.93 * epsilon or event.noise_multiplier < 0.31


@pytest.mark.parametrize("noise_multiplier", [0.7, 4, 30])
def test_replacement_epsilon_bounds_a_release_of_twice_the_sensitivity(noise_multiplier):
    ledger = PrivacyLedger(training=(GaussianDpEvent(noise_multiplier, 1, 1, 1e-12),), delta=1e-5)
    exact = compute_epsilon([GaussianDpEvent(noise_multiplier / 2, 1, 1)], delta=1e-5)
    assert exact <= ledger.replacement_epsilon < 1.2 * exact


def test_selection_is_charged_to_delta():
    plain = compute_epsilon([GaussianDpEvent(20, 1, 5)], delta=5e-6)
    assert compute_epsilon([GaussianDpEvent(20, 1, 5, 1e-6)], delta=1e-5) == pytest.approx(plain)
    assert compute_epsilon([GaussianDpEvent(20, 1, 5, 1e-6)] * 3, delta=1e-5) == math.inf
    with pytest.raises(RuntimeError, match="selects=True"):
        PrivacyBudget(epsilon=1, delta=1e-5, row_count=10).reserve().select_keys({"a": 10})


@pytest.mark.parametrize("epsilon", [0.02, 1e9])
def test_extreme_budgets_are_met(epsilon):
    budget = PrivacyBudget(epsilon=epsilon, delta=1e-5, row_count=1000)
    mechanism = budget.reserve(sample_rate=0.1, steps=100)
    assert 0 < budget.epsilon_spent <= epsilon
    assert mechanism.event.noise_multiplier >= 0.3


@pytest.mark.parametrize(
    ("epsilon", "delta", "message"),
    [
        (1e-6, 1e-5, "at least 0.01"),
        (0, 1e-5, "at least 0.01"),
        (math.inf, 1e-5, "finite"),
        (math.nan, 1e-5, "finite"),
        (1, 0, "above 0"),
        (1, 0.002, "at most 1/rows"),
    ],
)
def test_invalid_budgets_are_rejected(epsilon, delta, message):
    with pytest.raises(ValueError, match=message):
        PrivacyBudget(epsilon=epsilon, delta=delta, row_count=1000).reserve()
