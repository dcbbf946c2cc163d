"""Load, partition and encode each trial's data, doing the work that trials share only once."""

from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from fairveil.models.goals import PrivacyGoal
from fairveil.models.preprocessing.fitting import SchemaCost
from fairveil.models.preprocessing.schema import Schema
from fairveil.runner.config.study import Trial
from fairveil.runner.execution.image_source import BackboneRunner, ImageSource
from fairveil.runner.execution.owner_source import OwnerSource
from fairveil.runner.execution.sources import DataSource, TableSource, get_policy
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.table import LabeledTable, generalize_negative_label

TableLoader = Callable[[DataConfig], LabeledTable]


@dataclass(frozen=True, eq=False)
class PreparedDataset:
    source: DataSource
    partition: Partition
    splits: DatasetSplits


class _Cache(dict[Hashable, Any]):
    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self:
            self[key] = compute()
        return self[key]


@dataclass(frozen=True)
class SourceLoader:
    """Opens the `DataSource` of a `data` section.

    `study_goal` is the strictest guarantee in the study, since all trials share the labels' names.
    """

    load_table: TableLoader
    backbone_runner: BackboneRunner
    study_goal: PrivacyGoal

    def __call__(self, data: DataConfig) -> DataSource:
        if data.has_owners:
            return OwnerSource.open(data, self.backbone_runner)
        table = self.load_table(data)
        if table.metadata.create_policy(self.study_goal).protects_people:
            table = generalize_negative_label(table, data)
        if table.image_files:
            return ImageSource(data, table, self.backbone_runner)
        return TableSource(data, table)


class SourceCatalog:
    """A cache that loads each `data` section once, and draws each of its partitions once."""

    def __init__(self, load_source: Callable[[DataConfig], DataSource]) -> None:
        self._load_source, self._cache = load_source, _Cache()

    def get_source(self, data: DataConfig) -> DataSource:
        return self._cache.get_or_compute(data.model_dump_json(), lambda: self._load_source(data))

    def compute_fingerprint(self, data: DataConfig) -> str:
        return self.get_source(data).fingerprint

    def get_partition_key(self, trial: Trial) -> str:
        data, method = trial.configuration.data, trial.configuration.method
        method_key = self.get_source(data).get_partition_key(method)
        return _compute_digest(data.model_dump_json(), trial.split_seed, method_key)

    def get_partition(self, trial: Trial) -> Partition:
        source, method = self.get_source(trial.configuration.data), trial.configuration.method
        return self._cache.get_or_compute(
            self.get_partition_key(trial), lambda: source.partition(method, trial.split_seed)
        )

    def get_fingerprint_tags(self, trial: Trial, *, resplit: bool) -> dict[str, str]:
        """Return MLflow tags with digests of the training and test rows that may be read exactly.

        With `resplit`, the test rows are other trials' training rows, and get no digest.
        """

        def compute_tags() -> dict[str, str]:
            source, partition = self.get_source(trial.configuration.data), self.get_partition(trial)
            table, policy = source.table, get_policy(source, trial.configuration.method)
            tags = {}
            if not resplit and len(rows := policy.filter_holdout_rows(partition.test)):
                tags["test_fingerprint"] = table.compute_fingerprint(rows)
            if not policy.protects_people:
                encrypted = table.metadata.encrypted_fingerprint
                tags["data_fingerprint"] = encrypted or table.compute_fingerprint(partition.train)
            return tags

        return self._cache.get_or_compute(("tags", self.get_partition_key(trial)), compute_tags)


class DatasetPreparer:
    """A cache that gives one `PreparedDataset` to all trials that can share their encoded rows.

    A schema that is in `schemas` is reused, since under ε a second estimate would be a release that
    no budget covers. New schemas are added to `schemas`.
    """

    def __init__(self, catalog: SourceCatalog, schemas: MutableMapping[str, Schema]) -> None:
        self._catalog, self._schemas, self._cache = catalog, schemas, _Cache()

    def get_schema_key(self, trial: Trial) -> str:
        """Return a key that is equal for trials that share their schema."""
        goal = trial.configuration.method.privacy
        return _compute_digest(self._get_input_key(trial), goal.epsilon, goal.delta)

    def prepare_dataset(self, trial: Trial) -> PreparedDataset:
        method, catalog = trial.configuration.method, self._catalog
        source = catalog.get_source(trial.configuration.data)
        source.validate_method(method)
        partition, goal = catalog.get_partition(trial), method.privacy
        if (schema_key := self.get_schema_key(trial)) not in self._schemas:
            self._schemas[schema_key] = source.fit_schema(partition, method)
        schema = self._schemas[schema_key]
        table = source.table if schema.columns else source.table.drop_inputs()
        cost = SchemaCost.from_goal(table.undeclared_column_count, goal)
        return self._cache.get_or_compute(
            (self._get_input_key(trial), schema, cost),
            lambda: PreparedDataset(
                source, partition, source.encode(partition, schema, method, trial.split_seed)
            ),
        )

    def _get_input_key(self, trial: Trial) -> tuple[str, ...]:
        score_inputs = trial.configuration.method.tags.input_types & {"scores", "scored_table"}
        return self._catalog.get_partition_key(trial), *sorted(score_inputs)


def _compute_digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()[:16]
