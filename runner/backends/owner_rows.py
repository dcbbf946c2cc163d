"""Train on owners' encrypted rows: lay out their blocks, and reach the workers that hold them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import WorkerPool
from fairveil.models.ckks.noise import NoisedPool
from fairveil.models.ckks.noised_key_holder import NoisedKeyHolder
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.encrypted.config import MIN_BATCH_SIZE
from fairveil.models.linear.inputs import compute_norm_bound
from fairveil.models.privacy.cluster_noise import ClusterNoise, RowPart
from fairveil.runner.backends.actors import open_actor_pool
from fairveil.runner.backends.channel import ClusterClient, RemoteWorkers, ShardingRequest
from fairveil.runner.backends.location import OwnerLocation, open_owner_location
from fairveil.tasks.config import DataConfig
from fairveil.tasks.multiparty.key_files import SecretKeyBundle
from fairveil.tasks.multiparty.row_files import RowFile, compute_fingerprint


@dataclass(frozen=True, eq=False)
class OwnerRows:
    """The rows that train, among the files at `location`."""

    location: OwnerLocation
    training_parts: tuple[RowPart, ...] = ()  # empty for all

    @property
    def keys(self) -> SecretKeyBundle:
        return self.location.keys

    @property
    def files(self) -> Sequence[RowFile]:
        return self.location.files

    @property
    def row_files(self) -> list[RowFile]:
        return [file for file in self.files if file.content == "rows"]

    @property
    def name(self) -> str:
        first, *others = self.row_files
        return Path(first.name).name + (f" and {len(others)} more" if others else "")

    @property
    def row_count(self) -> int:
        return self.count_rows(*self.training_parts)

    def count_rows(self, *parts: RowPart) -> int:
        return sum(file.count_rows(*parts) for file in self.row_files)

    def create_layout(self, batch_count: int) -> Layout:
        """A batch consists of whole blocks, assigned round-robin so that it mixes the owners."""
        schema = self.keys.public_bundle.schema
        has_ungrouped = not all(f.has_groups for f in self.row_files)
        block_sizes = [
            file.block_sizes[block]
            for file in self.row_files
            for block in file.list_blocks(*self.training_parts)
        ]
        for count in range(min(batch_count, len(block_sizes)), 0, -1):
            batches = np.arange(len(block_sizes)) % count
            if (batch_sizes := np.bincount(batches, block_sizes)).min() >= MIN_BATCH_SIZE:
                break
        return Layout(
            width=schema.inputs.feature_count + 1,
            group_count=len(schema.groups) + has_ungrouped,
            batch_sizes=tuple(batch_sizes.astype(int).tolist()),
            block_batches=tuple(batches.tolist()),
            has_ungrouped=has_ungrouped,
        )

    @contextmanager
    def open_key_holder(
        self, plan: ShardingPlan, noise: ClusterNoise | None
    ) -> Iterator[KeyHolder]:
        bundle = self.keys.public_bundle
        with ExitStack() as stack:
            workers: WorkerPool
            if isinstance(store := self.location.store, ClusterClient):
                sharding = ShardingRequest(
                    fingerprint=compute_fingerprint(self.files),
                    plan=plan,
                    parts=self.training_parts,
                )
                workers = RemoteWorkers(store, sharding)
            else:
                blocks = store.list_training_blocks(self.training_parts)
                actors = stack.enter_context(open_actor_pool(plan, bundle.evaluation_keys, blocks))
                workers = NoisedPool(actors, bundle.noise_adder, plan.layout.width)
            arguments = (
                self.keys.secret_key,
                plan.layout,
                1 / compute_norm_bound(bundle.schema.inputs),
                workers,
                any(file.has_null_rows for file in self.files),
            )
            yield NoisedKeyHolder(*arguments, noise=noise) if noise else KeyHolder(*arguments)


def open_owner_rows(data: DataConfig) -> OwnerRows:
    """With `data.holdout`, the rows that the owners held out train too."""
    rows = OwnerRows(open_owner_location(data), () if data.holdout else ("training",))
    for file in rows.files[: len(data.encrypted)]:
        if file.content in ("audit", "scores"):
            hint = "`fairveil audit`" if file.content == "audit" else "data.scores"
            raise UserError(f"data.encrypted: {file.name} has no rows. Give it to {hint}.")
    if not rows.row_files:
        raise UserError(f"{rows.files[0].name} has no rows to train on, and no other file has.")
    return rows
