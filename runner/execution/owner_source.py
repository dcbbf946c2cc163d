"""Training rows that their owners encrypted, behind the interface of a table."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import ClassVar

from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.planning import plan_workers
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.errors import UserError
from fairveil.models.privacy.cluster_noise import ClusterNoise
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.system.resources import ComputeResources
from fairveil.runner.backends.owners import OwnerRows
from fairveil.runner.execution.sources import ImageServices, TableSource
from fairveil.tasks.methods import Method
from fairveil.tasks.multiparty.holdout import encode_holdout, partition_holdout
from fairveil.tasks.multiparty.row_files import compute_fingerprint
from fairveil.tasks.splits.encoded import DatasetSplits, OwnerHoldout
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.roles import MIN_GROUP_SIZE


@dataclass(frozen=True, eq=False)
class OwnerSource(TableSource):
    """Training rows that their owners encrypted. `table` is the key holder's holdout."""

    rows: OwnerRows
    is_local_only: ClassVar[bool] = True

    @property
    def name(self) -> str:
        first, *others = self.rows.row_files
        return Path(first.name).name + (f" and {len(others)} more" if others else "")

    @cached_property
    def fingerprint(self) -> str:
        return super().fingerprint + compute_fingerprint(self.rows.files)

    def describe(self) -> list[str]:
        return [file.describe() for file in self.rows.files]

    def validate_method(self, method: Method) -> None:
        if "ciphertext" not in method.tags.input_types:
            raise UserError(
                f"{self.name} is encrypted, so only `kind: encrypted` with "
                "`encryption: ckks` can train on it. Remove the other methods from the study."
            )
        if method.tags.selection_rate and not self.data.holdout:
            raise UserError("method.selection_rate needs data.holdout. Or set method.threshold.")
        if method.tags.has_bound and not (self.data.holdout or self.rows.count_rows("test")):
            raise UserError(
                f"method.max_gap and min_ratio count decisions on held-out rows, and {self.name} "
                "has none. Give data.holdout, or have the owners encrypt with --id and --index-out."
            )

    def partition(self, method: Method, seed: int) -> Partition:
        return partition_holdout(self.table, self.data, seed, is_private=bool(method.tags.epsilon))

    def count_training_rows(self, partition: Partition) -> int:
        return self.rows.row_count

    def count_held_out_rows(self, partition: Partition) -> tuple[int, int]:
        if self.data.holdout:
            return super().count_held_out_rows(partition)
        return self.rows.count_rows("validation"), self.rows.count_rows("test")

    def compute_training_fingerprint(self, partition: Partition) -> str:
        return compute_fingerprint(self.rows.files)

    def needs_private_schema(self) -> bool:
        return False

    def encode(
        self, partition: Partition, method: Method, seed: int, services: ImageServices
    ) -> DatasetSplits:
        splits = encode_holdout(
            self.table,
            partition,
            self.data,
            self.rows.keys.public_bundle,
            services.extract_features,
        )
        metadata = replace(
            splits.metadata,
            name=self.name,
            key_holder_epsilon=self.data.get_key_holder_epsilon(),
            is_remote=bool(self.data.cluster),
        )
        owner_holdout, row_counts = None, self.count_held_out_rows(partition)
        if any(row_counts) and not self.data.holdout:
            owner_holdout = OwnerHoldout(
                self.rows.files, self.rows.location.get_count_service(), row_counts
            )
        return replace(
            splits,
            metadata=metadata,
            is_schema_public=True,
            encrypted_row_count=self.rows.row_count,
            owner_holdout=owner_holdout,
        )

    def plan_encryption(
        self, splits: DatasetSplits, method: Method, available: ComputeResources
    ) -> ShardingPlan | None:
        options = method.config.get_encryption_options(self.rows.row_count, has_owners=True)
        assert options
        return plan_workers(
            self.rows.create_layout(options.batch_count),
            self.rows.location.remote_resources or available,
            workers=options.workers,
            device=method.config.device,
            spools_rows=False,
        )

    def open_key_holder(
        self, splits: DatasetSplits, plan: ShardingPlan, noise_log_path: Path
    ) -> AbstractContextManager[KeyHolder]:
        epsilon = self.data.get_key_holder_epsilon()
        split_id = f"{compute_fingerprint(self.rows.files)[:16]} {self.rows.training_parts}"
        noise = ClusterNoise.create(epsilon, self.rows.count_rows(), noise_log_path, split_id)
        return self.rows.open_key_holder(plan, noise)

    def share_moments(self, key_holder: KeyHolder, method: Method, steps_root: Path) -> None:
        """The cluster's noised moments are stored, so that a resumed study draws no others."""
        epsilon = self.data.get_key_holder_epsilon()
        options = method.config.get_encryption_options(
            self.rows.row_count, has_owners=True, has_cluster_noise=bool(epsilon)
        )
        if not (options and options.needs_moments):
            return
        key_holder = key_holder.with_epoch_count(options.epoch_count)
        key = repr((self.data.model_dump_json(), key_holder.moments_key)).encode()
        (directory := steps_root / f"moments-{sha256(key).hexdigest()[:16]}").mkdir(exist_ok=True)
        recorder = StepRecorder(directory if epsilon else None)
        moments = key_holder.get_cached_moments(
            lambda: recorder.load_or_compute(lambda: [key_holder.compute_moments()])[0]
        )
        sizes = moments[:, -1, -1].reshape(-1, 2).sum(axis=1) / key_holder.constant**2
        for name, size in zip(self.table.metadata.group_names, sizes, strict=False):
            if key_holder.layout.has_ungrouped and method.tags.is_fair and size < MIN_GROUP_SIZE:
                raise UserError(
                    f"{self.name}: the overlap with the attribute owner's people has under "
                    f"{MIN_GROUP_SIZE} training rows of group {name!r}, which is too small to "
                    "measure."
                )
