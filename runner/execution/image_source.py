"""A table of images, whose features come from a backbone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ray

from fairveil.core.errors import UserError
from fairveil.core.settings import get_values
from fairveil.models.preprocessing.schema import Schema
from fairveil.runner.cluster.session import RaySession, get_driver_node_resource
from fairveil.runner.execution.encrypted_rows import LocallyEncryptedRows
from fairveil.runner.execution.sources import get_policy, validate_columns
from fairveil.tasks.config import DataConfig
from fairveil.tasks.methods import Method
from fairveil.tasks.splits.encoded import DatasetSplits, create_splits
from fairveil.tasks.splits.partition import Partition, partition_rows
from fairveil.tasks.splits.table import LabeledTable

if TYPE_CHECKING:
    from fairveil.models.vision.feature_cache import CachedFeatures

PROGRESS_STEP_COUNT = 10


@dataclass(frozen=True)
class BackboneRunner:
    """A runner of a backbone's frozen layers, in Ray tasks on this node.

    Only this node has the images and the feature cache.
    """

    session: RaySession
    device: str
    log: Callable[[str], None]

    def extract_features(self, caches: list[CachedFeatures]) -> None:
        """Fill `caches`. Progress is logged in tenths, so that it reveals no count of images."""
        from fairveil.models.vision.feature_cache import (
            fill_chunk,
            list_missing_chunks,
            reserve_features,
        )

        self.session.enter_context(reserve_features(caches, self.log))  # until the study ends
        if not (chunks := [chunk for cache in caches for chunk in list_missing_chunks(cache)]):
            return
        self.session.start()
        # By default Ray starts a new process for each task that has a GPU.
        remote = ray.remote(
            num_gpus=int(self.device == "cuda"), max_calls=0, resources=get_driver_node_resource()
        )
        task: Any = remote(fill_chunk)
        pending = [task.remote(chunk, self.device) for chunk in chunks]
        for step in range(PROGRESS_STEP_COUNT):
            self.log(f"Running the backbone: {step / PROGRESS_STEP_COUNT:.0%} done.")
            while (
                len(pending) > len(chunks) * (PROGRESS_STEP_COUNT - 1 - step) / PROGRESS_STEP_COUNT
            ):
                (finished,), pending = ray.wait(pending)
                try:
                    ray.get(finished)
                except UserError as error:
                    raise getattr(error, "cause", error) from None


@dataclass(frozen=True, eq=False)
class ImageSource:
    """The `DataSource` of a table of images.

    A method that accepts images reads the outputs of the backbone's frozen layers. Any other method
    reads the outputs of a bottleneck.
    """

    data: DataConfig
    table: LabeledTable
    backbone_runner: BackboneRunner

    encrypted_rows = LocallyEncryptedRows()
    is_local_only = True

    @cached_property
    def fingerprint(self) -> str:
        return self.table.compute_full_fingerprint()

    def validate_method(self, method: Method) -> None:
        validate_columns(self.table, method)
        if self.data.attention_path:
            get_policy(self, method).validate_attention_images()

    def get_partition_key(self, method: Method) -> object:
        return (
            get_policy(self, method).protects_people,
            _needs_bottleneck(method),
            *get_values(method.image_config).values(),
        )

    def partition(self, method: Method, seed: int) -> Partition:
        pretrain = _needs_bottleneck(method) and self._can_pretrain(method)
        policy = get_policy(self, method)
        return partition_rows(self.table, self.data, seed, policy, pretrain=pretrain)

    def count_split_rows(self, partition: Partition) -> tuple[int, int, int]:
        return partition.count_split_rows()

    def fit_schema(self, partition: Partition, method: Method) -> Schema:
        from fairveil.tasks.splits.images import create_image_schema  # slow to import

        return create_image_schema(self.table)

    def encode(
        self, partition: Partition, schema: Schema, method: Method, seed: int
    ) -> DatasetSplits:
        if "scores" in method.tags.input_types:
            return create_splits(self.table, partition, schema, self.table.baseline)
        from fairveil.models.vision.network import create_random_projection
        from fairveil.tasks.splits import images

        runner, config = self.backbone_runner, method.image_config
        backbone = images.load_configured_backbone(config)
        splits = images.extract_image_splits(
            self.table, partition, self.data, backbone, runner.extract_features
        )
        if not _needs_bottleneck(method):
            return splits
        if self._can_pretrain(method):
            runner.log(f"Pretraining the bottleneck on {len(partition.pretrain):,} other images.")
            network = images.pretrain_bottleneck(self.table, partition, config, seed, runner.device)
        else:
            runner.log(
                "Under method.epsilon, a random projection replaces the pretrained bottleneck. "
                "Public images in data.pretrain_path give a better model."
            )
            network = create_random_projection(backbone, config.pooling, seed)
        return images.apply_bottleneck(splits, network)

    def _can_pretrain(self, method: Method) -> bool:
        """Return whether there are images that pretraining, which adds no noise, may read."""
        readable = get_policy(self, method).filter_auxiliary_rows(self.table.labels)
        return bool(len(readable) or self.table.file_rows.pretrain_row_count)


def _needs_bottleneck(method: Method) -> bool:
    return "image" not in method.tags.input_types
