"""How encrypted trials reach their training rows: encrypted here, or by the rows' owners."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Protocol

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout, get_batch_sizes
from fairveil.models.ckks.planning import plan_workers
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.config import MethodConfig
from fairveil.models.privacy.cluster_noise import ClusterNoise
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import create_plaintext_aggregator
from fairveil.models.target import BINARY_TARGET
from fairveil.runner.backends.encryption import encrypt_on_actors
from fairveil.runner.backends.owner_rows import OwnerRows
from fairveil.runner.storage.directory import NOISE_LOG_FILE
from fairveil.tasks.config import DataConfig
from fairveil.tasks.multiparty.row_files import compute_fingerprint
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.splits.roles import MIN_GROUP_SIZE


class EncryptedRows(Protocol):
    """The training rows as ciphertexts, which the trials of one plan share."""

    def plan_sharding(
        self, splits: DatasetSplits, config: MethodConfig, available: ComputeResources
    ) -> ShardingPlan | None:
        """Plan the workers that hold the rows.

        Args:
            splits: The trial's splits.
            config: The trial's hyperparameters.
            available: The resources of this machine or its cluster.

        Returns:
            The plan, or None for a method that trains on plaintext.

        Raises:
            UserError: If the resources do not suffice.
        """

    def open_key_holder(
        self, splits: DatasetSplits, plan: ShardingPlan, steps_root: Path
    ) -> AbstractContextManager[KeyHolder]:
        """Start the workers.

        Args:
            splits: The splits that `plan` was made for.
            plan: The result of `plan_sharding`.
            steps_root: The study's directory for unfinished work.

        Returns:
            A context in which the key holder can send requests to the workers.
        """

    def precompute_moments(
        self, key_holder: KeyHolder, config: MethodConfig, steps_root: Path
    ) -> None:
        """Compute the moments once in the driver, so that every trial gets a copy.

        Args:
            key_holder: The result of `open_key_holder`.
            config: The hyperparameters of a trial, which may need no moments.
            steps_root: The study's directory for unfinished work.
        """


@dataclass(frozen=True)
class LocallyEncryptedRows:
    """The `EncryptedRows` of a plaintext table, which this process encrypts under fresh keys."""

    def plan_sharding(
        self, splits: DatasetSplits, config: MethodConfig, available: ComputeResources
    ) -> ShardingPlan | None:
        if not (options := config.get_encryption_options(splits.train_row_count)):
            return None
        batch_sizes = get_batch_sizes(splits.train_row_count, options.batch_count)
        layout = Layout(splits.schema.feature_count + 1, splits.train.group_count, batch_sizes)
        return plan_workers(
            layout, available, workers=options.workers, device=config.device, spools_rows=True
        )

    def open_key_holder(
        self, splits: DatasetSplits, plan: ShardingPlan, steps_root: Path
    ) -> AbstractContextManager[KeyHolder]:
        rows = create_plaintext_aggregator(splits.train, splits.schema, plan.layout.batch_sizes)
        return encrypt_on_actors(rows, plan)

    def precompute_moments(
        self, key_holder: KeyHolder, config: MethodConfig, steps_root: Path
    ) -> None:
        options = config.get_encryption_options(sum(key_holder.batch_sizes))
        if options and options.needs_moments:
            key_holder.get_cached_moments()


@dataclass(frozen=True, eq=False)
class OwnerEncryptedRows:
    """The `EncryptedRows` in owners' files."""

    data: DataConfig
    rows: OwnerRows

    def plan_sharding(
        self, splits: DatasetSplits, config: MethodConfig, available: ComputeResources
    ) -> ShardingPlan | None:
        options = config.get_encryption_options(self.rows.row_count, has_owners=True)
        assert options
        return plan_workers(
            self.rows.create_layout(options.batch_count),
            self.rows.location.remote_resources or available,
            workers=options.workers,
            device=config.device,
            spools_rows=False,
        )

    def open_key_holder(
        self, splits: DatasetSplits, plan: ShardingPlan, steps_root: Path
    ) -> AbstractContextManager[KeyHolder]:
        noise = ClusterNoise.create(
            self.data.get_key_holder_epsilon(),
            self.rows.count_rows(),
            steps_root.parent / NOISE_LOG_FILE,
            split_id=f"{compute_fingerprint(self.rows.files)[:16]} {self.rows.training_parts}",
        )
        return self.rows.open_key_holder(plan, noise)

    def precompute_moments(
        self, key_holder: KeyHolder, config: MethodConfig, steps_root: Path
    ) -> None:
        """Also store the cluster's noised moments, so that a resumed study draws no others."""
        is_noised = bool(key_holder.noise)
        options = config.get_encryption_options(
            self.rows.row_count, has_owners=True, has_cluster_noise=is_noised
        )
        if not (options and options.needs_moments):
            return
        key_holder = key_holder.with_epoch_count(options.epoch_count)
        key = repr((self.data.model_dump_json(), key_holder.moments_key)).encode()
        (directory := steps_root / f"moments-{sha256(key).hexdigest()[:16]}").mkdir(exist_ok=True)
        recorder = StepRecorder(directory if is_noised else None)
        moments = key_holder.get_cached_moments(
            lambda: recorder.load_or_compute(lambda: [key_holder.compute_moments()])[0]
        )
        if key_holder.layout.has_ungrouped and config.get_fairness_goal().is_fair:
            stratum_sizes = moments[:, -1, -1] / key_holder.constant**2
            self._validate_overlap(BINARY_TARGET.unstack_strata(stratum_sizes).sum(axis=1))

    def _validate_overlap(self, group_sizes: Iterable[float]) -> None:
        for name, size in zip(
            self.rows.keys.public_bundle.schema.groups, group_sizes, strict=False
        ):
            if size < MIN_GROUP_SIZE:
                raise UserError(
                    f"{self.rows.name}: the overlap with the attribute owner's people has under "
                    f"{MIN_GROUP_SIZE} training rows of group {name!r}, which is too small to "
                    "measure."
                )
