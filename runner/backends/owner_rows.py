"""Train on owners' encrypted rows: lay out their blocks, and reach the workers that hold them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import EmptyPool, WorkerPool
from fairveil.models.ckks.moment_sources import (
    JoinedSums,
    MomentSource,
    MomentSources,
    RowMoments,
    StoredMoments,
)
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
from fairveil.tasks.multiparty.row_files import TRAINING_CONTENTS, RowFile, compute_fingerprint


@dataclass(frozen=True, eq=False)
class OwnerRows:
    """The training rows among the files at `location`."""

    location: OwnerLocation
    training_parts: tuple[RowPart, ...] = ()  # empty for all

    @property
    def keys(self) -> SecretKeyBundle:
        return self.location.keys

    @property
    def files(self) -> Sequence[RowFile]:
        return self.location.files

    @property
    def training_files(self) -> list[RowFile]:
        """The files that hold rows, or only the rows' sums."""
        return [file for file in self.files if file.content in TRAINING_CONTENTS]

    @property
    def row_files(self) -> list[RowFile]:
        return [file for file in self.files if file.content == "rows"]

    @property
    def name(self) -> str:
        first, *others = self.training_files
        return Path(first.name).name + (f" and {len(others)} more" if others else "")

    @property
    def row_count(self) -> int:
        return self.count_rows(*self.training_parts)

    def count_rows(self, *parts: RowPart) -> int:
        return sum(file.count_rows(*parts) for file in self.training_files)

    def validate_for_steps(self, epoch_count: int) -> None:
        """Raise `UserError` if the server refuses gradient steps, or a file has only sums."""
        if limit := self.location.limit:
            raise UserError(
                f"the server runs under --max-epsilon {limit.max_epsilon:g}, and so takes no "
                f"gradient steps. This study takes {epoch_count} epoch(s). Remove method.epochs, "
                "method.optimizer and method.precondition."
            )
        for file in self.training_files:
            if file.content == "sums":
                raise UserError(
                    f"{file.name} holds only sums, and this study takes {epoch_count} epoch(s) of "
                    "gradient steps on the rows. Have its owner run `fairveil encrypt` without "
                    "--sums-only, or set method.epochs to 0."
                )

    def needs_workers_for_moments(self, *, is_noised: bool) -> bool:
        """Return whether workers must compute second moments that a file does not store.

        With `is_noised`, all groups share their second moments, so a file need not store each
        group's.
        """
        return not all(f.has_moments and (f.has_groups or is_noised) for f in self.row_files)

    def create_layout(self, batch_count: int) -> Layout:
        """Assign the files' blocks in turn to at most `batch_count` batches, to mix the owners.

        There are fewer batches if one would have under `MIN_BATCH_SIZE` rows.
        """
        block_sizes = [
            file.block_sizes[block]
            for file in self.row_files
            for block in file.list_blocks(*self.training_parts)
        ]
        for count in range(min(batch_count, len(block_sizes)), 0, -1):
            batches = np.arange(len(block_sizes)) % count
            if (batch_sizes := np.bincount(batches, block_sizes)).min() >= MIN_BATCH_SIZE:
                break
        return self._create_layout(tuple(batch_sizes.astype(int).tolist()), tuple(batches.tolist()))

    @contextmanager
    def open_key_holder(
        self, plan: ShardingPlan | None, noise: ClusterNoise | None
    ) -> Iterator[KeyHolder]:
        """Yield the key holder of all the files. `plan` is for the workers that hold their rows."""
        bundle = self.keys.public_bundle
        constant = 1 / compute_norm_bound(bundle.schema.inputs)
        is_complete = plan and self.row_files == self.training_files
        layout = plan.layout if plan and is_complete else self._create_layout((self.row_count,))
        with self._open_workers(plan) as workers:
            arguments = (
                self.keys.secret_key,
                layout,
                constant,
                workers,
                any(file.has_null_rows for file in self.files),
                self._select_moment_sources(RowMoments(layout, constant, workers), bool(noise)),
            )
            yield NoisedKeyHolder(*arguments, noise=noise) if noise else KeyHolder(*arguments)

    def _create_layout(
        self, batch_sizes: tuple[int, ...], block_batches: tuple[int, ...] = ()
    ) -> Layout:
        schema = self.keys.public_bundle.schema
        has_ungrouped = not all(file.has_groups for file in self.row_files)
        return Layout(
            width=schema.inputs.feature_count + 1,
            group_count=len(schema.groups) + has_ungrouped,
            batch_sizes=batch_sizes,
            block_batches=block_batches,
            has_ungrouped=has_ungrouped,
        )

    @contextmanager
    def _open_workers(self, plan: ShardingPlan | None) -> Iterator[WorkerPool]:
        bundle = self.keys.public_bundle
        if not plan:
            yield EmptyPool()
        elif isinstance(store := self.location.store, ClusterClient):
            fingerprint, parts = compute_fingerprint(self.files), self.training_parts
            yield RemoteWorkers(
                store, ShardingRequest(fingerprint=fingerprint, plan=plan, parts=parts)
            )
        else:
            blocks = store.list_training_blocks(self.training_parts)
            with open_actor_pool(plan, bundle.evaluation_keys, blocks) as actors:
                yield NoisedPool(actors, bundle.noise_adder, plan.layout.width)

    def _select_moment_sources(self, from_rows: RowMoments, is_noised: bool) -> MomentSources:
        """Select the files' stored moments, or `from_rows` if those are not sufficient.

        `from_rows` covers every file that has rows, so only files of sums are then added to it.
        """
        layout, parts = from_rows.layout, self.training_parts
        service = self.location.get_count_service()
        group_count = len(self.keys.public_bundle.schema.groups)

        def select_stored(*contents: str) -> tuple[StoredMoments, ...]:
            digests = tuple(file.digest for file in self.files if file.content in contents)
            stored = StoredMoments(layout, group_count, service.sum_moments, digests, parts)
            return (stored,) if digests else ()

        if self.needs_workers_for_moments(is_noised=is_noised):
            sources: tuple[MomentSource, ...] = (*select_stored("sums"), from_rows)
            return MomentSources(sources, sources)
        second = select_stored(*TRAINING_CONTENTS)
        if not layout.has_ungrouped:
            return MomentSources(second, second)
        digests = tuple(file.digest for file in self.row_files)
        joined = JoinedSums(layout, service.sum_strata, digests, parts)
        return MomentSources(second, (*select_stored("sums"), joined))


def open_owner_rows(data: DataConfig) -> OwnerRows:
    """Open the owners' files. With `data.holdout`, the rows that the owners held out train too."""
    rows = OwnerRows(open_owner_location(data), () if data.holdout else ("training",))
    for file in rows.files[: len(data.encrypted)]:
        if file.content in ("audit", "scores"):
            hint = "`fairveil audit`" if file.content == "audit" else "data.scores"
            raise UserError(f"data.encrypted: {file.name} has no rows. Give it to {hint}.")
    if not rows.training_files:
        raise UserError(f"{rows.files[0].name} has no rows to train on, and no other file has.")
    return rows
