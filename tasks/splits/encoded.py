"""A partitioned table, encoded as a trial reads it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.data import EncodedDataset, normalize_weights
from fairveil.models.disclosure import LOCAL_BUDGETS, NO_GUARANTEE, BudgetFactory, DisclosurePolicy
from fairveil.models.preprocessing.fitting import SchemaCost, fit_schema
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.target import AmountHint
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.roles import UnmergedGroups
from fairveil.tasks.splits.table import DatasetMetadata, LabeledTable

if TYPE_CHECKING:  # these import PyTorch, which encoding a table does not need
    from fairveil.models.vision.feature_cache import CachedFeatures
    from fairveil.models.vision.network import ImageNetworkState

MAX_ENCODED_VALUE_COUNT = 10**9  # rows × features, of four bytes each


@dataclass(frozen=True)
class ImageSplits:
    """The images and the network that are needed to explain and save a model of images."""

    column: str
    test: "CachedFeatures"
    attention: "CachedFeatures"  # the images over which attention maps are averaged
    attention_groups: np.ndarray
    network: "ImageNetworkState | None" = None  # the bottleneck that gave the features, if any


@dataclass(frozen=True)
class OwnerHoldout:
    """Validation and test rows that their owners keep, and score on request."""

    files: Any  # a sequence of `RowFile`
    service: Any  # a `CountService`
    row_counts: tuple[int, int]  # the numbers of validation rows and of test rows


@dataclass(frozen=True, eq=False)
class DatasetSplits:
    metadata: DatasetMetadata
    schema: Schema
    train: EncodedDataset
    validation: EncodedDataset
    test: EncodedDataset
    schema_cost: SchemaCost = field(default_factory=SchemaCost)
    encrypted_row_count: int = 0  # training rows that owners encrypted, and `train` therefore lacks
    images: ImageSplits | None = None
    owner_holdout: OwnerHoldout | None = None
    unmerged_test_groups: UnmergedGroups | None = None

    @property
    def train_row_count(self) -> int:
        return self.encrypted_row_count or self.train.public_row_count

    def count_split_rows(self) -> tuple[int, int, int]:
        """Return the public numbers of training, validation and test rows."""
        if self.owner_holdout:
            return self.train_row_count, *self.owner_holdout.row_counts
        return self.train_row_count, self.validation.public_row_count, self.test.public_row_count


def create_splits(
    table: LabeledTable, partition: Partition, schema: Schema, features: Any
) -> DatasetSplits:
    """Divide the rows of `table` and their `features` among the parts of `partition`.

    `features` is an array or a `CachedFeatures` with a row for each row of `table`.
    """
    select = features.__getitem__ if isinstance(features, np.ndarray) else features.select
    group_count = len(table.metadata.group_names)

    def create_dataset(name: str) -> EncodedDataset:
        indices = getattr(partition, name)
        return EncodedDataset(
            select(indices),
            table.labels[indices],
            table.sensitive_features[indices],
            group_count,
            None if table.weights is None else normalize_weights(table.weights[indices]),
            partition.inclusion_masks.get(name),
            partition.remote_counts.get(name, 0),
        ).with_target(schema.target)

    train, validation, test = map(create_dataset, ["train", "validation", "test"])
    unmerged = table.unmerged_groups[partition.test] if table.unmerged_groups else None
    return DatasetSplits(
        table.metadata, schema, train, validation, test, unmerged_test_groups=unmerged
    )


def fit_training_schema(
    table: LabeledTable,
    partition: Partition,
    policy: DisclosurePolicy = NO_GUARANTEE,
    create_budget: BudgetFactory = LOCAL_BUDGETS,
) -> Schema:
    """Fit a schema to the training rows: exactly, or within the privacy budget of `policy`."""
    schema = _fit_to_training_rows(table, partition, policy, create_budget)
    _validate_schema(table, schema)
    return schema


def fit_target_schema(
    table: LabeledTable,
    partition: Partition,
    policy: DisclosurePolicy,
    create_budget: BudgetFactory,
) -> Schema:
    """Return a schema without columns. An amount's range is fitted as in `fit_training_schema`."""
    if isinstance(target := table.hints.target, AmountHint):
        return _fit_to_training_rows(table.drop_inputs(), partition, policy, create_budget)
    return Schema(columns=(), target=target)


def create_baseline_splits(
    table: LabeledTable, partition: Partition, schema: Schema, policy: DisclosurePolicy
) -> DatasetSplits:
    """Return the splits whose features are the existing model's outputs, by `fit_target_schema`."""
    cost = SchemaCost.from_goal(table.drop_inputs().undeclared_column_count, policy.goal)
    return replace(create_splits(table, partition, schema, table.baseline), schema_cost=cost)


def _fit_to_training_rows(
    table: LabeledTable,
    partition: Partition,
    policy: DisclosurePolicy,
    create_budget: BudgetFactory,
) -> Schema:
    indices = np.sort(partition.train)  # ascending rows are faster to gather
    budget = policy.open_budgets(*partition.count_split_rows(), create_budget).training
    subject_ids = None if table.subject_ids is None else table.subject_ids[indices]
    return fit_schema(
        table.inputs.iloc[indices], table.labels[indices], table.hints, budget, subject_ids
    )


def encode_splits(
    table: LabeledTable,
    partition: Partition,
    schema: Schema,
    policy: DisclosurePolicy = NO_GUARANTEE,
) -> DatasetSplits:
    """Encode the rows by a `schema` that is declared, or that was fitted under `policy`."""
    _validate_schema(table, schema)
    features = schema.encode(table.inputs, table.metadata.name)
    cost = SchemaCost.from_goal(table.undeclared_column_count, policy.goal)
    return replace(create_splits(table, partition, schema, features), schema_cost=cost)


def _validate_schema(table: LabeledTable, schema: Schema) -> None:
    name = table.metadata.name
    if not schema.columns:
        raise UserError(f"{name}: no column is left to learn from.")
    if len(table) * schema.feature_count > MAX_ENCODED_VALUE_COUNT:
        raise UserError(
            f"{name}: {len(table):,} rows × {schema.feature_count:,} features is over the limit of "
            f"{MAX_ENCODED_VALUE_COUNT:,}. Use fewer rows, or list columns in data.drop."
        )
