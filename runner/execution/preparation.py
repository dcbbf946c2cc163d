"""Load, partition and encode each trial's data, doing the work that trials share only once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import ray

from fairveil.models.errors import UserError
from fairveil.models.preprocessing.private_schema import estimate_schema
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.privacy.fit_budgets import PrivacyBudgets
from fairveil.runner.backends.owners import open_owner_rows
from fairveil.runner.cluster.session import RaySession, get_driver_node_resource
from fairveil.runner.config.study import Study, Trial
from fairveil.runner.execution.owner_source import OwnerSource
from fairveil.runner.execution.sources import ImageSource, TableSource
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.methods import Method
from fairveil.tasks.multiparty.holdout import load_holdout
from fairveil.tasks.splits.encoded import (
    DatasetSplits,
    create_splits,
    encode_splits,
    encode_splits_privately,
)
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.table import LabeledTable, extract_labels_and_groups

if TYPE_CHECKING:
    from fairveil.models.vision.feature_cache import CachedFeatures


@dataclass(frozen=True, eq=False)
class PreparedDataset:
    source: TableSource
    partition: Partition
    splits: DatasetSplits


class DataPreparer:
    """Trials that can share their rows get the same `PreparedDataset`.

    `schemas` holds those that were estimated under ε, by data set. One that is there is used again,
    since a second estimate would be a release that no budget covers.
    """

    def __init__(
        self, study: Study, session: RaySession, device: str, log: Callable[[str], None]
    ) -> None:
        """`device` runs the backbone, if there are images."""
        self._study, self._session, self.device, self.log = study, session, device, log
        self.schemas: dict[str, Schema] = {}
        self._cache: dict[tuple[str, str], Any] = {}

    def get_source(self, data: DataConfig) -> TableSource:
        return self._get_cached("source", data.model_dump_json(), lambda: self._load_source(data))

    def add_source(self, source: TableSource) -> None:
        """One that is already loaded."""
        self._cache["source", source.data.model_dump_json()] = source

    def compute_fingerprint(self, data: DataConfig) -> str:
        return self.get_source(data).fingerprint

    def get_partition_key(self, trial: Trial) -> str:
        data, method = trial.configuration.data, trial.configuration.method
        return _compute_digest(
            data.model_dump_json(), trial.split_seed, self.get_source(data).get_encoding_key(method)
        )

    def get_partition(self, trial: Trial) -> Partition:
        source, method = self.get_source(trial.configuration.data), trial.configuration.method
        return self._get_cached(
            "partition",
            self.get_partition_key(trial),
            lambda: source.partition(method, trial.split_seed),
        )

    def open_budgets(self, trial: Trial) -> PrivacyBudgets | None:
        source, partition = self.get_source(trial.configuration.data), self.get_partition(trial)
        return PrivacyBudgets.from_tags(
            trial.configuration.method.tags,
            source.count_training_rows(partition),
            sum(source.count_held_out_rows(partition)),
            has_public_holdout=source.table.metadata.has_public_holdout,
        )

    def prepare_dataset(self, trial: Trial) -> PreparedDataset:
        source, method = self.get_source(trial.configuration.data), trial.configuration.method
        source.validate_method(method)
        validate_columns(source.table, method)
        key, partition = self.get_partition_key(trial), self.get_partition(trial)
        if method.tags.is_existing:
            splits = create_splits(
                source.table, partition, Schema(columns=()), source.table.baseline
            )
            return self._get_cached(
                "existing",
                key,
                lambda: PreparedDataset(source, partition, replace(splits, is_schema_public=True)),
            )
        budgets = self.open_budgets(trial)
        budget = budgets.training if budgets and source.needs_private_schema() else None
        if budget and source.table.is_fully_declared:  # no release, so other ε may share it
            schema = estimate_schema(
                source.table.inputs.iloc[partition.train],
                source.table.declared,
                budget,
                (),
                source.table.segment_count,
            )
            return self._get_cached(
                "dataset",
                _compute_digest(key, schema),
                lambda: PreparedDataset(
                    source,
                    partition,
                    replace(encode_splits(source.table, partition, schema), is_schema_public=True),
                ),
            )
        key = _compute_digest(key, budget.epsilon, budget.delta) if budget else key

        def encode() -> PreparedDataset:
            if not budget:
                return PreparedDataset(
                    source, partition, source.encode(partition, method, trial.split_seed, self)
                )
            splits = encode_splits_privately(source.table, partition, budget, self.schemas.get(key))
            self.schemas[key] = splits.schema
            return PreparedDataset(source, partition, splits)

        return self._get_cached("dataset", key, encode)

    def get_fingerprint_tags(self, trial: Trial) -> dict[str, str]:
        """For MLflow. Under ε, a fingerprint would confirm a guess about the protected rows."""
        source, partition = self.get_source(trial.configuration.data), self.get_partition(trial)
        computations, has_epsilon = {}, trial.configuration.method.tags.epsilon
        # Under `resplit`, test rows are other trials' training rows.
        if not self._study.file.resplit and (
            not has_epsilon or source.table.metadata.has_public_holdout
        ):
            computations["test_fingerprint"] = lambda: source.table.compute_fingerprint(
                partition.test
            )
        if not has_epsilon:
            computations["data_fingerprint"] = lambda: source.compute_training_fingerprint(
                partition
            )
        key = self.get_partition_key(trial)
        return {
            name: self._get_cached(name, key, compute) for name, compute in computations.items()
        }

    def extract_features(self, caches: list[CachedFeatures]) -> None:
        """Run the frozen layers in Ray tasks, on this node, which has the images and the cache."""
        from fairveil.models.vision.feature_cache import (
            fill_chunk,
            list_missing_chunks,
            reserve_features,
        )

        self._session.enter_context(reserve_features(caches, self.log))  # until the study ends
        if not (chunks := [chunk for cache in caches for chunk in list_missing_chunks(cache)]):
            return
        done_count, total_count = 0, sum(map(len, chunks))
        self._session.start()
        # By default Ray starts a new process for each task that has a GPU.
        remote = ray.remote(
            num_gpus=int(self.device == "cuda"), max_calls=0, resources=get_driver_node_resource()
        )
        task: Any = remote(fill_chunk)
        pending = [task.remote(chunk, self.device) for chunk in chunks]
        while pending:
            self.log(f"Running the backbone: {done_count:,} of {total_count:,} images are cached.")
            (finished,), pending = ray.wait(pending)
            try:
                done_count += ray.get(finished)
            except UserError as error:
                raise getattr(error, "cause", error) from None

    def _load_source(self, data: DataConfig) -> TableSource:
        if data.has_owners:
            rows = open_owner_rows(data)
            return OwnerSource(data, load_holdout(rows.keys.public_bundle.schema, data), rows)
        table = extract_labels_and_groups(
            load_source(data, self._study.plugins, self._study.frames), data
        )
        return (ImageSource if table.image_files else TableSource)(data, table)

    def _get_cached[Value](self, kind: str, key: str, compute: Callable[[], Value]) -> Value:
        if (kind, key) not in self._cache:
            self._cache[kind, key] = compute()
        return self._cache[kind, key]


def validate_columns(table: LabeledTable, method: Method) -> None:
    if table.weights is not None and (method.tags.epsilon or not method.tags.accepts_weights):
        raise UserError(
            f"kind {method.kind} cannot use "
            f"data.sample_weight{' under method.epsilon' * bool(method.tags.epsilon)}. Remove one "
            "of the two."
        )
    if method.tags.is_existing and table.baseline is None:
        raise UserError("kind existing needs data.baseline_score or data.baseline_prediction.")


def _compute_digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()[:16]
