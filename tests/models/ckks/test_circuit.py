"""The encrypted circuit, on real SEAL keys, against autograd and NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import tenseal.sealapi as seal
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fairveil.models.ckks.backends.base import TILE_COUNT
from fairveil.models.ckks.circuit import get_rotation_steps
from fairveil.models.ckks.evaluator import Evaluator
from fairveil.models.ckks.layout import VIEW_COUNTS, Layout, get_row_slots, split_into_blocks
from fairveil.models.ckks.messages import Block, Reply, Request
from fairveil.models.ckks.parameters import SLOT_COUNT
from fairveil.models.ckks.serialization import load_object
from fairveil.models.ckks.worker import Worker
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights, compute_gradient
from tests.support.ckks import (
    create_key_holder,
    get_evaluator,
    make_random_rows,
    make_random_weights,
    record_requests,
)
from tests.support.markers import DEVICES, HAS_GPU


def compute_autograd_gradient(weights, x, y):
    w1, w2, bias = (torch.tensor(part, requires_grad=True) for part in weights)
    outputs = (torch.tensor(x) @ w1).square() @ w2 + bias
    torch.nn.functional.mse_loss(outputs, torch.eye(2).double()[y]).backward()
    return [part.grad.numpy() for part in (w1, w2, bias)]


def get_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=12)
@given(
    row_count=st.integers(1, 1200),
    feature_count=st.integers(1, 17),
    worker_count=st.integers(1, 3),
    view_count=st.sampled_from(VIEW_COUNTS),
    spread=st.sampled_from([0.01, 0.3, 3]),
)
@example(row_count=1, feature_count=3, worker_count=1, view_count=16, spread=0.3)
@example(row_count=8193, feature_count=4, worker_count=2, view_count=1, spread=0.3)
@example(row_count=40, feature_count=256, worker_count=1, view_count=4, spread=0.3)
def test_gradient_matches_autograd(
    keys, device, row_count, feature_count, worker_count, view_count, spread
):
    rows = make_random_rows(row_count, feature_count)
    weights = make_random_weights(feature_count + 1, spread)
    key_holder = create_key_holder(keys, rows, worker_count, view_count, device)
    expected = compute_autograd_gradient(weights, rows.x, rows.labels)
    for aggregator, bound in [(key_holder, 5e-4), (rows, 1e-12)]:
        actual = compute_gradient(weights, aggregator.aggregate_batch(weights, 0))
        assert max(map(get_relative_error, actual, expected)) < bound


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("row_count", "replica_count", "view_count"),
    [(1024, 2, 8), (1000, 2, 2), (512, 4, 1), (256, 8, 2)],
)
def test_small_table_fills_its_spare_slots_with_replicas(
    keys, device, row_count, replica_count, view_count
):
    rows, weights = make_random_rows(row_count, 15), make_random_weights(16)
    assert Layout.from_own_rows(16, 2, row_count, 1).replica_count == replica_count
    key_holder = create_key_holder(keys, rows, 1, view_count, device, replica_count)
    actual = compute_gradient(weights, key_holder.aggregate_batch(weights, 0))
    expected = compute_autograd_gradient(weights, rows.x, rows.labels)
    assert max(map(get_relative_error, actual, expected)) < 2e-4


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_covers_one_batch_and_moments_cover_all(keys, device):
    rows, weights = make_random_rows(400, 18, group_count=3, batch_count=3), make_random_weights(19)
    key_holder = create_key_holder(keys, rows, worker_count=2, device=device)
    for batch, indices in enumerate(rows.batches):
        actual = compute_gradient(weights, key_holder.aggregate_batch(weights, batch))
        expected = compute_autograd_gradient(weights, rows.x[indices], rows.labels[indices])
        assert get_relative_error(actual.w1, expected[0]) < 1e-4
    for stratum, actual in enumerate(key_holder.aggregate_moments()):
        members = rows.x[(rows.sensitive_features == stratum // 2) & (rows.labels == stratum % 2)]
        assert get_relative_error(actual, sum(np.outer(row, row) for row in members)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("view_count", [1, 4])
def test_outputs_match_plaintext(keys, view_count, device):
    rows, weights = make_random_rows(4201, 5), make_random_weights(6)
    key_holder = create_key_holder(keys, rows, view_count=view_count, device=device)
    expected = (rows.x @ weights.w1) ** 2 @ weights.w2 + weights.bias
    np.testing.assert_allclose(
        key_holder.compute_outputs(weights, [2101, 2100]), expected, atol=1e-3
    )


@pytest.mark.parametrize("device", DEVICES)
def test_streamed_shards_give_the_same_sums(keys, device, monkeypatch):
    rows, weights = make_random_rows(3 * SLOT_COUNT, 2), make_random_weights(3)
    block_bytes = Layout(3, 2, (), view_count=2).block_bytes
    monkeypatch.setattr(get_evaluator(keys[2], device).backend, "row_memory_bytes", block_bytes)
    key_holder = create_key_holder(keys, rows, view_count=2, device=device)
    store = key_holder.workers.workers[0]._store
    assert store._file.seek(0, 2) == 2 * block_bytes
    expected = rows.aggregate_batch(weights, 0).products
    assert get_relative_error(key_holder.aggregate_batch(weights, 0).products, expected) < 1e-4
    assert get_relative_error(key_holder.aggregate_moments(), rows.aggregate_moments()) < 1e-4


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_gpu_and_cpu_replies_are_identical(keys):
    pool, requests = record_requests(keys, make_random_rows(9000, 50))
    layout = pool.workers[0]._layout
    on_gpu = Worker(get_evaluator(keys[2], "cuda"), layout, pool.blocks)
    for request in requests:
        assert on_gpu.execute_request(request) == pool.execute_request(request)


@pytest.mark.parametrize(("view_count", "replica_count"), [(1, 1), (4, 1), (16, 1), (2, 4)])
def test_no_decrypted_slot_holds_a_partial_sum(keys, view_count, replica_count):
    """A total does not depend on the order of the rows, and any partial sum does."""
    rows, order = make_random_rows(200, 4), np.random.default_rng(1).permutation(200)
    shuffled = PlaintextAggregator(
        rows.x[order], rows.labels[order], rows.sensitive_features[order], 2, rows.batches
    )
    options = {"view_count": view_count, "replica_count": replica_count}
    pool, requests = record_requests(keys, rows, **options)
    pools = pool, create_key_holder(keys, shuffled, **options).workers
    for request in requests:
        replies = (Reply.from_bytes(pool.execute_request(request), "reply") for pool in pools)
        slots, other_slots = (keys[0].decrypt(reply.ciphertexts, "reply") for reply in replies)
        # One row contributes 1/200 of a total.
        assert np.abs(slots - other_slots).max() < 1e-4 * np.abs(slots).mean()


@pytest.mark.parametrize("width", [2, 9])
@pytest.mark.parametrize("weight", [1e-3, 1.0, 30.0])
def test_worst_case_rows_do_not_overflow(keys, weight, width):
    """Every row is the direction that all the units amplify most. An overflow errs by over 1."""
    x, zeros = np.full((SLOT_COUNT, width), width**-0.5), np.zeros(SLOT_COUNT, int)
    rows = PlaintextAggregator(x, zeros, zeros, 1, [np.arange(SLOT_COUNT)])
    first_layer = np.full((width, HIDDEN_SIZE), weight)
    weights = QuadraticWeights(
        first_layer, np.tile([-1.0, 0], (HIDDEN_SIZE, 1)), np.array([-1.0, 0])
    )
    actual = compute_gradient(weights, create_key_holder(keys, rows).aggregate_batch(weights, 0))
    assert get_relative_error(actual.w1, compute_autograd_gradient(weights, x, zeros)[0]) < 2e-3


def test_rows_and_weights_that_could_overflow_are_rejected(keys):
    rows = make_random_rows(10, 2)
    with pytest.raises(ValueError, match="norm"):
        create_key_holder(keys, replace(rows, x=3 * rows.x))
    with pytest.raises(ValueError, match="exceeds the constant"):
        create_key_holder(keys, replace(rows, x=rows.x * [-1, -1, 0.1]))
    with pytest.raises(OverflowError):
        create_key_holder(keys, rows).aggregate_batch(make_random_weights(3, spread=1e3), 0)


def test_sums_are_rounded(keys):
    products = (
        create_key_holder(keys, make_random_rows(100, 3))
        .aggregate_batch(make_random_weights(4), 0)
        .products
    )
    step = 2.0 ** (np.floor(np.log2(np.sqrt(np.mean(products**2)))) - 14)
    assert (products / step % 1 == 0).all()


def test_worker_receives_only_ciphertexts(keys):
    pool, requests = record_requests(keys, make_random_rows(50, 3))
    block = Block.from_bytes(pool.blocks[0].read(), "block")
    request = Request.from_bytes(requests[0], "request")
    assert request.model_dump(exclude={"weights"}) == {
        "task": "gradient",
        "packing_factor": 16,
        "batch": 0,
        "first_feature": 0,
        "groups": [],
        "noise_scales": [],
    }
    for data in [*block.features, *block.indicators, *request.weights]:
        ciphertext = load_object(data, seal.Ciphertext, "ciphertext")
        assert not ciphertext.is_transparent()
        assert ciphertext.scale == 1  # the true scale would reveal the size of the weights


@given(st.integers(1, 10**6))
def test_layout_gives_each_row_its_own_slot(row_count):
    blocks = split_into_blocks(np.arange(row_count))
    replica_count = Layout.from_own_rows(3, 2, row_count, 1).replica_count
    slots = get_row_slots(max(map(len, blocks)), replica_count).ravel()
    assert len(blocks) == Layout(3, 2, (row_count,)).block_count
    assert len(np.unique(slots)) == len(slots)
    assert slots.max() < SLOT_COUNT


@pytest.mark.skipif(HAS_GPU, reason="the GPU tests cover it")
@pytest.mark.slow
def test_circuit_in_tritons_interpreter_replies_as_the_cpu_does(keys, monkeypatch):
    pytest.importorskip("triton")
    from fairveil.models.ckks.backends import cuda

    monkeypatch.setitem(cuda.TILE_OPTIONS, "tile_count", TILE_COUNT)
    pool, (request, _) = record_requests(
        keys, make_random_rows(9, 1), view_count=2, replica_count=4
    )
    layout = pool.workers[0]._layout
    evaluator = Evaluator(cuda.CudaBackend("cpu"), keys[2], get_rotation_steps(layout))
    reply = Worker(evaluator, layout, pool.blocks).execute_request(request)
    assert reply == pool.execute_request(request)
