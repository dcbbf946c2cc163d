"""Run the owner, a worker and the key holder in this process, under fresh keys."""

from collections.abc import Iterable
from functools import partial
from itertools import batched

import joblib
import numpy as np
import psutil
import torch

from fairveil.core.system.devices import can_compile_for_gpu
from fairveil.core.system.progress import create_progress_bar
from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.circuit import get_rotation_steps
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout, split_into_blocks
from fairveil.models.ckks.owner import encrypt_block
from fairveil.models.ckks.owning_key_holder import OwnedRows
from fairveil.models.ckks.planning import MAX_THREAD_COUNT, WorkerRequest, plan_workers
from fairveil.models.ckks.public_keys import KeySource
from fairveil.models.ckks.secret_key import SecretKey, generate_local_keys
from fairveil.models.ckks.sharding import WorkerResources
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.ckks.worker import Worker, create_evaluator
from fairveil.models.config import EncryptionOptions
from fairveil.models.data import Predictions
from fairveil.models.linear.inputs import compute_norm_bound, transform_inputs
from fairveil.models.nn.array_network import convert_outputs
from fairveil.models.nn.network import Network
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.conversion import extract_weights

MAX_PREDICTION_BLOCK_COUNT = 12


def create_local_key_holder(
    rows: PlaintextAggregator, schema: Schema, options: EncryptionOptions, device: str
) -> KeyHolder:
    """Encrypt `rows` for one worker, which uses a GPU or up to `options.workers` threads."""
    has_gpu = device != "cpu" and torch.cuda.is_available()
    available = ComputeResources(
        core_count=min(options.workers or joblib.cpu_count(), MAX_THREAD_COUNT),
        memory_bytes=psutil.virtual_memory().total,
        gpu_count=int(has_gpu),
        can_compile_for_gpus=not has_gpu or can_compile_for_gpu(),
    )
    layout = Layout.from_own_rows(options.width, rows.group_count, len(rows.x), options.batch_count)
    request = WorkerRequest(options.epoch_count, device=device, pass_count=options.epoch_count)
    plan = plan_workers(layout, available, request, spools_rows=False)
    owned = OwnedRows.project(rows, schema, options.width)
    with create_progress_bar("Encrypting the rows", layout.block_count, "block") as progress:
        secret_key, evaluation_keys = generate_local_keys(get_rotation_steps(plan.layout))
        encrypt = secret_key.create_encryptor()

        def read_block(indices: np.ndarray) -> bytes:
            block = encrypt_block(owned.projected, indices, encrypt, layout.replica_count)
            progress.update()
            return block

        blocks = [
            BlockSource(batch_index, "X", partial(read_block, indices))
            for batch_index, batch in enumerate(rows.batches)
            for indices in split_into_blocks(batch)
        ]
        evaluator = create_evaluator(evaluation_keys, plan.layout, plan.resources)
        return owned.create_key_holder(
            secret_key, plan.layout, Worker(evaluator, plan.layout, blocks)
        )


def predict_under_encryption(network: Network, schema: Schema, features: np.ndarray) -> Predictions:
    """Encrypt `features`, and evaluate a quadratic `network` on the ciphertexts."""
    if not len(features):
        return network.predict(features)
    layout = Layout(features.shape[1] + 1, 1, ())
    secret_key, evaluation_keys = generate_local_keys(get_rotation_steps(layout))
    encrypt, zeros = secret_key.create_encryptor(), np.zeros(len(features), int)
    rows = PlaintextAggregator(transform_inputs(features, schema), zeros, zeros, 1, [])
    blocks = (
        (len(indices), BlockSource(0, "the table", partial(encrypt_block, rows, indices, encrypt)))
        for indices in split_into_blocks(np.arange(len(features)))
    )
    return predict_blocks(network, schema, (secret_key, evaluation_keys), layout, blocks)


def predict_blocks(
    network: Network,
    schema: Schema,
    keys: tuple[SecretKey, KeySource],
    layout: Layout,
    blocks: Iterable[tuple[int, BlockSource]],
) -> Predictions:
    """Evaluate each (row count, block), as many at a time as fit in memory."""
    weights, constant = extract_weights(network, schema), 1 / compute_norm_bound(schema)
    resources = WorkerResources("cpu", joblib.cpu_count())
    evaluator, outputs = create_evaluator(keys[1], layout, resources), []
    chunk_size = np.clip(
        resources.row_memory_bytes // layout.block_bytes, 1, MAX_PREDICTION_BLOCK_COUNT
    )
    for chunk in batched(blocks, int(chunk_size)):
        row_counts, sources = zip(*chunk, strict=True)
        key_holder = KeyHolder(keys[0], layout, constant, Worker(evaluator, layout, sources))
        outputs.append(key_holder.compute_outputs(weights, row_counts))
    return convert_outputs(np.concatenate(outputs))
