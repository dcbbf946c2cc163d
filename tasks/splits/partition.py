"""Assign a table's rows to training, validation and test, with each person in one of them.

The split is drawn over the rows of the file, before any filter, so that no row's values move
another row. Under ε, a row that is left out because of its values stays in its part as a null row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.copies import validate_copies
from fairveil.models.disclosure import NO_GUARANTEE, DisclosurePolicy
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.table import LabeledTable

PRETRAIN_FRACTION = 0.6  # the fraction of the training images, unless data.pretrain_rows is set
MIN_GROUP_SIZE_IN_SPLIT = 3
PART_NAMES = ("train", "validation", "test", "pretrain")


@dataclass(frozen=True, eq=False)
class Partition:
    """The indices of each part's rows in a `LabeledTable`."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    pretrain: np.ndarray  # the images that train the bottleneck
    # For each part that may have null rows: a mask over its `positions`, False for a null row.
    inclusion_masks: dict[str, np.ndarray]
    # Each part's row indices in the file. Under ε, they depend on no row's values.
    positions: dict[str, np.ndarray]
    remote_counts: dict[str, int]  # by part, the number of rows that other sites hold

    @property
    def parts(self) -> list[np.ndarray]:
        return [getattr(self, name) for name in PART_NAMES]

    def count_rows(self, part_name: str) -> int:
        """Count a part's rows, with its null rows and those of other sites."""
        local_count = len(self.inclusion_masks.get(part_name, getattr(self, part_name)))
        return local_count + self.remote_counts.get(part_name, 0)

    def count_split_rows(self) -> tuple[int, int, int]:
        """Count the training, validation and test rows, null rows included."""
        return self.count_rows("train"), self.count_rows("validation"), self.count_rows("test")


def partition_rows(
    table: LabeledTable,
    data: DataConfig,
    seed: int,
    policy: DisclosurePolicy = NO_GUARANTEE,
    *,
    pretrain: bool = False,
) -> Partition:
    """Call `draw_partition`, and check that its parts suffice to train and measure a model.

    Raises:
        UserError: If a part has too few rows, or has only one label.
    """
    partition = draw_partition(table, data, seed, policy, pretrain=pretrain)
    name = table.metadata.name
    if not len(partition.validation):
        raise UserError(f"{name}: no person is left for validation. Raise data.validation_share.")
    for purpose, indices in [("training", partition.train), ("test", partition.test)]:
        validate_group_sizes(table, indices, purpose)
        if np.ptp(table.labels[indices]) == 0:
            noun = "amount" if data.task == "regression" else "label"
            raise UserError(
                f"{name}: all {purpose} rows have one {noun}. Check data.target, or use more rows."
            )
    for index, class_name in enumerate(table.metadata.label_names):
        if index not in table.labels[partition.train]:
            raise UserError(f"{name}: no training row has the class {class_name!r}. Use more rows.")
    return partition


def draw_partition(
    table: LabeledTable,
    data: DataConfig,
    seed: int,
    policy: DisclosurePolicy,
    *,
    pretrain: bool = False,
) -> Partition:
    """Assign the people of `table` to the training, validation and test rows, by `seed`.

    With `data.time_column`, the latest people test, and those before them validate.
    With `pretrain`, some training images are reserved for the bottleneck, unless the data set has
    its own pretraining images.

    Raises:
        UserError: If `data` asks for more rows than there are.
    """
    name, file_rows = table.metadata.name, table.file_rows
    main_people, pretrain_people, test_people = file_rows.list_people_by_file()
    shuffled = np.random.default_rng(seed).permutation(main_people)
    order = file_rows.sort_latest_first(shuffled)
    test, remaining = np.split(
        order, [0 if len(test_people) else round(data.test_share * len(order))]
    )
    validation, train = np.split(remaining, [max(1, round(data.validation_share * len(remaining)))])
    train = shuffled[np.isin(shuffled, train)]  # a batch must be a sample of all times
    reserved_count = 0
    if pretrain and not file_rows.pretrain_row_count:
        reserved_count = data.pretrain_rows or round(PRETRAIN_FRACTION * len(train))
        if reserved_count >= len(train):
            raise UserError(
                f"data.pretrain_rows is {reserved_count}, which leaves none of the {len(train)} "
                "images for training. Lower it."
            )
    people = (
        train[reserved_count:],
        validation,
        np.append(test, test_people),
        np.append(train[:reserved_count], pretrain_people),
    )
    partition = assign_rows(table, people, seed, policy, data.train_rows)
    if data.train_rows and data.train_rows > partition.count_rows("train"):
        raise UserError(
            f"data.train_rows is {data.train_rows}, but {name} leaves "
            f"{partition.count_rows('train')} rows for training. Lower it."
        )
    return partition


def assign_rows(
    table: LabeledTable,
    people: Sequence[np.ndarray],
    seed: int,
    policy: DisclosurePolicy,
    max_train_count: int | None = None,
) -> Partition:
    """Build the `Partition` that gives each part the rows of its `people`.

    `people` has an array for each of `PART_NAMES`, of the file indices of the rows that represent
    its people. If `policy` protects people, each person contributes one random row, so that the ε
    of a row is the ε of a person.
    """
    file_rows, copies = table.file_rows, table.copies
    if policy.protects_people and table.skipped_row_message:
        raise UserError(table.skipped_row_message)
    if policy.protects_people and copies and copies.is_inferred:
        hint = "Set data.copies to true or false, or name the person in data.subject_id."
        validate_copies(copies.record_ids, table.metadata.name, hint)
        copies = None  # acting on them would let one row's values decide what a person is
    included = np.flatnonzero(file_rows.is_included)
    representatives = file_rows.representatives[included]
    if copies:
        representatives = included[file_rows.find_representatives(copies.record_ids, included)]
    file_ids = file_rows.get_file_ids()
    # A person who is in a test or pretraining file loses their rows in the other files.
    rows = np.flatnonzero(file_ids[included] == file_ids[representatives])
    if policy.protects_people:
        priorities = np.random.default_rng([seed, 1]).random(len(file_ids))[included[rows]]
        rows = rows[np.argsort(priorities)]
        rows = rows[~pd.Index(representatives[rows]).duplicated()]
    indices, masks, positions = {}, {}, {}
    for name, members in zip(PART_NAMES, people, strict=True):
        limit = max_train_count if name == "train" else None
        positions[name] = members[:limit] if policy.protects_people else members
        ranks = pd.Index(positions[name]).get_indexer(representatives[rows])
        indices[name] = rows[np.argsort(ranks, kind="stable")[np.sum(ranks < 0) :]][:limit]
        if policy.protects_people and (file_rows.has_filter or copies):
            masks[name] = np.isin(positions[name], representatives[rows])
    return Partition(**indices, inclusion_masks=masks, positions=positions, remote_counts={})


def validate_group_sizes(table: LabeledTable, indices: np.ndarray, purpose: str) -> None:
    """Raise `UserError` if a group has too few rows among `indices`, the rows for `purpose`."""
    group_names = table.metadata.group_names
    sizes = np.bincount(table.sensitive_features[indices], minlength=len(group_names))
    if sizes.min() < MIN_GROUP_SIZE_IN_SPLIT:
        raise UserError(
            f"{table.metadata.name}: group {group_names[sizes.argmin()]!r} has {sizes.min()} "
            f"{purpose} rows, too few to measure. Use more rows, or merge it with another."
        )
