"""Encrypted neighbors: two runs with the same encryption randomness, which differ in one row."""

from dataclasses import dataclass, replace

import numpy as np
import tenseal.sealapi as seal

from fairveil.models.ckks.context import encode_slots, get_context
from fairveil.models.ckks.layout import get_row_slots
from fairveil.models.ckks.messages import Block
from fairveil.models.ckks.parameters import ROW_SCALE, SLOT_COUNT
from fairveil.models.ckks.serialization import load_object, save_object
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.quadratic.labels import encode_outputs
from tests.support.ckks import RecordingPool, create_key_holder, get_evaluator


@dataclass
class ReplayingPool:
    """Executes another pool's requests, in order, in place of those that it is given."""

    pool: RecordingPool
    requests: list

    def execute_request(self, _):
        return self.pool.execute_request(self.requests[len(self.pool.requests)])


def subtract_from_slot(data, slot, value):
    ciphertext, slots = load_object(data, seal.Ciphertext, "block"), np.zeros(SLOT_COUNT, complex)
    slots[slot] = ROW_SCALE * value
    seal.Evaluator(get_context()).sub_plain_inplace(ciphertext, encode_slots(slots))
    return save_object(ciphertext)


def create_neighboring_key_holders(keys, rows, row_index, replica_count=1):
    """Give the second a null row at `row_index` of the first block. Call the first one first."""
    key_holder = create_key_holder(keys, rows, view_count=2, replica_count=replica_count)
    first, *others = key_holder.workers.blocks
    block = Block.from_bytes(first.read(), "block")
    slots = get_row_slots(row_index + 1, replica_count)[:, -1]
    is_group = np.arange(rows.group_count) == rows.sensitive_features[row_index]
    label = encode_outputs(rows.target, rows.labels[[row_index]])[0] @ [1, 1j]

    def subtract_row(ciphertexts, values):
        pairs = zip(ciphertexts, values, strict=True)
        return [subtract_from_slot(data, slots, value) for data, value in pairs]

    data = Block(
        features=subtract_row(block.features, rows.x[row_index]),
        indicators=subtract_row(block.indicators, is_group * label),
    ).to_bytes()
    blocks = [BlockSource(0, "rows", lambda: data), *others]
    pool = RecordingPool(get_evaluator(keys[2]), key_holder.layout, blocks, 1)
    replaying = ReplayingPool(pool, key_holder.workers.requests)
    return key_holder, replace(key_holder, workers=replaying, _cache={})
