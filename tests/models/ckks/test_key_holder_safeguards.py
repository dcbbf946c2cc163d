"""What a key holder rounds, what it is charged for, and what it keeps out of messages."""

from dataclasses import replace

import numpy as np
import pytest

from fairveil.models.ckks import key_holder as key_holder_module
from fairveil.models.ckks import noised_key_holder
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.noise import NoiseAdder, NoisedPool
from fairveil.models.ckks.noised_key_holder import NoisedKeyHolder
from fairveil.models.ckks.owning_key_holder import OwnedRows
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.cluster_noise import ClusterNoise, compute_logged_epsilon
from fairveil.models.quadratic.dp_aggregator import protect_aggregator
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights
from tests.support.ckks import create_key_holder, make_random_rows, make_random_weights

ROWS, WEIGHTS = make_random_rows(100, 3), make_random_weights(4)


@pytest.fixture(scope="module")
def exact(keys):
    return create_key_holder(keys, ROWS)


@pytest.fixture
def noised(keys, exact, tmp_path):
    workers = NoisedPool(exact.workers, NoiseAdder(*keys[1:]), ROWS.width)
    noise = ClusterNoise(8, 1e-5, tmp_path / "log")
    return NoisedKeyHolder(keys[0], exact.layout, exact.constant, workers, noise=noise)


def has_at_most_bits(values, bit_count):
    """Return whether `values` keep at most `bit_count` bits of their root mean square."""
    step = 2.0 ** (np.floor(np.log2(np.sqrt(np.mean(values**2)))) - bit_count)
    return not (values % step).any()


def test_exact_moments_and_outputs_are_rounded(exact):
    assert all(has_at_most_bits(moments, 18) for moments in exact.aggregate_moments())
    assert has_at_most_bits(exact.compute_outputs(WEIGHTS, [100]), 14)


def test_privacy_noise_is_added_to_unrounded_sums(exact):
    """Rounding depends on all the rows, so it would raise the sensitivity."""
    budget = PrivacyBudget(epsilon=1, delta=1e-5, row_count=100)
    inner = protect_aggregator(exact, exact.constant, 1, budget).inner
    assert not has_at_most_bits(inner.aggregate_batch(WEIGHTS, 0).products, 30)


def test_noised_moments_are_rounded_to_the_grid_of_their_noise(noised, monkeypatch):
    monkeypatch.setattr(noised_key_holder, "impose_shared_covariance", lambda *sums: sums[:2])
    for sums, fraction in zip(noised.aggregate_moments(), (0.6, 0.4), strict=True):
        noise_std = 1.02 * noised.noise.compute_noise_multiplier(fraction)
        assert not (sums % 2.0 ** (round(np.log2(noise_std)) - 12)).any()


def test_several_epochs_share_one_budget_and_one_draw_of_the_moments(noised):
    key_holder = noised.with_epoch_count(2)
    for _ in range(2):
        moments = key_holder.aggregate_moments()
        key_holder.aggregate_batch(WEIGHTS, 0)
    epsilon, _ = compute_logged_epsilon(noised.noise.log_path, has_one_split=True)
    assert epsilon == pytest.approx(8)
    # Moments that took the whole budget would leave none for steps, so they are not shared.
    assert not np.array_equal(noised.aggregate_moments(), moments)


def test_worst_row_attains_the_charged_sensitivity_less_the_allowance(noised, monkeypatch):
    """The row has norm 1 and the largest error in both outputs. The allowance is at least 2%."""
    x = np.full(ROWS.width, noised.constant)
    second_layer = np.tile([0.5**0.5, -(0.5**0.5)], (HIDDEN_SIZE, 1))
    weights = QuadraticWeights(np.ones((ROWS.width, HIDDEN_SIZE)), second_layer, np.zeros(2))
    monkeypatch.setattr(key_holder_module.KeyHolder, "request_batch", lambda *values: values[-1])
    step_noise = noised.with_epoch_count(1).aggregate_batch(weights, 0)
    error = np.linalg.norm(weights.compute_outputs(x[None]) - [0, 1])
    step_mu = error * np.hypot(
        np.linalg.norm(x @ weights.w1) / step_noise.product_std,
        HIDDEN_SIZE**0.5 / step_noise.error_std,  # the error is in every lane
    )
    moments_mu = np.linalg.norm(np.reciprocal(noised._get_moment_stds()))
    for mu, fraction in [(step_mu, 0.2), (moments_mu, 1)]:
        assert 0.96 < mu * noised.noise.compute_noise_multiplier(fraction) < 1 / 1.02


def test_worker_refuses_a_request_for_noise(noised, exact):
    with pytest.raises(MalformedDataError, match="only a `NoisedPool` adds noise"):
        replace(noised, workers=exact.workers).aggregate_moments()


def test_repr_has_no_key_and_no_plaintext_moments(keys, exact):
    owned = OwnedRows(np.full((4, 4, 4), 1234.5), np.eye(4), ROWS)
    text = repr(owned.create_key_holder(keys[0], exact.layout, None))
    assert len(text) < 1000
    assert "1234.5" not in text
