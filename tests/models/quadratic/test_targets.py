"""The head's sums for amounts and for several classes: under CKKS, and under ε."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fairveil.models.ckks.parameters import SLOT_COUNT
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.dp_aggregator import (
    compute_moments_allowance,
    compute_row_bounds,
    compute_step_allowance,
    protect_aggregator,
)
from fairveil.models.quadratic.labels import build_class_codes
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights, compute_gradient
from fairveil.models.target import MAX_CLASS_COUNT, AmountTarget, MulticlassTarget
from tests.support.ckks import create_key_holder, make_random_rows, make_random_weights
from tests.support.neighbors import create_neighboring_key_holders

AMOUNT = AmountTarget(0, 1)


def create_classes(count):
    return MulticlassTarget(tuple(map(str, range(count))))


def make_amount_rows(row_count, feature_count, spread=1):
    labels = 0.3 + spread * np.random.default_rng(1).uniform(-0.3, 0.7, row_count)
    return replace(make_random_rows(row_count, feature_count), labels=labels, target=AMOUNT)


def release_sums(rows, weights, constant, target):
    budget = PrivacyBudget(epsilon=1, delta=1e-5, row_count=sum(rows.batch_sizes))
    aggregator = protect_aggregator(rows, constant, 1, budget, target)
    aggregator.aggregate_batch(weights, 0)
    aggregator.aggregate_moments()


def assert_gradient_matches_autograd(key_holder, weights, x, expected_outputs, tolerance):
    w1, w2, bias = parts = [torch.tensor(part, requires_grad=True) for part in weights]
    outputs = (torch.tensor(x) @ w1).square() @ w2 + bias
    torch.nn.functional.mse_loss(outputs, torch.tensor(expected_outputs)).backward()
    actual = compute_gradient(weights, key_holder.aggregate_batch(weights, 0))
    for gradient, part in zip(actual[:2], parts, strict=False):
        assert np.linalg.norm(gradient - part.grad.numpy()) < tolerance * part.grad.norm()


@pytest.mark.parametrize("class_count", range(3, MAX_CLASS_COUNT + 1))
def test_class_codes_are_distinct_and_within_the_limits_that_the_bounds_assume(class_count):
    codes = build_class_codes(create_classes(class_count))
    assert len(np.unique(codes.round(6), axis=0)) == class_count
    assert codes.min() >= 0
    assert np.linalg.norm(codes, axis=1).max() <= 1 + 1e-12


@pytest.mark.parametrize(("spread", "tolerance"), [(1, 5e-4), (0.004, 0.03)])
def test_encrypted_gradient_of_an_amount_matches_autograd(keys, spread, tolerance):
    """The narrow labels have the least standard deviation that an `AmountTarget` states."""
    rows, (w1, w2, _) = make_amount_rows(600, 4, spread), make_random_weights(5)
    weights = QuadraticWeights(w1, spread * w2, np.array([0.7, 0.3]))
    expected = np.column_stack([1 - rows.labels, rows.labels])
    key_holder = create_key_holder(keys, rows)
    assert_gradient_matches_autograd(key_holder, weights, rows.x, expected, tolerance)


def test_encrypted_gradient_of_classes_matches_autograd(keys):
    target, labels, weights = create_classes(5), np.arange(600) % 5, make_random_weights(5)
    rows = replace(make_random_rows(600, 4), labels=labels, target=target)
    expected = build_class_codes(target)[labels]
    assert_gradient_matches_autograd(create_key_holder(keys, rows), weights, rows.x, expected, 5e-4)


def test_moments_of_an_amount_are_weighted_by_its_soft_labels(keys):
    rows = make_amount_rows(300, 3)
    soft_labels = np.column_stack([1 - rows.labels, rows.labels])
    groups = np.eye(2)[rows.sensitive_features]
    expected = np.einsum("rg,rl,ri,rj->glij", groups, soft_labels, rows.x, rows.x).reshape(4, 4, 4)
    np.testing.assert_allclose(rows.aggregate_moments(), expected)
    np.testing.assert_allclose(create_key_holder(keys, rows).aggregate_moments(), expected, 1e-3)


@pytest.mark.parametrize("weight", [1e-3, 30.0])
@pytest.mark.parametrize(("target", "label"), [(AMOUNT, 0.5), (create_classes(8), 2)])
def test_worst_case_rows_do_not_overflow(keys, weight, target, label):
    """Every row is amplified most, and opposes its label. The class has a code of norm 1."""
    x, labels = np.full((SLOT_COUNT, 2), 0.5**0.5), np.full(SLOT_COUNT, label)
    groups, batches = np.zeros(SLOT_COUNT, int), [np.arange(SLOT_COUNT)]
    rows = PlaintextAggregator(x, labels, groups, 1, batches, target=target)
    weights = QuadraticWeights(
        np.full((2, HIDDEN_SIZE), weight), -np.ones((HIDDEN_SIZE, 2)), -np.ones(2)
    )
    expected = np.full((SLOT_COUNT, 2), 0.5 if target is AMOUNT else 0.5**0.5)
    assert_gradient_matches_autograd(create_key_holder(keys, rows), weights, x, expected, 2e-3)


@pytest.mark.parametrize(
    ("target", "labels"),
    [(AMOUNT, np.linspace(0, 1, 5)), *((create_classes(k), np.arange(k)) for k in (3, 16))],
)
def test_row_with_any_label_is_within_the_sensitivities(releases, target, labels):
    """The sums are linear in the rows, so a table of one row gives that row's contribution."""
    weights = make_random_weights(4)
    for label in labels:
        arrays = np.full((1, 4), 0.5), np.array([label]), np.array([1])
        rows = PlaintextAggregator(*arrays, 3, [np.arange(1)], target=target)
        release_sums(rows, weights, 0.5, target)
    step_norms, moment_norms = (np.linalg.norm(releases[i::2], axis=1) for i in range(2))
    assert step_norms.max() <= 1
    assert moment_norms.max() * (1 + compute_moments_allowance(1, 4)) == pytest.approx(1)


@pytest.mark.parametrize("spread", [1e-3, 2])
def test_ckks_error_with_soft_labels_is_within_the_allowances(keys, releases, spread):
    """The changed row is in slot 0, where rotations are noisiest."""
    rows, weights = make_amount_rows(SLOT_COUNT, 3), make_random_weights(4, spread)
    index = SLOT_COUNT // 2
    rows.x[index] = 0.5
    neighbor = replace(rows, x=rows.x * (np.arange(SLOT_COUNT) != index)[:, None])
    for table in (*create_neighboring_key_holders(keys, rows, index), rows, neighbor):
        release_sums(table, weights, 0.5, AMOUNT)
    allowances = [
        compute_step_allowance(weights, 0.5, SLOT_COUNT, compute_row_bounds(weights, 0.5)[0]),
        compute_moments_allowance(SLOT_COUNT, rows.width),
    ]
    for offset, allowance in enumerate(allowances):
        encrypted, encrypted_neighbor, exact, exact_neighbor = releases[offset::2]
        difference = encrypted - encrypted_neighbor
        assert 0 < np.linalg.norm(difference) <= 1
        error = np.linalg.norm(difference - (exact - exact_neighbor))
        assert (1 + allowance) * error < allowance / 10
