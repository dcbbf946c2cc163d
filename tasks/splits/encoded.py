"""A partitioned table, encoded as a trial reads it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fairveil.models.data import EncodedDataset, normalize_weights
from fairveil.models.errors import UserError
from fairveil.models.preprocessing.derivation import derive_schema
from fairveil.models.preprocessing.schema import Schema
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.table import DatasetMetadata, LabeledTable

if TYPE_CHECKING:  # these import PyTorch, which encoding a table does not need
    from fairveil.models.privacy.budget import PrivacyBudget
    from fairveil.models.vision.feature_cache import CachedFeatures
    from fairveil.models.vision.network import ImageNetworkState

MAX_ENCODED_VALUE_COUNT = 10**9  # rows × features, of four bytes each


@dataclass(frozen=True)
class ImageSplits:
    """What explaining and saving a model of images needs besides its features."""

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
    row_counts: tuple[int, int]  # of the validation rows and of the test rows


@dataclass(frozen=True, eq=False)
class DatasetSplits:
    metadata: DatasetMetadata
    schema: Schema
    train: EncodedDataset
    validation: EncodedDataset
    test: EncodedDataset
    is_schema_public: bool = False  # it does not depend on these rows
    schema_budget: "PrivacyBudget | None" = None  # what remains after a private estimate of it
    encrypted_row_count: int = 0  # training rows that owners encrypted, and `train` therefore lacks
    images: ImageSplits | None = None
    owner_holdout: OwnerHoldout | None = None

    @property
    def train_row_count(self) -> int:
        return self.encrypted_row_count or self.train.public_row_count

    @property
    def holdout_row_counts(self) -> tuple[int, int]:
        if self.owner_holdout:
            return self.owner_holdout.row_counts
        return self.validation.public_row_count, self.test.public_row_count


def create_splits(
    table: LabeledTable, partition: Partition, schema: Schema, features: Any
) -> DatasetSplits:
    """`features` is an array or a `CachedFeatures` with a row for each row of `table`."""
    select = features.__getitem__ if isinstance(features, np.ndarray) else features.select
    group_count = len(table.metadata.group_names)
    train, validation, test = (
        EncodedDataset(
            select(indices),
            table.labels[indices],
            table.sensitive_features[indices],
            group_count,
            None if table.weights is None else normalize_weights(table.weights[indices]),
            partition.inclusion_masks.get(name),
        )
        for name in ("train", "validation", "test")
        for indices in [getattr(partition, name)]
    )
    return DatasetSplits(table.metadata, schema, train, validation, test)


def derive_training_schema(table: LabeledTable, partition: Partition) -> Schema:
    indices = np.sort(partition.train)  # ascending rows are faster to gather
    schema = derive_schema(
        table.inputs.iloc[indices],
        table.labels[indices],
        table.declared,
        table.nominal,
        table.segment_count,
        None if table.subject_ids is None else table.subject_ids[indices],
    )
    _validate_schema(table, schema)
    return schema


def encode_splits(
    table: LabeledTable, partition: Partition, schema: Schema | None = None
) -> DatasetSplits:
    """Encode the rows by `schema`, or else by one that is derived from the training rows."""
    schema = schema or derive_training_schema(table, partition)
    _validate_schema(table, schema)
    features = schema.encode(table.inputs, table.metadata.name)
    splits = create_splits(table, partition, schema, features)
    return replace(splits, is_schema_public=set(schema.columns) <= set(table.declared))


def _validate_schema(table: LabeledTable, schema: Schema) -> None:
    name = table.metadata.name
    if not schema.columns:
        raise UserError(f"{name}: no column is left to learn from.")
    if len(table) * schema.feature_count > MAX_ENCODED_VALUE_COUNT:
        raise UserError(
            f"{name}: {len(table):,} rows × {schema.feature_count:,} features is over the limit of "
            f"{MAX_ENCODED_VALUE_COUNT:,}. Use fewer rows, or list columns in data.drop."
        )


def encode_splits_privately(
    table: LabeledTable,
    partition: Partition,
    budget: "PrivacyBudget",
    released: Schema | None = None,
) -> DatasetSplits:
    """Encode by a schema that is estimated within `budget`.

    `released` is an earlier estimate under the same budget, which is charged and used again.
    """
    from fairveil.models.preprocessing.private_schema import estimate_schema, reserve_schema_budget

    training = table.inputs.iloc[partition.train]
    if released:
        reserve_schema_budget(training, table.declared, budget)
    schema = released or estimate_schema(
        training, table.declared, budget, table.nominal, table.segment_count
    )
    return replace(encode_splits(table, partition, schema), schema_budget=budget)
