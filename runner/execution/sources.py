"""The three kinds of data behind one interface: tables, images, and owners' encrypted rows."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout, get_batch_sizes
from fairveil.models.ckks.planning import plan_workers
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.config import get_values
from fairveil.models.errors import UserError
from fairveil.models.quadratic.aggregator import create_plaintext_aggregator
from fairveil.models.system.resources import ComputeResources
from fairveil.runner.backends.encryption import encrypt_on_actors
from fairveil.tasks.config import DataConfig
from fairveil.tasks.methods import Method
from fairveil.tasks.splits.encoded import DatasetSplits, encode_splits
from fairveil.tasks.splits.partition import Partition, partition_rows
from fairveil.tasks.splits.table import LabeledTable

if TYPE_CHECKING:
    from fairveil.models.vision.feature_cache import CachedFeatures


class ImageServices(Protocol):
    """What encoding images needs from the runner."""

    device: str

    def extract_features(self, caches: list[CachedFeatures]) -> None: ...

    def log(self, message: str, /) -> None: ...


@dataclass(frozen=True, eq=False)
class TableSource:
    """A plaintext table. The other sources override what differs."""

    data: DataConfig
    table: LabeledTable
    is_local_only: ClassVar[bool] = False  # its trials need files that only this node has

    @property
    def name(self) -> str:
        return self.table.metadata.name

    @cached_property
    def fingerprint(self) -> str:
        """Of every row and name that a study reads, held-out rows included."""
        metadata = self.table.metadata
        file_rows = self.table.file_rows
        rows = (
            self.table.compute_fingerprint(slice(None)),
            sha256(file_rows.is_included.tobytes() + file_rows.leaders.tobytes()).digest(),
            file_rows.test_row_count,
            file_rows.pretrain_row_count,
        )
        subjects = (
            None
            if self.table.subject_ids is None
            else sha256(self.table.subject_ids.tobytes()).digest()
        )
        extra = [
            sha256(each.tobytes()).digest()
            for each in (self.table.weights, self.table.baseline)
            if each is not None
        ]
        names = *self.table.inputs.columns, *metadata.label_names, *metadata.group_names
        return sha256(repr((rows, subjects, extra, names, self.table.nominal)).encode()).hexdigest()

    def describe(self) -> list[str]:
        return []

    def validate_method(self, method: Method) -> None:
        method.validate_for_tables()

    def get_encoding_key(self, method: Method) -> object:
        """Methods with equal keys share their partition and their features."""
        return bool(method.tags.epsilon)

    def partition(self, method: Method, seed: int) -> Partition:
        return partition_rows(self.table, self.data, seed, is_private=bool(method.tags.epsilon))

    def count_training_rows(self, partition: Partition) -> int:
        return partition.count_rows("train")

    def count_held_out_rows(self, partition: Partition) -> tuple[int, int]:
        """The validation rows and the test rows."""
        return partition.count_rows("validation"), partition.count_rows("test")

    def compute_training_fingerprint(self, partition: Partition) -> str:
        return self.table.compute_fingerprint(partition.train)

    def needs_private_schema(self) -> bool:
        """Whether the encoding would otherwise be derived from the raw training rows."""
        return True

    def encode(
        self, partition: Partition, method: Method, seed: int, services: ImageServices
    ) -> DatasetSplits:
        return encode_splits(self.table, partition)

    def plan_encryption(
        self, splits: DatasetSplits, method: Method, available: ComputeResources
    ) -> ShardingPlan | None:
        if not (options := method.config.get_encryption_options(splits.train_row_count)):
            return None
        batch_sizes = get_batch_sizes(splits.train_row_count, options.batch_count)
        layout = Layout(splits.schema.feature_count + 1, splits.train.group_count, batch_sizes)
        return plan_workers(
            layout,
            available,
            workers=options.workers,
            device=method.config.device,
            spools_rows=True,
        )

    def open_key_holder(
        self, splits: DatasetSplits, plan: ShardingPlan, noise_log_path: Path
    ) -> AbstractContextManager[KeyHolder]:
        return encrypt_on_actors(
            create_plaintext_aggregator(splits.train, splits.schema, plan.layout.batch_sizes), plan
        )

    def share_moments(self, key_holder: KeyHolder, method: Method, steps_root: Path) -> None:
        """Compute them once in the driver, from which every trial gets a copy."""
        options = method.config.get_encryption_options(sum(key_holder.batch_sizes))
        if options and options.needs_moments:
            key_holder.get_cached_moments()


@dataclass(frozen=True, eq=False)
class ImageSource(TableSource):
    """A method reads the frozen layers' outputs if it can, and else a pretrained bottleneck."""

    is_local_only: ClassVar[bool] = True

    def validate_method(self, method: Method) -> None:
        """Every method can read images."""
        if (
            method.tags.epsilon
            and self.data.attention_path
            and not self.table.metadata.has_public_holdout
        ):
            raise UserError(
                "data.attention_path may hold training images, which method.epsilon would then "
                "not protect. Remove it, or set data.public_holdout if its images and the "
                "held-out ones are public."
            )

    def get_encoding_key(self, method: Method) -> object:
        return (
            super().get_encoding_key(method),
            _needs_bottleneck(method),
            self._is_projected(method),
            *get_values(method.image_config).values(),
        )

    def partition(self, method: Method, seed: int) -> Partition:
        pretrain = _needs_bottleneck(method) and not self._is_projected(method)
        return partition_rows(
            self.table, self.data, seed, pretrain=pretrain, is_private=bool(method.tags.epsilon)
        )

    def needs_private_schema(self) -> bool:
        return False

    def encode(
        self, partition: Partition, method: Method, seed: int, services: ImageServices
    ) -> DatasetSplits:
        from fairveil.models.vision.network import create_random_projection
        from fairveil.tasks.splits import images

        backbone = images.load_configured_backbone(method.image_config)
        splits = images.extract_image_splits(
            self.table, partition, self.data, backbone, services.extract_features
        )
        if not _needs_bottleneck(method):
            return splits
        if self._is_projected(method):
            services.log(
                "Under method.epsilon, a random projection replaces the pretrained bottleneck. "
                "Public images in data.pretrain_path give a better model."
            )
            return images.apply_bottleneck(
                splits, create_random_projection(backbone, method.image_config.pooling, seed)
            )
        services.log(f"Pretraining the bottleneck on {len(partition.pretrain):,} other images.")
        network = images.pretrain_bottleneck(
            self.table, partition, method.image_config, seed, services.device
        )
        return images.apply_bottleneck(splits, network)

    def _is_projected(self, method: Method) -> bool:
        """Pretraining adds no noise, so under ε it may read public images only."""
        has_public_images = self.table.metadata.is_public or self.table.file_rows.pretrain_row_count
        return bool(method.tags.epsilon) and not has_public_images


def _needs_bottleneck(method: Method) -> bool:
    return "image" not in method.tags.input_types
