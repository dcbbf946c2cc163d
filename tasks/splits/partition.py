"""Assign a table's rows to training, validation and test, with each person in one of them."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd

from fairveil.models.errors import UserError
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.table import LabeledTable

PRETRAIN_FRACTION = 0.6  # of the training images, unless data.pretrain_rows is set
MAX_UNDECLARED_COPY_FRACTION = 0.02  # under ε
MIN_GROUP_SIZE_IN_SPLIT = 3


@dataclass(frozen=True, eq=False)
class Partition:
    """Row indices. They follow from the seed, the row count and which rows are one person's."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    pretrain: np.ndarray  # images for the bottleneck

    @property
    def parts(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]


def partition_rows(
    table: LabeledTable,
    data: DataConfig,
    seed: int,
    *,
    pretrain: bool = False,
    is_private: bool = False,
) -> Partition:
    """With `pretrain`, training images go to the bottleneck, unless the data has its own for it."""
    name, test_start = table.metadata.name, len(table) - table.test_row_count
    pretrain_start = test_start - table.pretrain_row_count
    order = np.random.default_rng(seed).permutation(pretrain_start)
    test, remaining = np.split(
        order, [0 if table.test_row_count else round(data.test_share * len(order))]
    )
    validation, train = np.split(remaining, [max(1, round(data.validation_share * len(remaining)))])
    reserved_count = 0
    if pretrain and not table.pretrain_row_count:
        reserved_count = data.pretrain_rows or round(PRETRAIN_FRACTION * len(train))
        if reserved_count >= len(train):
            raise UserError(
                f"data.pretrain_rows leaves none of the {len(train)} images for training. Lower it."
            )
    partition = Partition(
        train[reserved_count:],
        validation,
        np.append(test, np.arange(test_start, len(table))),
        np.append(train[:reserved_count], np.arange(pretrain_start, test_start)),
    )
    partition = group_by_subject(partition, table, seed, is_private=is_private)
    if data.train_rows and data.train_rows > len(partition.train):
        raise UserError(
            f"data.train_rows is {data.train_rows}, but {name} leaves {len(partition.train)} "
            "rows for training. Lower it."
        )
    partition = replace(partition, train=partition.train[: data.train_rows])
    if not len(partition.validation):
        raise UserError(f"{name}: no person is left for validation. Raise data.validation_share.")
    for purpose, indices in [("training", partition.train), ("test", partition.test)]:
        validate_group_sizes(table, indices, purpose)
        if np.ptp(table.labels[indices]) == 0:
            raise UserError(f"{name}: all {purpose} rows have one label. Use more rows.")
    return partition


def group_by_subject(
    partition: Partition, table: LabeledTable, seed: int, *, is_private: bool
) -> Partition:
    """Move each person's rows to the part of their first row, so that nobody moves anyone else.

    The rows of a test or pretraining file stay there, and their people's other rows are dropped.
    With `is_private`, one random row of each person is kept, so that a row's ε is the person's.
    """
    if (subject_ids := table.subject_ids) is None:
        return partition
    if is_private and table.has_inferred_subjects:
        # Acting on them would let one row's values change the published row counts.
        if len(np.unique(subject_ids)) < (1 - MAX_UNDECLARED_COPY_FRACTION) * len(table):
            raise UserError(
                f"{table.metadata.name} has many exact copies of rows, and method.epsilon must "
                "know whether they are one person. Set data.copies to true or false, or name the "
                "person in data.subject_id."
            )
        return partition
    rows, row_count = np.concatenate(partition.parts), len(table)
    part_ids = np.empty(row_count, int)
    part_ids[rows] = np.repeat(np.arange(4), list(map(len, partition.parts)))
    test_start = row_count - table.test_row_count
    file_ids = np.searchsorted(
        [test_start - table.pretrain_row_count, test_start], np.arange(row_count), "right"
    )
    by_priority = np.argsort(-file_ids, kind="stable")
    leaders = (
        pd.Series(by_priority, by_priority)
        .groupby(subject_ids[by_priority])
        .transform("first")
        .sort_index()
        .to_numpy()
    )
    is_kept = file_ids == file_ids[leaders]
    if is_private:
        shuffled = np.random.default_rng([seed, 1]).permutation(np.flatnonzero(is_kept))
        is_kept[shuffled[pd.Index(subject_ids[shuffled]).duplicated()]] = False
    rows = rows[is_kept[rows]]
    return Partition(*(rows[part_ids[leaders[rows]] == index] for index in range(4)))


def validate_group_sizes(table: LabeledTable, indices: np.ndarray, purpose: str) -> None:
    group_names = table.metadata.group_names
    sizes = np.bincount(table.sensitive_features[indices], minlength=len(group_names))
    if sizes.min() < MIN_GROUP_SIZE_IN_SPLIT:
        raise UserError(
            f"{table.metadata.name}: group {group_names[sizes.argmin()]!r} has {sizes.min()} "
            f"{purpose} rows, too few to measure. Use more rows, or merge it with another."
        )
