"""Encrypt training rows, and keep them on Ray actors for as long as trials need them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fairveil.models.ckks.circuit import get_rotation_steps
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.owner import encrypt_rows
from fairveil.models.ckks.owning_key_holder import OwnedRows
from fairveil.models.ckks.secret_key import generate_keys
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.runner.backends.actors import open_actor_pool
from fairveil.tasks.io.container import spool_parts
from fairveil.tasks.io.stored_blocks import StoredBlock


@contextmanager
def encrypt_on_actors(
    rows: OwnedRows, plan: ShardingPlan, show_status: Callable[[str], None] = lambda _: None
) -> Iterator[KeyHolder]:
    """Encrypt `rows` under fresh keys. This process is both the owner and the key holder."""
    layout = plan.layout
    secret_key, _, evaluation_keys = generate_keys(get_rotation_steps(layout))

    def encrypt_blocks() -> Iterator[bytes]:
        blocks = encrypt_rows(rows.projected, secret_key.create_encryptor(), layout.replica_count)
        for count, block in enumerate(blocks, 1):
            show_status(f"encrypted {count:,} of {layout.block_count:,} blocks of rows")
            yield block
        show_status("starting the workers")

    with (
        spool_parts(encrypt_blocks()) as parts,
        open_actor_pool(plan, evaluation_keys, list(map(StoredBlock, parts))) as pool,
    ):
        yield rows.create_key_holder(secret_key, layout, pool)
