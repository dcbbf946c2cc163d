"""ε on the encrypted path: the sensitivity bound, the accounting and a canary audit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from epsilon_bound import estimate_epsilon_lower_bound
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant

from fairveil.models.ckks.layout import Layout
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.encrypted.estimator import EncryptedClassifier
from fairveil.models.fitting import FitContext
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.mechanisms import SecureRandom
from fairveil.models.quadratic import dp_aggregator
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.dp_aggregator import (
    compute_moments_allowance,
    compute_row_bounds,
    compute_step_allowance,
    protect_aggregator,
)
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights
from fairveil.tasks.trial import TrialOptions
from tests.support.ckks import make_random_rows, make_random_weights
from tests.support.neighbors import create_neighboring_key_holders
from tests.support.trials import load_splits, run_method

DELTA = 1e-5


def add_noise(rows, constant, epochs=1, epsilon=1):
    budget = PrivacyBudget(epsilon=epsilon, delta=DELTA, row_count=sum(rows.batch_sizes))
    return protect_aggregator(rows, constant, epochs, budget)


def nullify_first_row(rows):
    """The neighbor: row 0 is a null row."""
    return replace(rows, x=np.vstack([0 * rows.x[:1], rows.x[1:]]))


@settings(max_examples=25)
@given(
    st.integers(0, 1000),
    st.integers(1, 30),
    st.sampled_from([1e-3, 0.1, 1, 10]),
    st.floats(0.1, 0.9),
)
def test_gradient_ascent_finds_no_row_beyond_the_bounds(seed, features, spread, constant):
    weights = make_random_weights(features + 1, spread, seed)
    w1, w2, bias = map(torch.tensor, weights)
    directions = torch.randn(64, features, generator=torch.Generator().manual_seed(seed)).double()
    directions.requires_grad_()
    labels, search = torch.eye(2).double().repeat(32, 1), torch.optim.Adam([directions], 0.2)
    for _ in range(40):
        free = directions / directions.norm(dim=1, keepdim=True).clamp(min=1)
        z = torch.nn.functional.pad(free * np.sqrt(1 - constant**2), (0, 1), value=constant) @ w1
        errors, sizes = (z.square() @ w2 + bias - labels).norm(dim=1), z.norm(dim=1)
        search.zero_grad()
        (-errors[:32].log().sum() - sizes[32:].log().sum()).backward()
        search.step()
    for actual, bound in zip((errors, sizes), compute_row_bounds(weights, constant), strict=True):
        assert bound / 2 < actual.max() <= bound * (1 + 1e-9)


def create_weights(kind, width, spread):
    weights = make_random_weights(width, spread)
    if kind == "cancelling":  # equal units with opposite outgoing weights
        second_layer = np.outer(np.resize([1.0, -1], HIDDEN_SIZE), [-1, 1])
        return QuadraticWeights(weights.w1[:, ::2].repeat(2, axis=1), second_layer, np.full(2, 0.5))
    weights.w2[0] *= {"random": 1, "weak unit": 1e-6, "dead unit": 0}[kind]
    return weights


@pytest.mark.parametrize(
    ("kind", "spread"),
    [
        *[("random", spread) for spread in (1e-3, 0.3, 2)],
        *[("weak unit", 2), ("dead unit", 2), ("cancelling", 1), ("cancelling", 30)],
    ],
)
@pytest.mark.parametrize(
    ("row_count", "feature_count"), [(4096, 1), (12_288, 3), (4096, 24), (512, 5)]
)
def test_ckks_releases_are_within_their_sensitivity(
    keys, releases, row_count, feature_count, kind, spread
):
    """The changed row is in slot 0, where rotations are noisiest."""
    rows = make_random_rows(row_count, feature_count)
    weights = create_weights(kind, feature_count + 1, spread)
    replica_count = Layout.from_own_rows(rows.width, 2, row_count, 1).replica_count
    constant, index = rows.x[0, -1], min(2048, row_count // 2)
    rows.x[index] = constant
    neighbor = replace(rows, x=rows.x * (np.arange(row_count) != index)[:, None])
    for table in (
        *create_neighboring_key_holders(keys, rows, index, replica_count),
        rows,
        neighbor,
    ):
        aggregator = add_noise(table, constant)
        aggregator.aggregate_batch(weights, 0)
        aggregator.aggregate_moments()
    allowances = [
        compute_step_allowance(
            weights, constant, row_count, compute_row_bounds(weights, constant)[0]
        ),
        compute_moments_allowance(row_count, rows.width),
    ]
    for offset, allowance in enumerate(allowances):
        encrypted, encrypted_neighbor, exact, exact_neighbor = releases[offset::2]
        difference = encrypted - encrypted_neighbor
        assert 0 < np.linalg.norm(difference) <= 1
        error = np.linalg.norm(difference - (exact - exact_neighbor))
        assert (1 + allowance) * error < allowance / 10


def test_batch_cannot_be_released_more_often_than_reserved():
    rows, weights = make_random_rows(200, 3, batch_count=2), make_random_weights(4)
    aggregator = add_noise(rows, 0.5, epochs=1)
    aggregator.aggregate_batch(weights, 0)
    aggregator.aggregate_batch(weights, 1)
    with pytest.raises(RuntimeError, match="more than steps"):
        aggregator.aggregate_batch(weights, 0)


@pytest.mark.parametrize(("noise", "refuted"), [(1, False), (0.02, True)])
def test_canary_refutes_epsilon_only_with_too_little_noise(monkeypatch, noise, refuted):
    normal = SecureRandom.sample_normal
    monkeypatch.setattr(
        SecureRandom, "sample_normal", lambda self, size: noise * normal(self, size)
    )
    rows, weights = make_random_rows(8, 3), make_random_weights(4)
    rows.x[0], bounds = 0.5, compute_row_bounds(weights, 0.5)
    monkeypatch.setattr(dp_aggregator, "compute_row_bounds", lambda *_: bounds)

    def observe(aggregator):
        return aggregator.aggregate_moments(), aggregator.aggregate_batch(weights, 0).products

    contributions = [
        a - b for a, b in zip(observe(rows), observe(nullify_first_row(rows)), strict=True)
    ]
    present, absent = (
        np.array(
            [sum(map(np.vdot, contributions, observe(add_noise(table, 0.5)))) for _ in range(400)]
        )
        for table in (rows, nullify_first_row(rows))
    )
    assert (estimate_epsilon_lower_bound(present, absent, delta=DELTA) > 1) == refuted


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")
def test_prv_accountant_confirms_a_private_trial(keys):
    splits = load_splits("synthetic", public_holdout=False)
    result = run_method(splits, "encrypted", epsilon=3, max_gap=0.1, epochs=3, batch_size=2000)
    assert 2.9 < result.output.metrics["epsilon_spent"] <= 3
    assert result.output.metrics["accuracy"] > 0.7
    for history in (result.progress.ledger.training, result.progress.ledger.validation):
        accountant = PRVAccountant()
        accountant.history = [(c.noise_multiplier, c.sample_rate, c.steps) for c in history]
        assert {event.sample_rate for event in history} == {1}
        assert 2.9 < accountant.get_epsilon(DELTA, eps_error=0.02) - 0.021 <= 3


def test_plaintext_and_ckks_agree_under_the_same_noise(monkeypatch):
    splits, scores = load_splits("synthetic", train_rows=1000), []
    for encryption in ("ckks", "none"):
        generator = np.random.default_rng(0)
        monkeypatch.setattr(
            SecureRandom,
            "sample_normal",
            lambda _, n, g=generator: g.standard_normal(n),
        )
        estimator = EncryptedClassifier(epsilon=5, epochs=3, encryption=encryption)
        budgets = DisclosurePolicy(estimator.get_privacy_goal()).open_budgets(1000, 0, 0)
        estimator.fit_encoded(
            splits.train, FitContext(splits.schema, splits.validation, budgets=budgets)
        )
        scores.append(estimator.predictor_.predict(splits.test.features).scores)
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_seed_does_not_fix_the_noise():
    first, second = (
        run_method(load_splits("synthetic"), "encrypted", encryption="none", epsilon=1, epochs=1)
        for _ in range(2)
    )
    assert first.model_files["weights.safetensors"] != second.model_files["weights.safetensors"]


def test_null_row_adds_nothing():
    rows, weights = make_random_rows(20, 3), make_random_weights(4)
    rest = PlaintextAggregator(
        rows.x[1:], rows.labels[1:], rows.sensitive_features[1:], 2, [np.arange(19)]
    )
    for null, absent in zip(
        nullify_first_row(rows).aggregate_batch(weights, 0)[:2],
        rest.aggregate_batch(weights, 0)[:2],
        strict=True,
    ):
        np.testing.assert_allclose(null, absent)


def test_fairness_weight_reduces_the_gap_under_noise():
    splits = load_splits("synthetic")
    settings = {"encryption": "none", "epsilon": 3}
    plain, fair = (
        np.mean(
            [
                run_method(
                    splits, "encrypted", TrialOptions(seed), fairness_weight=weight, **settings
                ).output.metrics["dp_gap"]
                for seed in range(5)
            ]
        )
        for weight in (0, 30)
    )
    assert fair < plain / 2
