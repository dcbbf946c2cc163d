"""Encrypt training rows, and keep them on Ray actors for as long as trials need them."""

from collections.abc import Iterator
from contextlib import contextmanager

from fairveil.models.ckks.circuit import get_rotation_steps
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.owner import encrypt_rows
from fairveil.models.ckks.secret_key import generate_keys
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.runner.backends.actors import open_actor_pool
from fairveil.tasks.io.container import spool_parts
from fairveil.tasks.io.stored_blocks import StoredBlock


@contextmanager
def encrypt_on_actors(rows: PlaintextAggregator, plan: ShardingPlan) -> Iterator[KeyHolder]:
    """Under fresh keys. This process is both the owner and the key holder."""
    secret_key, _, evaluation_keys = generate_keys(get_rotation_steps(plan.layout))
    with (
        spool_parts(encrypt_rows(rows, secret_key.create_encryptor())) as parts,
        open_actor_pool(plan, evaluation_keys, list(map(StoredBlock, parts))) as pool,
    ):
        yield KeyHolder(secret_key, plan.layout, rows.constant, pool, rows.has_null_rows)
