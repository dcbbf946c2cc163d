"""Run the owner, a worker and the key holder in this process, under fresh keys."""

from collections.abc import Iterable, Sequence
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
from fairveil.models.data import Predictions, decide_by_scores
from fairveil.models.fairness.shifts import ShiftedPredictor, apply_shifts
from fairveil.models.linear.inputs import (
    build_input_transform,
    compute_norm_bound,
    transform_inputs,
)
from fairveil.models.nn.array_network import convert_outputs
from fairveil.models.nn.network import Network
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.conversion import convert_linear_functions, extract_weights
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights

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


def predict_under_encryption(
    network: Network, schema: Schema, features: np.ndarray, shifted: ShiftedPredictor | None = None
) -> Predictions:
    """Encrypt `features`, and evaluate a quadratic `network` on the ciphertexts.

    The linear shifts of `shifted` are evaluated on them too, and applied after decryption.
    """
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
    return predict_blocks(network, schema, (secret_key, evaluation_keys), layout, blocks, shifted)


def predict_blocks(
    network: Network,
    schema: Schema,
    keys: tuple[SecretKey, KeySource],
    layout: Layout,
    blocks: Iterable[tuple[int, BlockSource]],
    shifted: ShiftedPredictor | None = None,
) -> Predictions:
    """Evaluate each (row count, block), as many at a time as fit in memory."""
    networks, norm_bound = [extract_weights(network, schema)], compute_norm_bound(schema)
    if shifted:
        shifts = np.linalg.solve(norm_bound * build_input_transform(schema), shifted.coefficients.T)
        networks.append(convert_linear_functions(shifts, norm_bound))
    resources = WorkerResources("cpu", joblib.cpu_count())
    evaluator, outputs = create_evaluator(keys[1], layout, resources), []
    chunk_size = np.clip(
        resources.row_memory_bytes // layout.block_bytes, 1, MAX_PREDICTION_BLOCK_COUNT
    )
    for chunk in batched(blocks, int(chunk_size)):
        row_counts, sources = zip(*chunk, strict=True)
        key_holder = KeyHolder(keys[0], layout, 1 / norm_bound, Worker(evaluator, layout, sources))
        outputs.append([_compute_outputs(key_holder, weights, row_counts) for weights in networks])
    by_network = list(map(np.concatenate, zip(*outputs, strict=True)))
    predictions = convert_outputs(by_network[0])
    if not shifted:
        return predictions
    assert predictions.scores is not None
    return decide_by_scores(apply_shifts(predictions.scores, by_network[1], shifted.knots))


def _compute_outputs(
    key_holder: KeyHolder, weights: QuadraticWeights, row_counts: Sequence[int]
) -> np.ndarray:
    """Evaluate a network of any size. One request covers `HIDDEN_SIZE` units and two outputs."""
    pairs, output_count = [], len(weights.bias)
    w2 = np.pad(weights.w2, [(0, 0), (0, output_count % 2)])
    bias = np.pad(weights.bias, (0, output_count % 2))
    for first in range(0, output_count, 2):
        pair, terms = slice(first, first + 2), []
        units = np.flatnonzero(w2[:, pair].any(axis=1))
        for start in range(0, max(1, len(units)), HIDDEN_SIZE):
            selected = units[start : start + HIDDEN_SIZE]
            padding = 0, HIDDEN_SIZE - len(selected)
            part = QuadraticWeights(
                np.pad(weights.w1[:, selected], [(0, 0), padding]),
                np.pad(w2[selected, pair], [padding, (0, 0)]),
                np.zeros(2) if start else bias[pair],
            )
            terms.append(key_holder.compute_outputs(part, row_counts))
        pairs.append(np.sum(terms, axis=0))
    return np.hstack(pairs)[:, :output_count]
