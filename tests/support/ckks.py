"""Real CKKS workers in this process, and random inputs for them."""

from functools import cache

import numpy as np

from fairveil.models.ckks.evaluator import Evaluator
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.owner import encrypt_rows
from fairveil.models.ckks.parameters import ROTATION_STEPS
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.ckks.worker import Worker
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights


class RecordingPool:
    """Several workers in this process, with a record of what they receive."""

    def __init__(self, evaluator, layout, blocks, worker_count):
        self.blocks, self.requests = blocks, []
        self.workers = [
            Worker(evaluator, layout, blocks[index::worker_count]) for index in range(worker_count)
        ]

    def execute_request(self, request):
        self.requests.append(request)
        replies = [worker.execute_request(request) for worker in self.workers]
        return self.workers[0].sum_replies(*replies) if len(replies) > 1 else replies[0]


@cache
def get_evaluator(evaluation_keys, device="cpu"):
    from fairveil.models.ckks.backends.cpu import CpuBackend

    if device == "cpu":
        return Evaluator(CpuBackend(2, row_memory_bytes=2**30), evaluation_keys, ROTATION_STEPS)
    from fairveil.models.ckks.backends.cuda import CudaBackend

    return Evaluator(CudaBackend(), evaluation_keys, ROTATION_STEPS)


def make_random_rows(row_count, feature_count, group_count=2, batch_count=1, seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.random((row_count, feature_count)), np.ones(row_count)])
    labels, group = rng.integers(0, 2, row_count), rng.integers(0, group_count, row_count)
    partition = np.array_split(np.arange(row_count), batch_count)
    return PlaintextAggregator(
        x / np.sqrt(feature_count + 1), labels, group, group_count, partition
    )


def make_random_weights(width, spread=0.3, seed=0):
    rng = np.random.default_rng(seed)
    return QuadraticWeights(
        *(rng.normal(0, spread, shape) for shape in [(width, HIDDEN_SIZE), (HIDDEN_SIZE, 2), 2])
    )


def create_key_holder(keys, rows, worker_count=1, view_count=4, device="cpu", replica_count=1):
    secret_key, public_key, evaluation_keys = keys
    layout = Layout(
        rows.width,
        rows.group_count,
        tuple(rows.batch_sizes),
        view_count,
        replica_count=replica_count,
    )
    pairs = zip(
        layout.block_batches,
        encrypt_rows(rows, public_key.create_encryptor(), replica_count),
        strict=True,
    )
    blocks = [BlockSource(batch, "rows", lambda data=data: data) for batch, data in pairs]
    pool = RecordingPool(get_evaluator(evaluation_keys, device), layout, blocks, worker_count)
    return KeyHolder(secret_key, layout, rows.x[-1, -1], pool)


def record_requests(keys, rows, **options):
    """Return the pool, and the requests that it got for a step and for the moments."""
    key_holder = create_key_holder(keys, rows, **options)
    key_holder.aggregate_batch(make_random_weights(rows.width), 0)
    assert key_holder.aggregate_moments().shape == (2 * rows.group_count, rows.width, rows.width)
    return key_holder.workers, list(key_holder.workers.requests)
